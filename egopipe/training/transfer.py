"""Carry a model's weights over to other bodies: keep what means the same there, and start the rest anew.

Cameras go by name and then by role. The state's and the action's dimensions go by name, so a person's
`right_x` serves a gripper's.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from egopipe.actions.naming import Vector, places_in
from egopipe.base.text import some
from egopipe.models.bodies import BodyPart, Meaning
from egopipe.models.interface import PolicyModel
from egopipe.policy.robot import Robot

_VECTORS = ("state", "action")


@dataclass(frozen=True)
class Pair:
    """One of the run's robots, and the starting model's robot whose weights it takes."""

    robot: Robot
    start: Robot

    @cached_property
    def sources(self) -> dict[tuple[str, int | str], int | str | None]:
        """The start's camera or dimension for each of the robot's, by kind, or None where it has none."""
        found: dict[tuple[str, int | str], int | str | None] = {}
        for what in _VECTORS:
            found |= {(what, number): place for number, place in enumerate(self.places(what))}
        return found | {("camera", name): self._camera(name) for name in self.robot.cameras}

    def places(self, what: str) -> list[int | None]:
        """Return where each dimension of the robot's state or action is in the start's."""
        ours, theirs = _vector(self.robot, what), _vector(self.start, what)
        places = places_in(ours, theirs)
        # Without a name in common, the place tells only for unnamed joints, and for a left and a right pose.
        if self.robot.space.convention.has_poses or self.start.space.convention.has_poses:
            conventions = {each.actions.convention for each in (self.robot, self.start)}
            is_by_place = len(conventions) == 1 or conventions == {"egocentric", "camera_frame"}
        else:
            is_by_place = not (any(ours.keys()) and any(theirs.keys()))
        if is_by_place and ours.width == theirs.width and set(places) <= {None}:
            return list(range(ours.width))
        return places

    def in_the_start(self, meaning: Meaning | None) -> Meaning | None:
        """Return what a row or column is called in the start's weights."""
        if meaning is None or (key := (meaning.kind, meaning.which)) not in self.sources:
            return meaning
        return None if (which := self.sources[key]) is None else meaning._replace(which=which)

    def _camera(self, name: str) -> str | None:
        if name in self.start.cameras:
            return name
        role = self.robot.role(name)
        ours = [each for each in self.robot.cameras if self.robot.role(each) == role]
        theirs = [each for each in self.start.cameras if self.start.role(each) == role]
        # Renamed cameras pair up in order. Any trained encoder is a better start than a random one.
        free = [each for each in theirs if each not in ours]
        rank = [each for each in ours if each not in self.start.cameras].index(name)
        return next(iter([*free[rank:], *theirs, *self.start.cameras]), None)


def pairs_of(robots: Sequence[Robot], starts: Sequence[Robot]) -> list[Pair]:
    """Pair each robot with the start's of its name, or else the one with most of its actions."""

    def likeness(pair: Pair) -> tuple[bool, int, bool]:
        shared = sum(place is not None for place in pair.places("action"))
        return pair.start.name == pair.robot.name, shared, pair.start.actions == pair.robot.actions

    return [max((Pair(robot, start) for start in starts), key=likeness) for robot in robots]


def are_other_bodies(pairs: Sequence[Pair], starts: Sequence[Robot]) -> bool:
    """Return whether the shapes differ, a dataset has another place, or a person and a robot are exchanged.

    A robot's own joints have been put in the start's order by now.
    """
    names = [each.name for each in starts]
    return [_shape(pair.robot) for pair in pairs] != [*map(_shape, starts)] or any(
        (pair.robot.name in names and names.index(pair.robot.name) != number)
        or bool(pair.robot.actions.urdf) != bool(pair.start.actions.urdf)
        or pair.robot.space.is_of_a_person != pair.start.space.is_of_a_person
        for number, pair in enumerate(pairs)
    )


def _shape(robot: Robot) -> tuple[int, ...]:
    own = robot.embodiment
    return len(own.cameras), own.state_dim, own.action_dim, own.horizon


