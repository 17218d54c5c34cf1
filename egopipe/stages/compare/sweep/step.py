"""The steps of a sweep: a trial for each point and seed, and the comparison."""

import itertools
import json
import math
import re
import statistics
from collections.abc import Mapping
from functools import cache
from typing import Any

from egopipe.base.errors import InputError, suggest
from egopipe.base.files import read_json, write_json
from egopipe.base.hashes import FileDigests, fingerprint
from egopipe.config.variants import variant_of
from egopipe.layout import SWEEPS
from egopipe.plan.artifacts import Recipe
from egopipe.plan.dag import Dag
from egopipe.plan.steps import Build, Step, ensure, ensure_needs
from egopipe.stages.compare.trials import Trials, outcome_of, result_of
from egopipe.stages.evaluate.step import has_held_out_episodes, require_held_out_episodes
from egopipe.stages.rollout import step as rollout
from egopipe.stages.train.step import THE_MODEL

POINT, RESULT, RUNS_TABLE = "point.json", "result.json", "runs.csv"
POINT_FORMAT_VERSION = 1
_VERSION = 1
_POINTS_IN_A_CURVE = 100


def sweep(dag: Dag, name: str, *, force: bool = False) -> None:
    """`egopipe sweep`. With `force`, every point trains again."""
    from egopipe.stages.compare.sweep.report import print_sweep

    step = dag.step("sweep", name)
    for part in (step, *step.needs) if force else ():
        part.forced = True
    ensure(step)
    print_sweep(read_json(step.output(RESULT), "Run the command again."))
    _, page, table = step.artifact.paths
    print(f"{table} and {page} are ready.")


class Sweep(Trials):
    """One entry under `sweeps`."""

    HEADING, COMMAND, VARIANT, TRIAL = SWEEPS, "sweep", "point", "point"

    def __init__(self, dag: Dag, name: str) -> None:
        config = dag.config
        if name not in config.sweeps:
            raise InputError(
                f"The config has no sweep {name!r} under `sweeps`. {suggest(name, config.sweeps)}"
            )
        self.settings = settings = config.sweeps[name]
        if settings.run not in config.runs:
            raise InputError(
                f"sweeps.{name}.run: there is no run {settings.run!r}. {suggest(settings.run, config.runs)}"
            )
        grid = (
            dict(zip(settings.grid, each, strict=True)) for each in itertools.product(*settings.grid.values())
        )
        self.points = {_folder_name(values): values for values in grid}
        shared = {f"sweeps.{name}.shared": settings.shared}
        runs = {
            point: variant_of(dag.loaded, settings.run, shared | {f"sweeps.{name}.grid": values})
            for point, values in self.points.items()
        }
        first, seeds = next(iter(runs.values())).train.seed, settings.seeds
        self.check = cache(self._check)
        super().__init__(dag, name, runs, range(first, first + seeds) if isinstance(seeds, int) else seeds)

    @classmethod
    def of(cls, dag: Dag, name: str) -> "Sweep":
        return dag.cached(cls, name)

    def seed_index(self, seed: int) -> int:
        """It follows from the seed alone, so that adding one to a list repeats no other's rollouts."""
        return seed % 10_000

    def no_such_trial(self, variant: str, seed: int) -> InputError:
        hint = f"Add it to sweeps.{self.name}.seeds." if variant in self.runs else suggest(variant, self.runs)
        return InputError(f"The sweep {self.name} has no point {variant} with seed {seed}. {hint}")

    def _check(self, point: str) -> None:
        """Refuse a point that could not be judged once it is trained."""
        if not self.runs[point].rollout:
            require_held_out_episodes(self.dag, self.runs[point])
        elif not all(self.trial(point, seed).finished() for seed in self.seeds):
            rollout.check_before_training(self.dag, self.run_name(point))
        ensure_needs(self.training(point))


