"""Opens recordings in any format as episodes.

`registry` lists the formats. Each has a folder in `formats/`, whose `__init__` declares it without importing
NumPy. No other module names a format.
"""
