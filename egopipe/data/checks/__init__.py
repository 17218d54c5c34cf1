"""Signs that recordings which are well-formed mean something else. Each names the setting that mends it.

`inspect`, `convert` and `normstats` all run `examine`, on a source's tables or on a store's.
"""