def _folder_name(values: Mapping[str, Any]) -> str:
    """It depends on the point's own values alone, so that the rest of the grid may change."""
    words = (f"{key.rpartition('.')[2]}-{json.dumps(values[key])}".replace('"', "") for key in sorted(values))
    return f"{re.sub(r'[^A-Za-z0-9_.-]+', '_', '_'.join(words))[:80]}-{fingerprint(values)[:6]}"


def point(dag: Dag, name: str) -> Step:
    """A training, its evaluation and any rollout. Unlike those, this also finishes by diverging."""
    _, sweep_name, own, seed = name.split("/")
    swept = Sweep.of(dag, sweep_name)
    training = swept.training(own, int(seed.removeprefix("seed-")))
    judges = [dag.step(stage, name) for stage in ("evaluate", "rollout")[: 1 + bool(dag.run(name).rollout)]]

    def recipe(digests: FileDigests) -> Recipe:
        settings: dict[str, Any] = {}
        inputs: dict[str, str] = {}
        for part in (step.make_recipe(digests) for step in (training, *judges)):
            settings |= {**part.settings, f"{part.stage} version": part.version}
            inputs |= {what: digest for what, digest in part.inputs.items() if what != THE_MODEL}
        return Recipe("point", _VERSION, settings, inputs)

    def build(build: Build) -> None:
        for step in (training, *judges):
            step.forced = build.forced
        outcome, metrics = outcome_of(training, f"{sweep_name}: {own} with {seed.replace('-', ' ')}")
        outcome |= {"loss": _thinned(metrics["loss"]), "step_s": _median(metrics["step_s"])}
        for step in judges if outcome["model_sha256"] else ():
            if step.artifact.stage == "rollout" or has_held_out_episodes(dag, dag.run(name)):
                if (result := result_of(step)) is None:
                    outcome["diverged_at_step"] = dag.run(name).train.steps
                    break
                outcome |= _figures(result)
        build.inputs_read()
        write_json(build.work / POINT, {"format_version": POINT_FORMAT_VERSION, **outcome})

    artifact = dag.artifact("point", training.artifact.folder)
    return Step(name, artifact, recipe, build, training.needs, lambda: swept.check(own))


def comparison(dag: Dag, name: str) -> Step:
    swept = Sweep.of(dag, name)
    trials = {f"{own}, seed {seed}": swept.trial(own, seed) for own, seed in swept.trials}

    def recipe(_: FileDigests) -> Recipe:
        settings = {"run": swept.settings.run, "points": list(swept.points), "seeds": list(swept.seeds)}
        return Recipe(
            "sweep", _VERSION, settings, {what: step.output_digest(POINT) for what, step in trials.items()}
        )

    def build(build: Build) -> None:
        from egopipe.stages.compare.sweep.run import compare

        compare(swept, build)

    def prepare() -> None:
        for own in swept.points:
            swept.check(own)
        swept.train_side_by_side()

    return Step(name, dag.artifact("sweep", swept.folder), recipe, build, list(trials.values()), prepare)


def _figures(result: Mapping[str, Any]) -> dict[str, Any]:
    if "episodes" in result:
        scores = [episode["score"] for episode in result["episodes"]]
        return {"score": result["score"], "success_rate": result["success_rate"], "scores": scores}
    errors = [entry["errors"] for entry in result["datasets"].values()]
    actors = {"action_error": "policy", "hold_still": "hold_still"}
    return {key: statistics.fmean(each[actor]["mean"] for each in errors) for key, actor in actors.items()}


def _thinned(losses: Mapping[int, float]) -> list[list[float]]:
    """The mean step and loss of each stretch of the training."""
    finite = [pair for pair in losses.items() if math.isfinite(pair[1])]
    size = max(1, math.ceil(len(finite) / _POINTS_IN_A_CURVE))
    stretches = (finite[start : start + size] for start in range(0, len(finite), size))
    return [list(map(statistics.fmean, zip(*stretch, strict=True))) for stretch in stretches]


def _median(seconds: Mapping[int, float]) -> float | None:
    return statistics.median(seconds.values()) if seconds else None
