"""Messages about files that no format reads."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import PurePosixPath

from egopipe.base.errors import InputError
from egopipe.base.text import some
from egopipe.config.datasets import ReadSettings
from egopipe.config.findings import stopping
from egopipe.data.sources import limits, registry
from egopipe.data.sources.listing import FileTree

# Advice that belongs to no format. Each format declares its own in `Format.hints`.
_GENERAL_HINTS = {
    r"(?i).*\.(tar|tgz|gz|bz2|xz|zst|zstd|zip|7z|rar)": "Unpack the archives first.",
    r"(?i).*\.(pkl|pickle|pt|pth)": "Pickles are never opened, since they can run code. Save them as HDF5.",
}


def no_format(tree: FileTree) -> str:
    """Returns the error message for a source in no known format: what it holds, and what to do."""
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
    formats = registry.formats()
    *others, last = (each.description for each in formats)
    tables = [_GENERAL_HINTS, *(each.hints for each in formats)]
    hints = [hint for table in tables for pattern, hint in table.items() if tree.matching(pattern)]
    remedy = " ".join(hints) or f"Give {', '.join(others)} or {last}."
    return f"{start}. It is {found}. {remedy}"


def _kind(name: str) -> str:
    return PurePosixPath(name).suffix.lower() or "suffixless"


def overlooked_recordings(tree: FileTree, chosen: registry.Format) -> Iterator[str]:
    """Yields a warning if previews were read although files of a later format lie beside them."""
    formats, declared = registry.formats(), set[str]()
    for each in formats[formats.index(chosen) + 1 :]:
        with suppress(InputError):
            declared.update(each.files(tree, ReadSettings(cameras=())))
    if others := [name for name in tree.names if name in declared]:
        yield stopping(
            "missing_values",
            f"Only the {chosen.description} are read, and not {some(others, 3)}. To read those, name their "
            "`state` and `action`, or give them as the source if the videos are only previews.",
        )
