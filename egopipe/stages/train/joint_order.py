"""Match a run's joints by name to those of the model that it starts from.

Weights go by position. So the model keeps the order that it was trained in, and the normalizer reorders.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from egopipe.actions.naming import Vector, places_in
from egopipe.base import console
from egopipe.base.errors import InputError
from egopipe.base.text import some
from egopipe.config.runs import RunConfig
from egopipe.data.checks.finding import Finding, unaccepted
from egopipe.plan.dag import Dag
from egopipe.policy.model_file import read_model_file
from egopipe.policy.robot import Robot
from egopipe.stages.train.leaks import JOINTS, start_of, start_provenance
from egopipe.training.datasets import TrainingSet

Joints = Mapping[str, Vector]  # under `state` and `action`
BY_NAME = "joints_by_name"  # marks the processes of a training whose joints were reordered


def joints_of(robot: Robot) -> dict[str, Vector]:
    """Return a robot's state and action, in the order in which its model takes them."""
    joints = {}
    for what in ("state", "action"):
        names, order = getattr(robot, f"{what}_names"), robot.joint_order.get(what)
        joints[what] = Vector(getattr(robot, f"{what}_dim"), [names[n] for n in order] if order else names)
    return joints


def matches_by_name(processes: Sequence[Mapping[str, Any]]) -> bool:
    """Return whether a training reordered joints so far. Earlier releases went by position."""
    return any(BY_NAME in each for each in processes)


def in_the_order_of_the_start(dag: Dag, run: str, sets: Sequence[TrainingSet]) -> list[TrainingSet]:
    """Give each dataset's joints the places that they had in `init_from`, or in an export's weights."""
    settings = dag.run(run)
    file = dag.input_path(start_of(dag, settings.init_from)) if settings.init_from else None
    earlier = read_model_file(file).robots if file else ()

    def matched(robot: Robot) -> Robot:
        alike = {each.name: joints_of(each) for each in earlier if _may_be_one_body(each, robot)}
        starts = alike if file else _exported_joints(dag, settings)
        has_slots = robot.name in settings.model.capabilities.datasets_with_slots
        return _matched(robot, starts, dag.config.dataset(robot.name).accept, has_slots)

    return [replace(each, robot=matched(each.robot)) for each in sets]


def _may_be_one_body(one: Robot, other: Robot) -> bool:
    """Return whether their recorded orders must agree. Another body's poses have a person's names too."""
    if one.actions.urdf or other.actions.urdf:  # the model sees poses, whatever the joints' order
        return False
    has_a_person = one.space.is_of_a_person or other.space.is_of_a_person
    return not has_a_person or (one.state_dim, one.action_dim) == (other.state_dim, other.action_dim)


def _exported_joints(dag: Dag, run: RunConfig) -> dict[str, Joints]:
    exported: Mapping[str, Any] = (start_provenance(dag, run) or {}).get(JOINTS, {})
    return {"": {what: Vector(*each) for what, each in exported.items()}} if exported else {}


def _matched(robot: Robot, starts: Mapping[str, Joints], accept: Sequence[str], has_slots: bool) -> Robot:
    own = joints_of(robot)
    candidates = [starts[robot.name]] if robot.name in starts else list(starts.values())
    moves = [(start, _orders(start, own)) for start in candidates]
    # Of several robots, it may start from any that has its joints in their places.
    if any(not orders and None not in places_in(start["action"], own["action"]) for start, orders in moves):
        return robot
    if not (moves := [each for each in moves if each[1]]):
        return robot
    start, orders = moves[0]
    reordered = replace(robot, joint_order=orders)
    # A convention or a slot gives each place a meaning, so there the dataset itself must be put in order.
    are_places_fixed = robot.actions.convention != "none" or (has_slots and "action" in orders)
    misplaced = _orders(start, joints_of(reordered))
    if not (are_places_fixed or misplaced):
        console.notice(f"{robot.name} has its joints in another order than the start. They go by name.")
        return reordered
    lines = [
        f"`{what}: {json.dumps(joints_of(reordered)[what].names, ensure_ascii=False)}`" for what in orders
    ]
    if stops := unaccepted([Finding(text, kind="joint_order", subject=text) for text in lines], accept):
        remedy = f"Under datasets.{robot.name}, put {' and '.join(lines)}"
        if what := next(iter(misplaced), None):  # no order helps
            places = places_in(start[what], own[what])
            lacking = (start[what].label(old) for old, place in enumerate(places) if place is None)
            remedy = f"Give the {what} of datasets.{robot.name} the joints that it lacks: {some(lacking)}"
        raise InputError(
            f"The model that this run starts from has the joints of {robot.name} in other places, so its "
            f"weights would serve the wrong joints. {remedy}. To train all the same, put "
            f"`accept: [{', '.join([*accept, *stops])}]` there."
        )
    return robot


def _orders(start: Joints, own: Joints) -> dict[str, list[int]]:
    """Return the order that brings the state and the action nearest to the start's, where joints moved."""
    orders = {}
    for what, now in own.items():
        places = places_in(start[what], now)
        shared = [place for place in places if place is not None]
        # Two robots may share a name or two, such as `gripper`.
        is_one_robot = 2 * len(shared) > min(start[what].width, now.width)
        if now.names and is_one_robot and any(place not in (None, old) for old, place in enumerate(places)):
            others = iter(place for place in range(now.width) if place not in shared)
            order = [next(others, None) if place is None else place for place in places] + list(others)
            orders[what] = [place for place in order if place is not None]
    return orders
