"""What to say of files that no reader takes."""

from collections import Counter
from collections.abc import Iterator
from pathlib import PurePosixPath

from egopipe.base.text import some
from egopipe.data.sources import limits, registry
from egopipe.data.sources.listing import FileTree

# What is missing, by the files that show it. The first that applies is told.
_HINTS = (
    (
        r".*\.(bag\.active|db3-wal)",
        "A recording was not closed. Reindex it with ROS, and end its name in .bag.",
    ),
    (
        r"(.*/)?metadata\.yaml",
        "A ROS 2 bag has a .mcap or .db3 file beside its metadata.yaml. Copy it again.",
    ),
    (r"(.*/)?(features|dataset_info)\.json", "An RLDS dataset also has .tfrecord files. Download them."),
    (r"(?i).*\.(tar|tgz|gz|bz2|xz|zst|zstd|zip|7z|rar)", "Unpack the archives first."),
    (r"(?i).*\.(pkl|pickle|pt|pth)", "Pickles are never opened, since they can run code. Save them as HDF5."),
    (r".*(\.zarray|zarr\.json)", "A replay buffer has meta/episode_ends, which these zarr arrays lack."),
    (r".*\.parquet", "A LeRobot dataset has meta/info.json, and any other table needs its video beside it."),
    (r"(?i).*\.(csv|tsv|npz)", "A table needs a video of the same stem beside it."),
    (r"(?i).*\.(jpe?g|png)", "Single pictures are not read. Join those of each episode into a video."),
)
_BESIDE_PREVIEWS = r"(?i).*\.(h5|hdf5|hdf|bag|mcap|db3)|(.*/)?features\.json"


def no_format(tree: FileTree) -> str:
    """Says what a source holds, and what it lacks to be a recording."""
    start = f"{tree.path} is in no format that egopipe reads"
    if tree.path != tree.folder:
        limits.check_file(tree.path)
        found = f"a {_kind(tree.path.name)} file"
    elif not tree.names:
        return f"{start}: the folder is empty, or holds only hidden files. Check the path."
    else:
        kinds = Counter(map(_kind, tree.names)).most_common()
        counts = some(f"{count:,} {kind}" for kind, count in kinds)
        found = f"a folder of these files: {counts}, such as {tree.names[0]}"
    *others, last = (each.description for each in registry.formats())
    hints = (hint for pattern, hint in _HINTS if tree.matching(pattern))
    remedy = next(hints, f"Give {', '.join(others)} or {last}.")
    return f"{start}. It is {found}. {remedy}"


def _kind(name: str) -> str:
    return PurePosixPath(name).suffix.lower() or "suffixless"


def recordings_among_videos(tree: FileTree) -> Iterator[str]:
    if others := tree.matching(_BESIDE_PREVIEWS):
        yield (
            f"Only the videos are read, and not {some(others, 3)}. If the videos are previews of those "
            "recordings, give those files as the source, or name their `state` and `action`."
        )
