"""What an evaluation depends on. torch is imported only if there is something to compute."""

import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from egopipe.base.errors import InputError
from egopipe.base.hashes import FileDigests
from egopipe.config.runs import EvaluateSettings, RunConfig
from egopipe.data.split import held_out_of
from egopipe.layout import MODEL
from egopipe.plan.artifacts import Recipe
from egopipe.plan.dag import Dag
from egopipe.plan.steps import Build, Step
from egopipe.stages.convert.step import content, ensure_store
from egopipe.stages.train.step import THE_MODEL, require_actions

_VERSION = 1


def metrics(result: Mapping[str, Any]) -> dict[str, float]:
    """Return the action error of the policy and of holding still, as means over the datasets."""
    errors = [entry["errors"] for entry in result["datasets"].values()]
    actors = {"action_error": "policy", "hold_still": "hold_still"}
    return {key: statistics.fmean(each[actor]["mean"] for each in errors) for key, actor in actors.items()}


def evaluation(dag: Dag, run: str) -> Step:
    training, settings = dag.step("train", run), dag.run(run)

    def recipe(_: FileDigests) -> Recipe:
        own = {"evaluate": settings.evaluate.model_dump(mode="json")}
        return Recipe("evaluate", _VERSION, own, {THE_MODEL: training.output_digest(MODEL)})

    def build(build: Build) -> None:
        from egopipe.stages.evaluate.run import run_evaluation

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
    """Evaluate a model file as it is. `robots` maps each dataset to the robot that acts in it."""
    if not file.is_file():
        raise InputError(f"{file} is no file. Name a model.ckpt or a snapshot that `egopipe train` wrote.")
    stores = {name: dag.step("convert", name) for name in robots}
    if out is None:
        out = dag.layout.dataset(next(iter(robots))) / "evaluations" / dag.digests.of_file(file)[:12]
    artifact = dag.artifact("evaluate", out)
    artifact.refuse_files_of_others()

    def recipe(digests: FileDigests) -> Recipe:
        own = {"evaluate": settings.model_dump(mode="json"), "datasets": list(robots.items()), "ema": ema}
        inputs = {THE_MODEL: digests.of_file(file)}
        for name, store in stores.items():
            inputs |= {f"the {part} of {name}": content(store, part) for part in ("tables", "frames")}
        return Recipe("evaluate", _VERSION, own, inputs)

    def build(build: Build) -> None:
        from egopipe.stages.evaluate.run import evaluate_file

        evaluate_file(dag, file, robots, settings, ema, device, build)

    return Step(
        str(file), artifact, recipe, build, list(stores.values()), lambda: require_actions(dag, robots)
    )


def has_held_out_episodes(dag: Dag, run: RunConfig) -> bool:
    return any(held_out_of(_ids(dag, name), dag.config.dataset(name)) for name in run.shares)


def require_held_out_episodes(dag: Dag, run: RunConfig) -> None:
    """Fail before training, not after it, if none of the run's datasets has anything to be judged on."""
    require_actions(dag, run.shares)
    if not has_held_out_episodes(dag, run):
        causes = (
            f"{name} has a single episode: record another"
            if len(_ids(dag, name)) == 1
            else f"datasets.{name}.episodes.holdout names no episode that is used: name one"
            if dag.config.dataset(name).episodes.holdout is not None
            else f"datasets.{name}.holdout is 0: set it to a share such as 0.1"
            for name in run.shares
        )
        raise InputError(
            f"No episode is held out, so there is nothing to judge a policy on. {'; '.join(causes)}."
        )


def _ids(dag: Dag, dataset: str) -> list[str]:
    return [episode.id for episode in ensure_store(dag, dataset).episodes]
