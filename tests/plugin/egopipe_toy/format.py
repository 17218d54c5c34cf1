"""A toy format, as another package would add it: an episode is `NAME.toy`, which is an NPZ archive.

This module is imported whenever a source is fingerprinted, so it leaves NumPy to `reader`.
"""

from egopipe import Format


def files(tree, settings):
    return tree.by_id([".toy"]).values()


TOY = Format("toy files", files, read="egopipe_toy.reader:read")
