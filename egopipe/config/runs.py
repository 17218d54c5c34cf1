"""One entry under `runs`."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from egopipe.base.errors import suggest
from egopipe.config.augment import HPT_AUGMENT, PI05_AUGMENT, AugmentSettings
from egopipe.config.base import Count, Integer, Positive, Section, as_list
from egopipe.config.training import HPT_TRAINING, LORA_TRAINING, TrainSettings
from egopipe.models.hpt.settings import HptSettings
from egopipe.models.pi05.settings import Pi05Settings


class EvaluateSettings(Section):
    samples: Count = 256
    """Action chunks to sample for each dataset, spread evenly over its held-out episodes."""
    seed: Annotated[Integer, Field(ge=0)] = 0
    """Decides the noise that the chunks are sampled from."""


Variant = Literal["per-image", "batched", "compiled"]


class ProfileSettings(Section):
    variants: Annotated[tuple[Variant, ...], BeforeValidator(as_list)] = ("per-image", "batched", "compiled")
    """The ways of running the step that are shown side by side. The run's own is always among them."""
    warmup: Count = 5
    """Steps before anything is measured. Compiling happens in these."""
    steps: Count = 20
    """Steps that are timed, with the profiler off."""
    traced_steps: Count = 3
    """Steps under the profiler, which give the counts and the trace."""
    max_launches: Count | None = None
    """Fail if a step launches more kernels than this. It needs a GPU."""
    max_ops: Count | None = None
    """Fail if a step dispatches more operators than this."""


ModelSettings = Pi05Settings | HptSettings

# For each model, where a run's other sections differ from their own defaults.
MODEL_DEFAULTS: dict[str, dict[str, dict[str, Any]]] = {
    "pi05": {"augment": PI05_AUGMENT, "train": {}},
    "hpt": {"augment": HPT_AUGMENT, "train": HPT_TRAINING},
}


class RunConfig(Section):
    datasets: Annotated[dict[str, Positive], Field(min_length=1)]
    """The datasets to train on, with their sampling weights. A name or a list gives equal weights."""
    model: Annotated[ModelSettings, Field(discriminator="name")]
    augment: AugmentSettings = AugmentSettings()
    train: TrainSettings = TrainSettings()
    evaluate: EvaluateSettings = EvaluateSettings()
    profile: ProfileSettings = ProfileSettings()
    normalization: Literal["quantile", "zscore", "minmax"] = "quantile"
    """How states and actions are scaled."""
    norm_stats: str | dict[str, str] | None = None
    """An existing statistics file to use, such as a base model's, or one for each dataset named."""
    init_from: str | None = None
    """A model.ckpt whose weights training starts from."""

    @model_validator(mode="before")
    @classmethod
    def _defaults_of_the_model(cls, given: Any) -> Any:
        if not isinstance(given, dict) or not isinstance(model := given.get("model"), dict):
            return given
        name = str(model.get("name", ""))
        if name not in MODEL_DEFAULTS:
            raise ValueError(f"model.name is {name or 'missing'}. {suggest(name, MODEL_DEFAULTS)}")
        defaults = MODEL_DEFAULTS[name] | ({"train": LORA_TRAINING} if model.get("mode") == "lora" else {})
        sections = {key: given.get(key) or {} for key in defaults}
        return given | {key: defaults[key] | own for key, own in sections.items() if isinstance(own, dict)}

    @field_validator("datasets", mode="before")
    @classmethod
    def _equal_weights(cls, given: Any) -> Any:
        names = [given] if isinstance(given, str) else given
        return dict.fromkeys(map(str, names), 1.0) if isinstance(names, list) else given

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for name in self.norm_stats if isinstance(self.norm_stats, dict) else ():
            if name not in self.datasets:
                raise ValueError(
                    f"norm_stats names {name!r}, which is not trained on. {suggest(name, self.datasets)}"
                )
        if self.train.batch_size < len(self.datasets):
            raise ValueError("train.batch_size must give each dataset at least one sample")
        return self

    @property
    def shares(self) -> dict[str, float]:
        """The weights scaled to a sum of 1, in an order that does not depend on the file's."""
        total = sum(sorted(self.datasets.values()))
        return {name: self.datasets[name] / total for name in sorted(self.datasets)}

    def statistics_file(self, dataset: str) -> str | None:
        """The file that the run names for a dataset, if it does not use the dataset's own statistics."""
        return self.norm_stats.get(dataset) if isinstance(self.norm_stats, dict) else self.norm_stats
