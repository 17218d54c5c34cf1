"""Prepare a dataset that holds attempts: what stays as in the starting model, and each frame's weight."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from egopipe.base import console
from egopipe.base.errors import InputError
from egopipe.base.files import exclusive, replacing
from egopipe.base.hashes import fingerprint
from egopipe.config.improve import shared_seeds, split_round
from egopipe.config.people import teachers_of
from egopipe.config.runs import RunConfig
from egopipe.layout import listed_sources
from egopipe.plan.artifacts import Recipe
from egopipe.plan.dag import Dag
from egopipe.plan.steps import nothing
from egopipe.policy.input_transform import input_transform_of
from egopipe.policy.model_file import ModelFile, chosen_robot, read_model_file
from egopipe.policy.recorded import RecordedRanges
from egopipe.policy.robot import Robot
from egopipe.sim.registry import as_trained, options_in_effect, suite_of
from egopipe.stages.convert.run import converted_store
from egopipe.stages.train.leaks import start_of
from egopipe.stages.train.origin import seeds_used, sources_of
from egopipe.stages.train.rounds import CREDIT_VERSION, attempted_dataset
from egopipe.training import value
from egopipe.training.credit import Values, assign_credit
from egopipe.training.datasets import TrainingSet
from egopipe.training.world import choose_device


def as_in_the_start(dag: Dag, name: str, dataset: TrainingSet) -> Robot:
    """Return a dataset's robot with the statistics of the model in `init_from`, and its choice to hide state.

    Attempts would shift both, and the weights that made those attempts would then mean something else.
    Without demonstrations, it also keeps that model's largest steps, so that no policy raises its own limit,
    and the ranges in which that model has learned to act.
    """
    run, robot = dag.run(name), dataset.robot
    if not run.init_from:
        return robot
    content = read_model_file(file := dag.input_path(start_of(dag, run.init_from)))
    if run.improve and robot.name == attempted_dataset(dag, run):  # the dataset may have changed since
        refuse_a_wrong_start(dag, name, file, content)
    for start in [each for each in content.robots if each.name == robot.name] or content.robots:
        if _has_same_joints(robot, start) and robot.actions == start.actions:
            if robot.actions.frames_per_tick > 1 and math.isclose(robot.fps, start.rate, rel_tol=0.02):
                raise InputError(
                    f"The attempts of {robot.name} have {robot.fps:g} frames a second, the rate at which "
                    f"{run.init_from} acts, so its stride would be applied twice. Set "
                    f"datasets.{robot.name}.actions.stride to 1."
                )
            recorded = robot.recorded
            if all(each.is_attempt for each in dataset.training_episodes):
                recorded = _with_limits_of(start.recorded, recorded)
            return replace(
                robot,
                recorded=recorded,
                stats=robot.stats if run.statistics_file(robot.name) else start.stats,
                hides_state=start.hides_state if run.train.state == "auto" else robot.hides_state,
            )
    return robot


def _with_limits_of(start: RecordedRanges, own: RecordedRanges) -> RecordedRanges:
    """Return `own` with the largest steps of `start`, and with ranges that cover both."""
    recorded = own.copy()
    if "action_step" in start:
        recorded["action_step"] = start["action_step"]
    if "action_range" in start and "action_range" in own:
        recorded["state_range"] = _covering(start["state_range"], own["state_range"])
        recorded["action_range"] = _covering(start["action_range"], own["action_range"])
    return recorded


def _covering(one: Sequence[Sequence[float]], other: Sequence[Sequence[float]]) -> list[list[float]]:
    return [[min(*ours, *theirs), max(*ours, *theirs)] for ours, theirs in zip(one, other, strict=True)]


def _has_same_joints(one: Robot, other: Robot) -> bool:
    """Compare the widths, and any names that both have. Reading unnamed attempts may give them names."""
    names = ((one.state_names, other.state_names), (one.action_names, other.action_names))
    return (one.state_dim, one.action_dim) == (other.state_dim, other.action_dim) and all(
        list(ours) == list(theirs) for ours, theirs in names if ours and theirs
    )


def with_advantages(dag: Dag, run: RunConfig, recipe: Recipe, dataset: TrainingSet) -> TrainingSet:
    """Return the dataset with its attempts weighted by a value model."""
    if dataset.credit is None:
        return dataset
    name = dataset.robot.name
    values = _values(dag, run, recipe, dataset)
    credit = assign_credit(dataset.training_episodes, dataset.robot.actions.frames, values)
    console.notice(f"{name}: {credit.summary}")
    has_demonstrations = len(credit.weights) < len(dataset.training_ids)
    if not any(weights.any() for weights in credit.weights.values()):
        cause = f"No attempt of {name} succeeded or was corrected, so there is nothing to learn from them."
        if not has_demonstrations:
            raise InputError(
                f"{cause} Add demonstrations to its source, or record each attempt's outcome. If they are "
                f"demonstrations, set datasets.{name}.attempts to false."
            )
        console.warn(f"{cause} Take over where the policy fails, or add demonstrations.")
    return replace(dataset, credit=credit)


def _values(dag: Dag, run: RunConfig, recipe: Recipe, dataset: TrainingSet) -> Values:
    """Return the value model's estimates. They are cached, so all ranks and a resumed training share them."""
    name = dataset.robot.name
    decided_by = [name, recipe.inputs, recipe.settings["data"], run.normalization, run.model.for_recipe()]
    file = dag.layout.cache / "values" / f"{fingerprint([CREDIT_VERSION, *decided_by])}.npy"
    attempts = [each for each in dataset.training_episodes if each.is_attempt]
    with exclusive(file.with_suffix(".lock"), nothing):
        if not file.exists():
            found = value.estimate_values(dataset, choose_device(run.train.device))
            rows = [found.get(each.id, np.zeros(len(each), np.float32)) for each in attempts]
            with replacing(file) as scratch, scratch.open("wb") as opened:
                np.save(opened, np.concatenate(rows) if found else np.zeros(0))
    if not len(joined := np.load(file)):
        return {}
    ends = np.cumsum([len(each) for each in attempts])[:-1]
    return {each.id: own for each, own in zip(attempts, np.split(joined, ends), strict=True)}


