"""Find and load the plug-ins that other packages register as entry points."""

import sys
from collections.abc import Callable, Collection
from functools import cache
from typing import TYPE_CHECKING, Any

from egopipe.base.errors import InputError

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint


def offered(group: str) -> dict[str, list["EntryPoint"]]:
    """Return the installed entry points of a group by name, without importing them."""
    return _scan(group, tuple(sys.path))


@cache
def _scan(group: str, _path: tuple[str, ...]) -> dict[str, list["EntryPoint"]]:
    """Read the entry points. `_path` only keys the cache, so that a new `sys.path` is scanned again."""
    from importlib.metadata import entry_points

    found = entry_points(group=group)
    return {name: list(found.select(name=name)) for name in sorted(found.names)}


def package_of(entry: "EntryPoint") -> str:
    """Return the name of the distribution that registers an entry point."""
    return entry.dist.name if entry.dist else entry.module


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
