"""Checks for recordings that are well-formed but probably wrong.

Each finding names the setting that fixes it.

`inspect`, `convert` and `normstats` all run them through `examine`, on a source's tables or on a store's.
"""
