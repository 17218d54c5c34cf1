"""The two arms of an A/B test as whole runs, and what follows from the settings in which they differ."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from egopipe.base.errors import InputError
from egopipe.config.loading import LoadedConfig
from egopipe.config.runs import RunConfig
from egopipe.config.schema import Config
from egopipe.config.training import TrainSettings
from egopipe.config.variants import CHANGE_THE_LOSS, variant_of
from egopipe.plan.steps import setting_changes

ARMS = ("a", "b")

# The arms must share these keys, which decide how trials are paired and evaluated.
_SHARED = ("train.seed", "train.eval_samples", *(f"{name}." for name in RunConfig.sections_after_training()))
# These keys change how a policy is run, but not the task. Arms compared by rollouts may differ.
_HOW_IT_ACTS = tuple(
    f"rollout.{key}"
    for key in ("execute", "delay", "chunking", "fade", "batch", "robot", "prompt", "state", "cameras")
)
_SPLITTING = ("train.accumulate", "train.micro_batch")
_SAME_ARITHMETIC = ("train.compile.", *_SPLITTING, *(f"train.{key}" for key in TrainSettings.NEUTRAL))


@dataclass(frozen=True)
class ArmConfigs:
    runs: Mapping[str, RunConfig]  # by arm
    config: Config

    @cached_property
    def differences(self) -> dict[str, tuple[Any, Any]]:
        """The dotted keys that differ once defaults are filled in, with a's value and b's."""
        a, b = self.runs.values()
        changes = setting_changes(*(run.comparable() for run in (a, b)))
        for one, other in ((a.model, b.model), (b.model, a.model)):
            # An unused key that a release added to one model must not make a comparison of two models stale.
            for key in one.UNHASHED_AT_DEFAULT - one.for_recipe().keys() - type(other).model_fields.keys():
                changes.pop(f"model.{key}", None)
        if a.shares == b.shares:
            return changes
        return {"datasets": (a.shares, b.shares)} | self._dataset_differences() | changes

    @property
    def loss_changers(self) -> list[str]:
        """The differences that give the loss another meaning in each arm."""
        return [key for key in self._result_changers if key.startswith(CHANGE_THE_LOSS)]

    @property
    def should_compute_the_same(self) -> bool:
        """Whether both arms should compute the same step in float32, so that only their speed differs."""
        others = self._result_changers
        in_training = [key for key in self.differences if not key.startswith("rollout.")]
        return not others or (others == ["train.precision"] and len(in_training) > 1)

    @property
    def differ_only_in_precision(self) -> bool:
        """Whether only `train.precision` or `train.fast_paths` differs."""
        in_training = {key for key in self.differences if not key.startswith("rollout.")}
        return bool(in_training) and in_training <= {"train.precision", "train.fast_paths"}

    @property
    def augmentation_differences(self) -> list[str]:
        """The differing keys that change frames."""
        return [key for key in self.differences if key.startswith("augment.") and key != "augment.nudge"]

    @property
    def _result_changers(self) -> list[str]:
        """The differences that change a training step's result, and not only its speed."""
        neutral = ("rollout.", *_SAME_ARITHMETIC, *(f"model.{key}" for key in self.runs["a"].model.NEUTRAL))
        changing = _SPLITTING if self.runs["a"].model.capabilities.mixes_samples else ()
        return [key for key in self.differences if not key.startswith(neutral) or key in changing]

    def _dataset_differences(self) -> dict[str, tuple[Any, Any]]:
        """If b replaces one of a's datasets by another, return the settings in which those two differ."""
        a, b = (set(run.datasets) for run in self.runs.values())
        if len(a - b) != 1 or len(b - a) != 1:
            return {}
        dumps = [self.config.dataset(name).model_dump(mode="json") for name in (*(a - b), *(b - a))]
        return {f"datasets.*.{key}": values for key, values in setting_changes(*dumps).items()}


def resolve_arms(loaded: LoadedConfig, name: str) -> ArmConfigs:
    """Build both arms' runs. Raise if they differ in a setting that the test cannot compare."""
    test, runs = loaded.config.abtests[name], {}
    for arm in ARMS:
        overrides = {f"abtests.{name}.{part}": getattr(test, part) for part in ("both", arm)}
        runs[arm] = variant_of(loaded, test.run, overrides)
        if test.metric and runs[arm].rollout is None:
            raise InputError(
                f"abtests.{name}.metric needs a simulator. Give runs.{test.run} a section such as "
                "`rollout: {env: pusht}`, or set rollout.env under `both`."
            )
    arms = ArmConfigs(runs, loaded.config)
    for key in arms.differences:
        if key.startswith(_HOW_IT_ACTS):
            if not test.metric:
                raise InputError(
                    f"abtests.{name}: the arms differ in {key}, which no loss shows. Use rollouts, "
                    "with `metric: success_rate` or `metric: score`."
                )
        elif key.startswith(_SHARED):
            raise InputError(
                f"abtests.{name}: the arms differ in {key}, which they must share. Set it under `both`."
            )
    return arms
