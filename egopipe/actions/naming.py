"""Match joints by name between state and action, and resolve the names in action settings."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from egopipe.base.errors import InputError
from egopipe.config import dimensions
from egopipe.config.actions import ActionSettings, Angle

# These words say whether a value is measured or commanded, not which joint it belongs to.
_ROLES = "action actions state states observation observations obs cmd command target goal leader follower"
_IGNORED = frozenset([*_ROLES.split(), "pos", "position", "positions", "qpos"])
_COMMANDED = frozenset(["action", "actions", "cmd", "command", "target", "goal", "leader"])
_PLACEHOLDERS = ("motor", "dim", "agent", "proprio")


class Vector(NamedTuple):
    """The width of a state or an action, and the names of its dimensions if it has any."""

    width: int
    names: Sequence[str] | None = None

    def label(self, dimension: int) -> str:
        """Return a dimension's name, or its number if the name says nothing."""
        return self.names[dimension] if self.names and self.keys()[dimension] else str(dimension)

    def in_words(self, dimension: int) -> str:
        """Return a dimension's label as a message would write it."""
        label = self.label(dimension)
        return f"dimension {label}" if label.isdigit() else label

    def keys(self) -> list[tuple[str, ...]]:
        """Return the words of each name that identify a joint. A name such as `state.3` has none."""
        return [_key(name) for name in self.names] if self.names else [()] * self.width

    def chosen(self, entry: str, what: str, where: str) -> list[int]:
        """Return the dimensions that a setting's entry selects. `what` and `where` are for messages."""
        return dimensions.chosen(entry, self.names, self.width, what, where)


def _words(name: str) -> list[str]:
    """Split a name into lower-case words and numbers, at punctuation and at camelCase boundaries."""
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def _key(name: str) -> tuple[str, ...]:
    words = [word for word in _words(name) if word not in _IGNORED]
    return () if all(word.isdigit() or word in _PLACEHOLDERS for word in words) else tuple(words)


def counterparts(ours: Vector, theirs: Vector) -> list[int | None]:
    """Return, for each dimension of `ours`, the dimension of `theirs` that names the same joint, or None."""
    our_keys, their_keys = ours.keys(), theirs.keys()
    our_words, their_words = ([*map(_words, each.names or ())] for each in (ours, theirs))
    found: list[int | None] = []
    for number, key in enumerate(our_keys):
        alike = [other for other, their_key in enumerate(their_keys) if key and their_key == key]
        same = [other for other in alike if their_words[other] == our_words[number]]
        # Prefer an identical name, then the same index. No dimension is matched twice.
        candidates = [other for other in same or alike if other not in found]
        found.append(number if number in candidates else next(iter(candidates), None))
    return found


def places_in(ours: Vector, theirs: Vector) -> list[int | None]:
    """Return where each joint of one recording's vector lies in another's, or None for a joint that it lacks.

    Names such as motor_2 identify no joint, but the same names in another order still show a permutation.
    """
    names = ours.names or ()
    if len(set(names)) == ours.width == theirs.width and set(names) == set(theirs.names or ()):
        return [list(theirs.names or ()).index(name) for name in names]
    return counterparts(ours, theirs)


def measured(action: Vector, state: Vector) -> list[int | None]:
    """Return, for each action dimension, the state dimension that measures its joint, or None.

    Goals and leader arms in the state are commands, so they never match.
    """
    own = action.names or ()
    names = [name if name in own or _COMMANDED.isdisjoint(_words(name)) else "" for name in state.names or ()]
    return counterparts(action, Vector(state.width, names))


def resolved(settings: ActionSettings, state: Vector, action: Vector) -> ActionSettings:
    """Return the settings with dimension numbers in place of names, as `ActionSpace` needs them."""
    pairs = delta_pairs(settings, state, action)
    moved = {str(ours): str(theirs) for ours, theirs in pairs.items() if ours != theirs}
    changes = {
        "delta": dimensions.spans(pairs) or None,
        "delta_from": moved or None,
        "wrap": _angles(settings, pairs, state, action) or None,
    }
    return settings.model_copy(update=changes)


def delta_pairs(settings: ActionSettings, state: Vector, action: Vector) -> dict[int, int]:
    """Map each delta dimension of the action to the state dimension that is subtracted from it."""
    if isinstance(settings.delta, tuple):
        named = (action.chosen(entry, "action", f"actions.delta: {entry!r}") for entry in settings.delta)
        relative = sorted({dimension for each in named for dimension in each})
    else:
        relative = settings.delta_dimensions
    by_name = [] if settings.delta_from == "position" else measured(action, state)
    known = {ours: theirs for ours, theirs in enumerate(by_name) if theirs is not None}
    given = stated_pairs(settings, state, action)
    if unused := sorted(given.keys() - set(relative)):
        raise InputError(
            f"actions.delta_from names the action's {action.label(unused[0])}, which is not in "
            "actions.delta. Add it there, or remove it."
        )
    return {dimension: (known | given).get(dimension, dimension) for dimension in relative}


def stated_pairs(settings: ActionSettings, state: Vector, action: Vector) -> dict[int, int]:
    """Return the action-to-state pairs that `actions.delta_from` lists explicitly."""
    pairs: dict[int, int] = {}
    if not isinstance(settings.delta_from, dict):
        return pairs
    for key, value in settings.delta_from.items():
        where = f"actions.delta_from: {key!r}"
        ours, theirs = action.chosen(key, "action", where), state.chosen(value, "state", where)
        if len(ours) != len(theirs):
            raise InputError(
                f"{where} is {len(ours)} of the action's dimensions, and {value!r} is {len(theirs)} of the "
                "state's. Name as many on each side."
            )
        pairs |= zip(ours, theirs, strict=True)
    return pairs


def _angles(
    settings: ActionSettings, pairs: dict[int, int], state: Vector, action: Vector
) -> dict[str, Angle]:
    """Return the `wrap` settings keyed by `state[N]` or `action[N]`.

    Naming an action's joint also wraps the matching joint of the state.
    """
    angles: dict[str, Angle] = {}
    by_name = measured(action, state)
    for entry, angle in (settings.wrap or {}).items():
        where = f"actions.wrap: {entry!r}"
        is_states = dimensions.named(entry, state.names) or entry.startswith("state[")
        if is_states and not dimensions.named(entry, action.names):
            in_action, in_state = [], state.chosen(entry, "state", where)
        else:
            in_action = action.chosen(entry, "action", where)
            partners = (pairs.get(dimension, by_name[dimension]) for dimension in in_action)
            in_state = [each for each in partners if each is not None and not entry.startswith("action[")]
        if angle.around is None and not (in_action and pairs.keys() >= set(in_action)):
            raise InputError(
                f"{where} is not in actions.delta, so it needs the value that it stays near. For example: "
                f"{{unit: {angle.unit}, around: {angle.turn / 2:.3g}}}."
            )
        angles |= {f"action[{dimension}]": angle for dimension in in_action}
        if angle.around is not None:
            angles |= {f"state[{dimension}]": angle for dimension in in_state}
    return dict(sorted(angles.items()))
