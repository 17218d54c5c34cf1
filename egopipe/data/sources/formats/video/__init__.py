"""Plain video: a file or a tree of them, each with or without a table of the same stem."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from egopipe.config.datasets import ReadSettings
from egopipe.data.sources.listing import FileTree, episode_filter, stem
from egopipe.data.sources.registry import Format

VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi")
TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", ".npz")


def class_of(episode: str) -> str | None:
    """Returns the first folder in a video's path from the source."""
    folder, slash, _ = episode.partition("/")
    return folder if slash else None


def find_tables(tree: FileTree, settings: ReadSettings) -> dict[str, list[str]]:
    """Returns the tables by their stems. Those of a single video lie beside the source."""
    tables: dict[str, list[str]] = defaultdict(list)
    if settings.state != () or settings.action != ():
        names = tree.names
        if tree.path != tree.folder and tree.folder.is_dir():  # a bucket's is not on this disk yet
            names = [file.name for file in tree.folder.iterdir()]
        for name in sorted(names):
            if name.lower().endswith(TABLE_SUFFIXES):
                tables[stem(name)].append(name)
    return dict(tables)


def files(tree: FileTree, settings: ReadSettings) -> Iterator[str]:
    """Yields the chosen videos and their tables.

    Earlier tables count too, since the first sets the column order.
    """
    videos = tree.by_id(VIDEO_SUFFIXES)
    if not videos:
        return
    tables = find_tables(tree, settings)
    # If none is chosen, match all, so that the error is about the choice and not about the format.
    chosen = set(filter(episode_filter(settings, videos), videos)) or set(videos)
    is_early = True
    for episode, video in videos.items():
        if episode in chosen:
            is_early = False
            yield video
        if is_early or episode in chosen:
            yield from tables.get(stem(video), ())


def download(tree: FileTree, settings: ReadSettings, get: Callable[[Iterable[str]], None]) -> None:
    """Downloads the chosen videos and their tables. A single video's table lies outside the tree."""
    if tree.path != tree.folder:
        get(stem(tree.path.name) + suffix for suffix in TABLE_SUFFIXES)
    get(files(tree, settings))


def lacks_tables(tree: FileTree, settings: ReadSettings) -> bool:
    return not any(name.lower().endswith(TABLE_SUFFIXES) for name in files(tree, settings))


def _cannot_meet(tree: FileTree, settings: ReadSettings) -> bool:
    """Returns whether the settings name columns or cameras that videos without tables cannot have."""
    names_more = settings.state or settings.action or (settings.cameras and "video" not in settings.cameras)
    return bool(names_more) and lacks_tables(tree, settings)


PLAIN_VIDEO = Format(
    "videos",
    files,
    read=f"{__name__}.reader:read",
    download=f"{__name__}:download",
    yields=_cannot_meet,
    suffixes=VIDEO_SUFFIXES,
    hints={
        r"(?i).*\.(csv|tsv|npz)": "A table needs a video of the same stem beside it.",
        r"(?i).*\.(jpe?g|png)": "Single images are not read. Join those of each episode into a video.",
    },
    is_preview=lacks_tables,
)
