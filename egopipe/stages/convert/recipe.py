"""The recipe of a store: the version, settings and source content that its fingerprint covers."""

from egopipe.config.datasets import DatasetConfig
from egopipe.plan.artifacts import Recipe

VERSION = 1  # raise it when the same source and settings come to give another store
SOURCE = "the source's content"  # the name of the recipe's input
DECLARED = "files-"  # the prefix of a digest that covers only the files that the source's format declares
REREAD = "-reread"  # the suffix of a digest under which an earlier release's store was wrong


def store_recipe(config: DatasetConfig, source_digest: str) -> Recipe:
    settings = config.conversion_settings()
    for key in config.list_files():
        del settings[key]  # the file counts by its content, not its path
    return Recipe("convert", VERSION, settings, {SOURCE: source_digest})
