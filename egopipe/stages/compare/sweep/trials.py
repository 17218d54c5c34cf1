"""A sweep's grid of points, and what the trial of each records."""

import itertools
import json
import math
import re
import statistics
from collections.abc import Mapping, Sequence
from pkgutil import resolve_name
from typing import Any

from egopipe.base.hashes import fingerprint
from egopipe.config.schema import SweepConfig
from egopipe.config.variants import variant_of
from egopipe.layout import SWEEPS
from egopipe.plan.dag import Dag
from egopipe.plan.steps import Step
from egopipe.stages.compare.trials import Curves, Trials, result_if_finite
from egopipe.stages.evaluate.step import has_held_out_episodes

_POINTS_IN_A_CURVE = 100


class Sweep(Trials):
    """One entry under `sweeps`."""

    HEADING, COMMAND, VARIANT, TRIAL = SWEEPS, "sweep", "point", "point"

    def __init__(self, dag: Dag, name: str) -> None:
        self.settings: SweepConfig = self.entry(dag.config, name)
        grid = self.settings.grid
        combinations = (dict(zip(grid, each, strict=True)) for each in itertools.product(*grid.values()))
        self.points = {_folder_name(values): values for values in combinations}
        shared = {f"sweeps.{name}.shared": self.settings.shared}
        runs = {
            point: variant_of(dag.loaded, self.settings.run, shared | {f"sweeps.{name}.grid": values})
            for point, values in self.points.items()
        }
        # Blocks are counted from seed 0, so adding a seed to the list changes no other seed's rollouts.
        super().__init__(dag, name, runs, self.settings.seeds, seed_of_first_block=0)

    def evaluating_stages(self, variant: str) -> list[str]:
        run = self.runs[variant]
        return [name for name, stage in self.dag.stages.items() if stage.metrics and stage.applies_to(run)]

    def outcome(self, training: Step, curves: Curves, evaluations: Sequence[Step]) -> dict[str, Any]:
        run, step_times = self.dag.run(training.name), curves["step_s"].values()
        outcome: dict[str, Any] = {
            "loss": _thinned(curves["loss"]),
            "step_s": statistics.median(step_times) if step_times else None,
        }
        for step in evaluations:
            stage = step.artifact.stage
            if stage == "evaluate" and not has_held_out_episodes(self.dag, run):
                continue
            if (result := result_if_finite(step)) is None:
                return outcome | {"diverged_at_step": run.train.steps}
            outcome |= resolve_name(str(self.dag.stages[stage].metrics))(result)
            if stage == "rollout":  # the comparison estimates the noise from single episodes
                outcome["scores"] = [episode["score"] for episode in result["episodes"]]
        return outcome


def _folder_name(values: Mapping[str, Any]) -> str:
    """Return a point's folder name. It depends on its own values alone, so the grid around it may change."""
    words = (f"{key.rpartition('.')[2]}-{json.dumps(values[key])}".replace('"', "") for key in sorted(values))
    return f"{re.sub(r'[^A-Za-z0-9_.-]+', '_', '_'.join(words))[:80]}-{fingerprint(values)[:6]}"


def _thinned(losses: Mapping[int, float]) -> list[list[float]]:
    """Reduce a loss curve to at most 100 points, each the mean step and loss of a stretch of training."""
    finite = [pair for pair in losses.items() if math.isfinite(pair[1])]
    size = max(1, math.ceil(len(finite) / _POINTS_IN_A_CURVE))
    stretches = (finite[start : start + size] for start in range(0, len(finite), size))
    return [list(map(statistics.fmean, zip(*stretch, strict=True))) for stretch in stretches]
