"""Checks that actions which share a dimension of the head have the same name."""

from collections.abc import Mapping, Sequence
from itertools import combinations

from egopipe.actions.naming import Vector, counterparts
from egopipe.base.errors import InputError
from egopipe.base.text import some


def check_slots(given: Mapping[str, Sequence[int]], names: Mapping[str, Sequence[str]]) -> None:
    """Raise if the default slots, or the `given` ones, pair actions that have different names."""
    vectors = {dataset: Vector(len(own), own) for dataset, own in names.items()}
    slots = {dataset: given.get(dataset, range(len(own))) for dataset, own in names.items()}
    if any(len(slots[dataset]) != len(own) for dataset, own in names.items()):
        return  # `wire` reports this error
    for one, other in combinations(sorted(names, key=lambda dataset: -len(names[dataset])), 2):
        ours, theirs = vectors[one], vectors[other]
        our_keys, their_keys = ours.keys(), theirs.keys()
        shared = [(slots[one].index(slot), n) for n, slot in enumerate(slots[other]) if slot in slots[one]]
        clashes = [
            (m, n) for m, n in shared if our_keys[m] and their_keys[n] and our_keys[m] != their_keys[n]
        ]
        if not clashes:
            continue
        pairs = some((f"{theirs.label(n)} with {ours.label(m)}" for m, n in clashes), most=4)
        by_name = [slots[one][m] for m in counterparts(theirs, ours) if m is not None]
        remedy = (
            f"By their names, that is `action_slots: {{{other}: {by_name}}}`."
            if len(by_name) == theirs.width
            else "Give them conventions that line up, such as egocentric for people and camera_frame for "
            "robots with the same `rotation`, or set `heads: separate`."
        )
        raise InputError(
            f"{'model.action_slots' if one in given or other in given else 'The shared head'} pairs actions "
            f"of {other} with others of {one}: {pairs}. {remedy} If they are the same things under other "
            "names, set model.match_slots to position."
        )
