"""Checks for recordings that are well-formed but probably wrong.

A finding is a harmless note, or it stops training and names the setting that mends it.

Every command runs them through `examine`, on a source's tables or a store's.
"""
