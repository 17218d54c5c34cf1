"""Finding and loading what other packages add through entry points."""

import sys
from collections.abc import Callable, Collection
from functools import cache
from typing import TYPE_CHECKING, Any

from egopipe.base.errors import InputError

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint


def offered(group: str) -> dict[str, list["EntryPoint"]]:
    """The installed entry points of a group, by name. None of them is imported."""
    return _scan(group, tuple(sys.path))


@cache
def _scan(group: str, _path: tuple[str, ...]) -> dict[str, list["EntryPoint"]]:
    from importlib.metadata import entry_points

    found = entry_points(group=group)
    return {name: list(found.select(name=name)) for name in sorted(found.names)}


def package_of(entry: "EntryPoint") -> str:
    return entry.dist.name if entry.dist else entry.module


def load(group: str, name: str, built_in: Collection[str], fault_of: Callable[[Any], str | None]) -> Any:
    """Import the object that is offered as `name`. `fault_of` says what is wrong with it, if anything."""
    entries = offered(group)[name]
    packages = sorted(map(package_of, entries))
    if rivals := ["egopipe"] * (name in built_in) + packages[1:]:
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
