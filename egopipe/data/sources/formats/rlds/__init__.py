"""RLDS, the format of Open X-Embodiment and DROID: a TensorFlow dataset with one record for each episode."""

import posixpath
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from egopipe.base.errors import InputError
from egopipe.base.files import natural_key
from egopipe.config.datasets import ReadSettings
from egopipe.data.sources import limits
from egopipe.data.sources.listing import FileTree, episode_filter
from egopipe.data.sources.registry import Format

INFO, FEATURES = "dataset_info.json", "features.json"
_SHARD = r".*\.(tfrecord|array_record|riegeli)(-[0-9]+-of-[0-9]+)?"
_VERSION = re.compile(r"(^|/)[0-9]+\.[0-9]+\.[0-9]+$")
_USUAL_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"


class RecordShard(NamedTuple):
    """A record file, and the episodes that it holds."""

    name: str
    split: str
    numbers: range  # of its episodes within the split

    def ids(self) -> Iterator[str]:
        return (f"{self.split}/{number}" for number in self.numbers)


def find(tree: FileTree) -> list[str]:
    """Returns the folder of each dataset's newest version."""
    folders = {posixpath.dirname(name) for name in tree.matching(_SHARD)}
    folders |= {
        folder
        for folder in map(posixpath.dirname, tree.matching(rf"(.*/)?{re.escape(FEATURES)}"))
        if posixpath.join(folder, INFO) in tree.names
    }
    return list({_VERSION.sub("", each): each for each in sorted(folders, key=natural_key)}.values())


def shards(tree: FileTree, info: dict[str, Any], folder: str, where: object) -> list[RecordShard]:
    """Returns the shards that `dataset_info.json` lists. If the source is one shard, it returns only that."""
    listed = []
    try:
        for split in info["splits"]:
            lengths, start = [int(each) for each in split.get("shardLengths", ())], 0
            for index, length in enumerate(lengths):
                if length < 0:
                    raise ValueError("a shard's length is negative")
                name = _file_name(info, split, index, len(lengths))
                listed.append(
                    RecordShard(posixpath.join(folder, name), split["name"], range(start, start + length))
                )
                start += length
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise InputError(
            f"{where} does not list the splits and their shards ({error!r}). Copy or download it again."
        ) from error
    limits.check_episodes(sum(each.numbers.stop - each.numbers.start for each in listed), where)
    return [each for each in listed if tree.path == tree.folder or each.name in tree.names]


def _file_name(info: dict[str, Any], split: dict[str, Any], index: int, count: int) -> str:
    """Fills in a split's file name template, and refuses a name outside the dataset's folder."""
    digits = max(5, len(str(count)))
    parts = {
        "DATASET": info["name"],
        "SPLIT": split["name"],
        "FILEFORMAT": info.get("fileFormat", "tfrecord"),
        "SHARD_INDEX": f"{index:0{digits}}",
        "NUM_SHARDS": f"{count:0{digits}}",
        "SHARD_X_OF_Y": f"{index:0{digits}}-of-{count:0{digits}}",
    }
    name = re.sub(r"\{(\w+)\}", lambda part: parts[part[1]], split.get("filepathTemplate", _USUAL_TEMPLATE))
    if name.startswith("/") or ".." in name.split("/") or "\0" in name:
        raise ValueError(f"{name} is outside the dataset's folder")
    return name


def files(tree: FileTree, settings: ReadSettings) -> Iterator[str]:
    """Yields the metadata, even if it is missing, and the shards that hold a chosen episode."""
    is_chosen = episode_filter(settings)
    for folder in find(tree):
        info = posixpath.join(folder, INFO)
        yield from (info, posixpath.join(folder, FEATURES))
        with suppress(InputError):  # the reader reports it
            listed = shards(tree, tree.peek(info), folder, info)
            yield from [each.name for each in listed if any(map(is_chosen, each.ids()))]


RLDS = Format(
    f"an RLDS dataset (it holds {FEATURES})",
    files,
    read=f"{__name__}.reader:read",
    hints={
        r"(.*/)?(features|dataset_info)\.json": "An RLDS dataset also has .tfrecord files. Download them."
    },
    must_split=lambda tree: len(find(tree)) > 1,
    secondary=True,
)
