"""Recordings in any format, opened as episodes.

`registry` lists the formats. Each has a folder, whose `__init__` declares its files without importing NumPy.
"""