def refuse_a_wrong_start(dag: Dag, name: str, file: Path, start: ModelFile) -> None:
    """Raise unless the run can learn from a model's attempts, and judge it by them against later models."""
    run, whole = dag.run(name), dag.run(split_round(name)[0]).improve
    assert run.improve and whole
    dataset, robot = attempted_dataset(dag, run), chosen_robot(start, run.improve.robot, file)
    _refuse_another_robot(dag, run, dataset, robot)
    _refuse_another_test(dag, run, dataset, sources_of(start, robot.name))
    _refuse_used_seeds(run, whole.played_seeds, seeds_used(start, run.improve.env))


def _refuse_another_test(dag: Dag, run: RunConfig, dataset: str, sources_of_the_start: Sequence[str]) -> None:
    """Each model plays the tasks and options of its own sources, unless `improve` names them."""
    assert run.improve
    teachers = map(dag.config.dataset, teachers_of(dataset, run, dag.config.datasets))
    sources = [source for each in teachers for source in listed_sources(each.source)]
    ours, theirs = (as_trained(run.improve.last_round(), each) for each in (sources, sources_of_the_start))
    tasks = [{task.name for task in suite_of(each).tasks} for each in (ours, theirs)]
    options = [options_in_effect(each) for each in (ours, theirs)]
    for key, differs in (("tasks", tasks[0] != tasks[1]), ("options", options[0] != options[1])):
        if differs:
            raise InputError(
                f"{run.init_from} and the dataset {dataset} have different {key} of {run.improve.env}, so "
                f"the rounds' successes could not be compared. Name those to attempt in improve.{key}."
            )


def _refuse_used_seeds(run: RunConfig, played: range, used: Sequence[range]) -> None:
    """Raise if the model that a round starts from has used any seed that the whole run plays."""
    assert run.improve
    # After the first round, the model also lists this run's own seeds.
    earlier = [each for each in used if run.improve.rounds == 1 or each.start != run.improve.seed]
    for seeds in earlier:
        if shared_seeds(seeds, played):
            raise InputError(
                f"{run.init_from} has learned from its attempts on the seeds {seeds[0]} to {seeds[-1]} of "
                f"{run.improve.env}, so they would flatter it. Set improve.seed to "
                f"{max(each.stop for each in earlier)}."
            )


def _refuse_another_robot(dag: Dag, run: RunConfig, dataset: str, robot: Robot) -> None:
    """Raise unless a model's robot sees and acts as a dataset does, so that its attempts can join it."""
    store = converted_store(dag, dataset)
    intakes = (input_transform_of(dag.config.dataset(dataset), store) or {}, robot.intake or {})
    edits = [fingerprint([each.get("crops"), each.get("views")]) for each in intakes]
    for what, ours, theirs in (
        ("frame sizes", store.frame_sizes(), {name: tuple(size) for name, size in robot.cameras.items()}),
        (
            "state and action widths",
            (store.state_dim or 0, store.action_dim),
            (robot.state_dim, robot.action_dim),
        ),
        ("rates", round(store.episodes[0].fps), round(robot.fps)),
        ("crops or turns of their cameras", edits[0], edits[1]),
    ):
        if ours != theirs:
            raise InputError(
                f"{run.init_from} and the dataset {dataset} have different {what}, so the model's attempts "
                "cannot join that dataset. Set init_from to a model that was trained on it as it is now."
            )
