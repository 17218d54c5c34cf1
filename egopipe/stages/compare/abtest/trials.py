"""An A/B test's two arms as trials, and what each trial records."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from egopipe.config.schema import AbTestConfig
from egopipe.plan.dag import Dag
from egopipe.plan.steps import Step
from egopipe.stages.compare.abtest.arms import ARMS, resolve_arms
from egopipe.stages.compare.trials import Curves, Trials, result_if_finite


class AbTest(Trials):
    """One entry under `abtests`."""

    HEADING, COMMAND, VARIANT, TRIAL = "abtests", "abtest", "arm", "trial"

    def __init__(self, dag: Dag, name: str) -> None:
        self.settings: AbTestConfig = self.entry(dag.config, name)
        self.arms = resolve_arms(dag.loaded, name)
        self._checked = False
        final_model_only = {"snapshot_every": None, "extendable": False}
        runs = {
            arm: run.model_copy(update={"train": run.train.model_copy(update=final_model_only)})
            for arm, run in self.arms.runs.items()
        }
        super().__init__(dag, name, runs, self.settings.seeds, seed_of_first_block=runs["a"].train.seed)

    @property
    def rollouts_file(self) -> Path | None:
        return Path(self.settings.rollouts).expanduser() if self.settings.rollouts else None

    @property
    def differences(self) -> dict[str, list[Any]]:
        return {key: list(values) for key, values in self.arms.differences.items()}

    def evaluating_stages(self, variant: str) -> list[str]:
        return ["rollout"] if self.settings.metric else []

    def version_key(self, stage: str) -> str:
        return {"train": "trainer", "rollout": "simulator"}[stage]

    def outcome(self, training: Step, curves: Curves, evaluations: Sequence[Step]) -> dict[str, Any]:
        if not self.settings.metric:
            return {}
        result = result_if_finite(evaluations[0]) if evaluations else None
        return {"episodes": result["episodes"] if result else None}

    def needs(self, variant: str | None = None) -> Sequence[Step]:
        """Return what both arms train from. Every trial needs it all, so `check` precedes any training."""
        return list(dict.fromkeys(step for arm in ARMS for step in self.training(arm).needs))

    def check(self, variant: str | None = None) -> None:
        """Raise if the two arms could not be compared once they are trained."""
        if self._checked:
            return
        for arm in ARMS:
            super().check(arm)
        if "datasets" in self.arms.differences and not self.settings.metric:
            from egopipe.stages.compare.abtest.action_error import shared_episodes
            from egopipe.stages.train.run import training_sets

            shared_episodes(*(training_sets(self.dag, self.run_name(arm)) for arm in ARMS))
        self._checked = True
