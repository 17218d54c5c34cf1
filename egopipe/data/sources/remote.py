"""Downloads the files that a source on the hub or in object storage needs. Does not import NumPy."""

import posixpath
from collections.abc import Callable, Container, Iterable
from pathlib import Path, PurePosixPath
from pkgutil import resolve_name
from urllib.parse import unquote

from egopipe.base.errors import InputError, suggest
from egopipe.base.hashes import is_visible
from egopipe.config.datasets import ReadSettings
from egopipe.data.sources import registry
from egopipe.data.sources.listing import FileTree, inside


def download_needed(
    tree: FileTree, root: Path, settings: ReadSettings, download: Callable[[Iterable[str]], None]
) -> None:
    """Has the tree's format `download` the files that the settings need, by their paths from `root`."""
    tree.folder.mkdir(parents=True, exist_ok=True)
    base = tree.folder.relative_to(root).as_posix()

    def get(names: Iterable[str]) -> None:
        download(posixpath.normpath(posixpath.join(base, name)) for name in names)

    for each, names in registry.candidates(tree, settings):
        if each.download:
            resolve_name(each.download)(tree, settings, get)
        else:
            get(names)
            get(each.files(tree, settings))  # a downloaded index may name further files
        if each.recognize and resolve_name(each.recognize)(tree):
            break


def tree_at(written: str, files: Iterable[str], root: Path, source: str) -> FileTree:
    """Returns the tree at a path among remote files, whose local copies go under `root`."""
    names = [name for name in files if all(map(is_visible, name.split("/")))]
    path = "/".join(filter(None, written.split("/")))
    if not path:
        return FileTree(root, root, names)
    holders = set(map(posixpath.dirname, names))
    folders = {str(each) for holder in holders for each in PurePosixPath(holder, "_").parents[:-1]}
    if not (path := next((each for each in (path, unquote(path)) if each in folders or each in names), "")):
        asked = written.strip("/")
        raise InputError(f"{source}: the dataset has no {asked!r}. {suggest(asked, [*folders, *names])}")
    parent, name = posixpath.split(path)
    if needs_parent(
        name, {posixpath.basename(each) for each in folders if posixpath.dirname(each) == parent}
    ):
        return tree_at(parent, names, root, source)
    place = inside(root, path)
    if path not in folders:
        return FileTree(place, place.parent, [name])
    return FileTree(place, place, [n.removeprefix(f"{path}/") for n in names if n.startswith(f"{path}/")])


def needs_parent(name: str, siblings: Container[str]) -> bool:
    """Returns whether a format reads this file or folder together with the folders beside it."""
    return any(each.needs_parent and each.needs_parent(name, siblings) for each in registry.formats())
