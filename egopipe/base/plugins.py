"""Find, load and hash the plug-ins that other packages register as entry points."""

import sys
from collections.abc import Callable, Collection, Mapping
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from egopipe.base.errors import InputError
from egopipe.base.hashes import FileDigests
from egopipe.base.modules import package_modules

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint


def offered(group: str) -> dict[str, list["EntryPoint"]]:
    """Return the installed entry points of a group by name, without importing them."""
    found: dict[str, list[EntryPoint]] = {}
    for entry in _scan(tuple(sys.path)):
        if entry.group == group:
            found.setdefault(entry.name, []).append(entry)
    return found


@cache
def _scan(_path: tuple[str, ...]) -> list["EntryPoint"]:
    """Read egopipe's entry points. `_path` only keys the cache, so that a new `sys.path` is scanned again."""
    from importlib.metadata import entry_points

    every = entry_points()
    groups = [group for group in every.groups if group.startswith("egopipe.")]
    return sorted(
        (each for group in groups for each in every.select(group=group)), key=lambda each: each.name
    )


def package_of(entry: "EntryPoint") -> str:
    """Return the name of the distribution that registers an entry point."""
    return entry.dist.name if entry.dist else entry.module


def files_of(group: str, name: str) -> dict[str, Path]:
    """Return the files of a loaded plug-in's code by their import paths, wherever it is installed."""
    entry = offered(group)[name][0]
    # A distribution may have further top-level modules, and compiled ones. An editable one lists only a stub.
    listed = {
        str(each): Path(each.locate())
        for each in (entry.dist and entry.dist.files) or ()
        if each.suffix in (".py", ".so")
        and each.parts[0].partition(".")[0].isidentifier()
        and not each.name.startswith("__editable__")
    }
    files = listed | package_modules(import_module(entry.module))
    return {path: file for path, file in sorted(files.items()) if file.is_file()}


def hashed(owner: str, files: Mapping[str, Path], digests: FileDigests) -> dict[str, str]:
    """Return the hashes of a plug-in's files, as inputs of a recipe."""
    return {f"the {owner}'s code in {path}": digests.of_file(file) for path, file in files.items()}


def load(group: str, name: str, built_in: Collection[str], fault_of: Callable[[Any], str | None]) -> Any:
    """Import a plug-in, and raise an error that names its package if it is unusable.

    Args:
        group: The entry point group.
        name: The plug-in's name in that group.
        built_in: The names that egopipe itself uses, which a plug-in may not take.
        fault_of: Returns what is wrong with the imported object, or None.
    """
    entries = offered(group)[name]
    packages = sorted(map(package_of, entries))
    rivals = ["egopipe"] if name in built_in else packages[1:]
    if rivals:
        raise InputError(
            f"Both {packages[0]} and {rivals[0]} offer {name!r} under {group}. Rename it in {packages[0]}, "
            "or uninstall that package."
        )
    try:
        found = entries[0].load()
    except Exception as error:
        fault: str | None = f"importing it raised {type(error).__name__}: {error}"
    else:
        fault = fault_of(found)
    if fault:
        raise InputError(
            f"The package {packages[0]} offers {name!r} under {group} as {entries[0].value}, but {fault}. "
            "Repair or uninstall that package."
        )
    return found
