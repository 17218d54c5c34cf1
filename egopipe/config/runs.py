"""One entry under `runs`."""

from contextlib import suppress
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    SerializeAsAny,
    ValidationError,
    field_validator,
    model_validator,
)

from egopipe.base.addresses import checked_place
from egopipe.base.errors import suggest
from egopipe.config.augment import AugmentSettings
from egopipe.config.base import AfterTraining, Count, Integer, Positive, Section, as_list
from egopipe.config.improve import ImproveSettings, shared_seeds
from egopipe.config.models import ModelSettings, model_class
from egopipe.config.rollout import RolloutSettings
from egopipe.config.training import TrainSettings


class EvaluateSettings(AfterTraining):
    samples: Count = 256
    """Action chunks to sample for each dataset, spread evenly over its held-out episodes."""
    seed: Annotated[Integer, Field(ge=0)] = 0
    """Seed of the noise that the chunks are sampled from."""


Variant = Literal["per-image", "batched", "compiled"]


class ProfileSettings(AfterTraining):
    variants: Annotated[tuple[Variant, ...], BeforeValidator(as_list)] = ("per-image", "batched", "compiled")
    """The implementations of the step to compare. The run's own is always included."""
    warmup: Count = Field(default=5, le=100_000)
    """Steps before anything is measured. Compilation happens in these."""
    steps: Count = Field(default=20, le=100_000)
    """Steps that are timed, with the profiler off."""
    traced_steps: Count = Field(default=3, le=1000)
    """Steps under the profiler, which give the counts and the trace."""
    max_launches: Count | None = None
    """Fail if a step launches more kernels than this. It needs a GPU."""
    max_ops: Count | None = None
    """Fail if a step dispatches more operators than this."""


def _as_its_own_class(given: Any) -> Any:
    """Validate a `model` section with the settings class of the model that it names."""
    if given is None or isinstance(given, dict):
        return model_class(str((given or {}).get("name") or "")).model_validate(given)
    return given


class RunConfig(Section):
    datasets: Annotated[dict[str, Positive], Field(min_length=1)]
    """The datasets to train on, with their sampling weights. A name or a list gives equal weights."""
    model: Annotated[SerializeAsAny[ModelSettings], BeforeValidator(_as_its_own_class)]
    augment: AugmentSettings = AugmentSettings()
    train: TrainSettings = TrainSettings()
    evaluate: EvaluateSettings = EvaluateSettings()
    profile: ProfileSettings = ProfileSettings()
    rollout: RolloutSettings | None = None
    improve: ImproveSettings | None = None
    """Rounds in which the model of `init_from` attempts its task in a simulator, and learns from that. It
    also takes the keys of `rollout`."""
    normalization: Literal["quantile", "zscore", "minmax"] = "quantile"
    """How states and actions are normalized."""
    norm_stats: str | dict[str, str] | None = None
    """An existing statistics file to use, such as a base model's, or one for each dataset named."""
    init_from: Annotated[str, AfterValidator(checked_place)] | None = None
    """A model.ckpt whose weights training starts from, or its `hf://`, `s3://` or `gs://` address."""

    @model_validator(mode="before")
    @classmethod
    def _defaults_of_the_model(cls, given: Any) -> Any:
        if not isinstance(given, dict) or not isinstance(model := given.get("model"), dict):
            return given
        with suppress(ValidationError):  # the field reports it again, under the right keys
            return _as_its_own_class(model).completed_run(given)
        return given

    @field_validator("datasets", mode="before")
    @classmethod
    def _equal_weights(cls, given: Any) -> Any:
        names = [given] if isinstance(given, str) else given
        return dict.fromkeys(map(str, names), 1.0) if isinstance(names, list) else given

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        self.model.window(horizon=1)  # raises if the history is invalid
        self.model.check(self, {})
        for name in self.norm_stats if isinstance(self.norm_stats, dict) else ():
            if name not in self.datasets:
                raise ValueError(
                    f"norm_stats names {name!r}, which is not trained on. {suggest(name, self.datasets)}"
                )
        if self.train.batch_size < len(self.datasets):
            raise ValueError("train.batch_size must give each dataset at least one sample")
        if self.improve and not self.init_from:
            raise ValueError("`improve` needs init_from, the model that makes the first attempts")
        if self.improve and self.rollout:
            tested = range(self.rollout.seed, self.rollout.seed + self.rollout.episodes)
            if shared := shared_seeds(self.improve.played_seeds, tested):
                raise ValueError(
                    f"`improve` would attempt the seeds {shared[0]} to {shared[-1]}, on which `rollout` "
                    "tests the model. Change improve.seed or rollout.seed"
                )
        return self

    @property
    def shares(self) -> dict[str, float]:
        """The datasets' weights, scaled to a sum of 1 and sorted by name."""
        total = sum(sorted(self.datasets.values()))
        return {name: self.datasets[name] / total for name in sorted(self.datasets)}

    @classmethod
    def sections_after_training(cls) -> set[str]:
        """Return the keys whose type is an `AfterTraining` section, optional or not."""
        return {
            key
            for key, field in cls.model_fields.items()
            for kind in (field.annotation, *get_args(field.annotation))
            if isinstance(kind, type) and issubclass(kind, AfterTraining)
        }

    def training_settings(self, *also: str) -> dict[str, Any]:
        """Return the settings that decide the model, as plain data, plus the later stages' sections in
        `also`."""
        return self.model_dump(mode="json", exclude=self.sections_after_training().difference(also))

    def comparable(self) -> dict[str, Any]:
        """Return all settings but the datasets, as plain data for comparing two variants of a run."""
        rollout = self.rollout and self.rollout.for_recipe()
        return self.model_dump(mode="json", exclude={"datasets"}) | {"rollout": rollout}

    def statistics_file(self, dataset: str) -> str | None:
        """Return the statistics file that the run names for a dataset, or None if it uses the dataset's
        own."""
        return self.norm_stats.get(dataset) if isinstance(self.norm_stats, dict) else self.norm_stats