def carried_over(
    given: Mapping[str, Tensor], earlier: PolicyModel, model: PolicyModel, pairs: Sequence[Pair]
) -> dict[str, Tensor]:
    """Return `earlier`'s weights `given` under `model`'s names, with its own values where they have none.

    A tensor that differs for another reason than the body keeps its shape, so that the caller refuses it.
    """
    own = model.state_dict()
    of_bodies = tuple(
        each for parts in earlier.body_parts().values() for part in parts for each in part.prefixes
    )
    carried = {name: weight for name, weight in given.items() if not name.startswith(of_bodies)}
    # Of the robots that share a part, one that was in the start comes last, and so decides.
    for pair in sorted(pairs, key=lambda each: each.robot.name == each.start.name):
        for part, source in _matched_parts(earlier, model, pair):
            if source is None:
                anew = {name: weight for name, weight in own.items() if name.startswith(part.prefixes)}
                carried = anew | carried
                continue
            for prefix, old_prefix in zip(part.prefixes, source.prefixes, strict=True):
                for old in (name for name in given if name.startswith(old_prefix)):
                    name = prefix + old.removeprefix(old_prefix)
                    if name in part.axes and old in source.axes:
                        axis, meanings = part.axes[name]
                        wanted = [pair.in_the_start(each) for each in meanings]
                        into = carried.get(name, own[name])
                        carried[name] = _filled(into, given[old], axis, wanted, source.axes[old][1])
                    else:
                        carried[name] = given[old]
    return carried


def account(earlier: PolicyModel, model: PolicyModel, pair: Pair) -> str:
    """Say what a robot keeps of the start's weights, and what begins anew."""
    kept, anew = ["the trunk"], []
    for part, source in _matched_parts(earlier, model, pair):
        title = f"{part.title} of {part.camera}" if part.camera else part.title
        if source is None or _keeps_nothing(part, pair, model):
            anew.append(title)
        else:
            kept.append(title if source.camera == part.camera else f"{title} (from {source.camera})")
    for what in _VECTORS:
        vector, places = _vector(pair.robot, what), pair.places(what)
        if new := [vector.in_words(number) for number, place in enumerate(places) if place is None]:
            anew.append(f"the weights of the {what}'s {some(new)}")
    if (horizon := pair.start.space.horizon) < pair.robot.space.horizon:
        anew.append(f"the chunk's steps after the first {horizon}")
    rest = f"Starting anew: {'; '.join(anew)}." if anew else "Nothing starts anew."
    return f"{pair.robot.name} keeps, from {pair.start.name}: {'; '.join(kept)}. {rest}"


def _keeps_nothing(part: BodyPart, pair: Pair, model: PolicyModel) -> bool:
    """Return whether all of a part's weights stand for dimensions that the start lacks."""
    names = (name for name in model.state_dict() if name.startswith(part.prefixes))
    return all(name in part.axes and not any(map(pair.in_the_start, part.axes[name][1])) for name in names)


def _vector(robot: Robot, what: str) -> Vector:
    """Return a robot's state or action as its model takes it."""
    recorded = (tuple(each or ()) for each in (robot.state_names, robot.action_names))
    names = robot.space.names(*recorded)[_VECTORS.index(what)]
    order = robot.joint_order.get(what) or range(len(names))
    return Vector(len(names), [names[number] for number in order])


def _matched_parts(
    earlier: PolicyModel, model: PolicyModel, pair: Pair
) -> Iterator[tuple[BodyPart, BodyPart | None]]:
    """Yield each part of the robot, with the start's part from which it begins."""
    sources = {(part.title, part.camera): part for part in earlier.body_parts()[pair.start.name]}
    for part in model.body_parts()[pair.robot.name]:
        camera = pair.sources["camera", part.camera] if part.camera else None
        yield part, sources.get((part.title, None if camera is None else str(camera)))


def _filled(
    into: Tensor,
    given: Tensor,
    axis: int,
    wanted: Sequence[Meaning | None],
    offered: Sequence[Meaning | None],
) -> Tensor:
    """Return a copy of `into` with the slices of `given` that have the wanted meanings."""
    others = [[size for number, size in enumerate(each.shape) if number != axis] for each in (into, given)]
    if others[0] != others[1] or into.shape[axis] != len(wanted):
        return given
    places = {meaning: place for place, meaning in enumerate(offered) if meaning is not None}
    found = {number: places[meaning] for number, meaning in enumerate(wanted) if meaning in places}
    filled = into.clone()
    filled.movedim(axis, 0)[list(found)] = given.movedim(axis, 0)[list(found.values())].to(filled.dtype)
    return filled
