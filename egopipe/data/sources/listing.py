"""Finding recordings that are one file each."""

from collections import Counter
from pathlib import Path

from egopipe.base.files import natural_key
from egopipe.base.hashes import visible_files


def find_files(root: Path, suffixes: tuple[str, ...]) -> dict[str, Path]:
    """The files at or under `root`, in natural order, by their path from it less the suffix.

    Files that differ in nothing but the suffix keep it.
    """
    folder, files = (root.parent, [root]) if root.is_file() else (root, visible_files(root))
    found = [file.relative_to(folder) for file in files if file.suffix.lower() in suffixes]
    uses = Counter(file.with_suffix("") for file in found)
    by_id = {
        (file.with_suffix("") if uses[file.with_suffix("")] == 1 else file).as_posix(): folder / file
        for file in found
    }
    return {name: by_id[name] for name in sorted(by_id, key=natural_key)}
