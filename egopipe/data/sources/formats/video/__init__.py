"""Plain video: a file or a tree of them, each with or without a table of the same stem."""

from collections import defaultdict
from collections.abc import Iterator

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
        names = tree.names if tree.path == tree.folder else [file.name for file in tree.folder.iterdir()]
        for name in sorted(names):
            if name.lower().endswith(TABLE_SUFFIXES):
                tables[stem(name)].append(name)
    return dict(tables)


def files(tree: FileTree, settings: ReadSettings) -> Iterator[str]:
    """Yields the chosen videos and their tables, and the tables before them, which may order the columns."""
    videos = tree.by_id(VIDEO_SUFFIXES)
    if not videos:
        return
    tables = find_tables(tree, settings)
    # If none is chosen the format must still be known, so that the choice can be explained.
    chosen = set(filter(episode_filter(settings, videos), videos)) or set(videos)
    is_early = True
    for episode, video in videos.items():
        if episode in chosen:
            is_early = False
            yield video
        if is_early or episode in chosen:
            yield from tables.get(stem(video), ())


def _may_have_had_tables(tree: FileTree, settings: ReadSettings) -> bool:
    """A single video's table may have been deleted since, which release 0.1 would not have noticed."""
    return tree.path != tree.folder or any(
        name.lower().endswith(TABLE_SUFFIXES) for name in files(tree, settings)
    )


def _are_previews(tree: FileTree, settings: ReadSettings) -> bool:
    """Videos without tables have no columns, and no camera but `video`."""
    names_more = settings.state or settings.action or (settings.cameras and "video" not in settings.cameras)
    return bool(names_more) and not any(n.lower().endswith(TABLE_SUFFIXES) for n in files(tree, settings))


PLAIN_VIDEO = Format(
    "videos", files, read=f"{__name__}.reader:read", corrected=_may_have_had_tables, yields=_are_previews
)
