"""Plan the `evaluate` step. torch is imported only if there is something to compute."""

import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from egopipe.base.errors import InputError
from egopipe.base.hashes import FileDigests, fingerprint
from egopipe.config.people import body_names
from egopipe.config.runs import EvaluateSettings, RunConfig
from egopipe.data.twins import twin_groups
from egopipe.layout import MODEL
from egopipe.plan.artifacts import Recipe
from egopipe.plan.dag import Dag
from egopipe.plan.steps import Build, Step, ensure
from egopipe.stages.convert.split import planned_split, split_of
from egopipe.stages.convert.step import content, ensure_store
from egopipe.stages.train.leaks import doubt_about_the_start, scored_episodes
from egopipe.stages.train.step import THE_MODEL, code_behind, require_actions

_VERSION = 1
_CHECKPOINT_VERSION = 2  # the first scored trimmed copies and replays of training episodes


def metrics(result: Mapping[str, Any]) -> dict[str, float]:
    """Return the action error of the policy and of holding still, as means over the datasets."""
    errors = [entry["errors"] for entry in result["datasets"].values()]
    actors = {"action_error": "policy", "hold_still": "hold_still"}
    return {key: statistics.fmean(each[actor]["mean"] for each in errors) for key, actor in actors.items()}


def evaluation(dag: Dag, run: str) -> Step:
    """Return the step that evaluates a run's model on its held-out episodes."""
    training, settings = dag.step("train", run), dag.run(run)

    def recipe(_: FileDigests) -> Recipe:
        own = {"evaluate": settings.evaluate.model_dump(mode="json")}
        inputs = {THE_MODEL: training.output_digest(MODEL)}
        for name in body_names(settings, dag.config.datasets):
            split = planned_split(dag, name, content(dag.step("convert", name), "tables"))
            if split and (repeats := split.repeats(split.held_out)):
                inputs[f"the held-out episodes of {name} that repeat others"] = fingerprint(sorted(repeats))
        return Recipe("evaluate", _VERSION, own, inputs)

    def build(build: Build) -> None:
        from egopipe.stages.evaluate.run import run_evaluation

        robots = body_names(settings, dag.config.datasets)
        if not any(scored_episodes(dag, settings, name) for name in robots):  # as the hub now shows
            raise _nothing_to_score(dag, settings)
        run_evaluation(dag, run, build)

    artifact = dag.artifact("evaluate", dag.layout.run(run))
    return Step(run, artifact, recipe, build, [training], lambda: require_held_out_episodes(dag, settings))


def of_checkpoint(
    dag: Dag,
    file: Path,
    robots: Mapping[str, str | None],
    settings: EvaluateSettings,
    out: Path | None = None,
    ema: bool | None = None,
    device: str = "auto",
) -> Step:
    """Return the step that evaluates a model file. `robots` maps each dataset to the robot to act as."""
    if not file.is_file():
        raise InputError(f"{file} is no file. Name a model.ckpt or a snapshot that `egopipe train` wrote.")
    stores = {name: dag.step("convert", name) for name in robots}
    if out is None:
        out = dag.layout.dataset(next(iter(robots))) / "evaluations" / dag.digests.of_file(file)[:12]
    artifact = dag.artifact("evaluate", out)
    artifact.refuse_files_of_others()

    def recipe(digests: FileDigests) -> Recipe:
        own = {"evaluate": settings.model_dump(mode="json"), "datasets": list(robots.items()), "ema": ema}
        inputs = {THE_MODEL: digests.of_file(file), **code_behind(file, digests)}
        for name, store in stores.items():
            inputs |= {f"the {part} of {name}": content(store, part) for part in ("tables", "frames")}
        return Recipe("evaluate", _CHECKPOINT_VERSION, own, inputs)

    def build(build: Build) -> None:
        from egopipe.stages.evaluate.run import evaluate_file

        evaluate_file(dag, file, robots, settings, ema, device, build)

    return Step(
        str(file), artifact, recipe, build, list(stores.values()), lambda: require_actions(dag, robots)
    )


def has_held_out_episodes(dag: Dag, run: RunConfig) -> bool:
    """Return whether any of a run's datasets has an episode that its model may be scored on."""
    for name in run.shares:
        ensure_store(dag, name)
    return any(
        scored_episodes(dag, run, name, ask_hub=False) for name in body_names(run, dag.config.datasets)
    )


def require_held_out_episodes(dag: Dag, run: RunConfig) -> None:
    """Raise if none of a run's datasets has an episode to score. It is called before training."""
    require_actions(dag, run.shares)
    if has_held_out_episodes(dag, run) and run.init_from and (start := dag.producer(run.init_from)):
        ensure(start)  # only its file tells which episodes it has seen
    if not has_held_out_episodes(dag, run):
        raise _nothing_to_score(dag, run)


def _nothing_to_score(dag: Dag, run: RunConfig) -> InputError:
    causes = "; ".join(_why_none_is_scored(dag, run, name) for name in body_names(run, dag.config.datasets))
    return InputError(f"No episode is held out, so there is nothing to evaluate a policy on. {causes}.")


def _why_none_is_scored(dag: Dag, run: RunConfig, name: str) -> str:
    split, settings = split_of(dag, name), dag.config.dataset(name)
    if split.held_out:
        return doubt_about_the_start(dag, run, name) or (
            f"the model trained on all held-out episodes of {name}, through init_from or another dataset: "
            "add new recordings, or name unseen ones in episodes.holdout"
        )
    if len(split.signatures) == 1:
        return f"{name} has a single episode: record another"
    if len(set(twin_groups(list(split.signatures.values())))) == 1:
        return f"all episodes of {name} are twins, with the same actions: record another, or use `rollout`"
    if settings.episodes.holdout is not None:
        return f"datasets.{name}.episodes.holdout names no episode that is used, or only twins of others"
    return f"datasets.{name}.holdout is 0: set it to a fraction such as 0.1"
