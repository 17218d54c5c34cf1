"""The checks of each request, which `egopipe serve` and a local policy both make.

egopipe links to the other files of this folder, and has its own version of this one. They may therefore
import only NumPy, each other, and the names below.
"""

from collections.abc import Iterable

from egopipe_client.errors import Refused

__all__ = ["Refused", "suggest"]


def suggest(name: str, valid: Iterable[str]) -> str:
    """Return a sentence that lists what may stand in place of `name`."""
    return f"In place of {name!r:.60}, choose from: {', '.join(map(repr, sorted(valid)))}."
