"""What a model declares without importing torch, and the registry that finds a model by its name."""

import pkgutil
from collections.abc import Mapping, Sequence
from copy import deepcopy
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

from pydantic import Field

from egopipe.base import plugins
from egopipe.base.errors import InputError, suggest
from egopipe.config.actions import ActionSettings
from egopipe.config.base import Count, Integer, Number, Section
from egopipe.config.cameras import Cameras

if TYPE_CHECKING:
    from egopipe.models.interface import Embodiment, Export, PolicyModel
    from egopipe.policy.robot import Robot

ENTRY_POINTS = "egopipe.models"
BUILT_IN = {
    "pi05": "egopipe.models.pi05.settings:Pi05Settings",
    "hpt": "egopipe.models.hpt.settings:HptSettings",
    "compact": "egopipe.models.compact.settings:CompactSettings",
    "lerobot": "egopipe.models.lerobot.settings:LeRobotSettings",
}
EXPORT_FORMATS = {"openpi": "openpi", "lerobot": "LeRobot"}  # each with its name in messages
PLUGIN_FORMAT = "lerobot-plugin"  # which holds any model as it is

NoiseDraws = Annotated[Count, Field(le=256)]
TimeAlpha = Annotated[Number, Field(ge=0.1, le=10)]
MaxDelay = Annotated[Integer, Field(ge=0, le=10_000)]


class ModelSettings(Section):
    """The `model` section of a run. A model subclasses it with its own keys, and overrides `build`.

    Every command reads the config, so the subclass imports torch and NumPy inside its methods only.
    """

    EXPORTS: ClassVar[tuple[str, ...]] = ()  # the values of `export --format` that `exporter` writes
    MEMORY_ADVICE: ClassVar[str] = ""  # a sentence for a user whose device has run out of memory
    BFLOAT16_ON_CPU: ClassVar[bool] = False  # `precision: auto` is bfloat16 on a CPU that has it, too
    FITS_FLOAT16: ClassVar[bool] = False  # `precision: auto` is float16 on a GPU that lacks bfloat16
    MIXES_SAMPLES: ClassVar[bool] = False  # as batch norm does, so that `accumulate` changes the result
    PROMPT_IS_A_LABEL: ClassVar[bool] = False  # it tells prompts apart, but does not read their words

    name: str

    @classmethod
    def carried_over(cls, section: dict[str, Any], change: dict[str, Any]) -> dict[str, Any]:
        """Choose what a later layer of the config inherits from a section that names a built-in model."""
        gone = model_class(section["name"]).model_fields.keys() - cls.model_fields.keys()
        return {key: value for key, value in section.items() if key not in gone}

    def build(self, embodiments: Sequence["Embodiment"], assets: Mapping[str, bytes]) -> "PolicyModel":
        """Make the model with random weights. `assets` come from `fetch_assets` or from a model file."""
        raise NotImplementedError

    @property
    def label(self) -> str:
        """The model's name in messages."""
        return self.name

    @property
    def history(self) -> tuple[int, ...] | None:
        """The frames that the model reads, counted from the present, such as (-1, 0) for the last two.

        States and images then have a time axis. With None they have none, and show the present alone.
        """
        return None

    def chunk_length(self, horizon: int) -> int:
        """The steps in the model's chunks, from the present on, for a dataset with this `actions.horizon`."""
        return horizon

    @property
    def past_actions(self) -> int:
        """The actions before the present that training puts in front of each chunk."""
        return 0

    @property
    def dropped_last_frames(self) -> int:
        """The frames at the end of each episode that start no training sample."""
        return 0

    def actions_on(self, dataset: str, actions: ActionSettings, per_step: bool) -> ActionSettings:
        """Give a dataset's action settings with the model's `chunk_length`, if its statistics allow that."""
        if (length := self.chunk_length(actions.horizon)) == actions.horizon:
            return actions
        changed = actions.model_copy(update={"horizon": length})
        is_relative = actions.delta or actions.convention not in ("none", "aloha")
        is_stretched = changed.frames == actions.frames
        if per_step or is_stretched or (is_relative and length > actions.horizon):
            raise InputError(
                f"{self.label} predicts {length} steps, and the statistics of {dataset} hold only for its "
                f"chunks of {actions.horizon}. Set datasets.{dataset}.actions.horizon to {length}."
            )
        return changed

    def check_normalization(self, normalization: str) -> None:
        """Raise a `ValueError` if the model cannot learn actions that are scaled in this way."""

    @property
    def reads_prompt(self) -> bool:
        """Whether an observation must say which task is meant, if the model knows several."""
        return False

    def check_prompt(self, prompt: str, tasks: Sequence[str]) -> None:
        """Raise an `InputError` if a model that was trained on `tasks` could not take this prompt."""

    def check_actions(self, names: Mapping[str, Sequence[str]]) -> list[str]:
        """Before a training, judge the names of each dataset's actions. Return warnings, or raise."""
        return []

    def run_defaults(self) -> dict[str, dict[str, Any]]:
        """The model's own defaults for other sections of the run, such as `{"train": {"lr": 1e-4}}`."""
        return {}

    def completed_run(self, given: dict[str, Any]) -> dict[str, Any]:
        """Fill `run_defaults` into a run as it is written. Defaults that depend on the run go here, too."""
        defaults = self.run_defaults()
        sections = {key: given.get(key) or {} for key in defaults}
        return given | {key: defaults[key] | own for key, own in sections.items() if isinstance(own, dict)}

    @property
    def has_fixed_shapes(self) -> bool:
        """False if a batch is padded to its longest sample, so that samples change each other's last bits."""
        return True

    def camera_places(self, datasets: Sequence[Cameras]) -> list[dict[str, str]]:
        """For each dataset, name the part of the model that each camera feeds, in the order of reading.

        Cameras that the model ignores are left out. A role that changes the answer makes a run stale. The
        words themselves only serve messages.
        """
        return [{name: f"a {each.role(name)} input" for name in each.names} for each in datasets]

    def without_dropout(self) -> Self:
        """The same model, but with no randomness in its forward pass."""
        return self

    def input_files(self) -> dict[str, str]:
        """The dotted keys whose values may be local paths. A fingerprint takes such a file's content."""
        return {}

    def with_files(self, settings: dict[str, Any], files: Mapping[str, str | None]) -> dict[str, Any]:
        """Copy these settings as plain data, with other values for `input_files`. None drops the key."""
        changed = deepcopy(settings)
        for dotted, file in files.items():
            *headings, key = dotted.split(".")
            section = reduce(dict.__getitem__, headings, changed)
            if file is None:
                del section[key]
            else:
                section[key] = file
        return changed

    def hub_names(self) -> list[str]:
        """The names that have to be downloaded before training."""
        return [source for source in self.input_files().values() if not Path(source).expanduser().exists()]

    def download(self) -> None:
        """Put all that `hub_names` lists into the Hugging Face cache."""

    def fetch_assets(self, prompts: Sequence[str]) -> dict[str, bytes]:
        """Read what `build` needs from outside, such as a tokenizer. `prompts` are those of training."""
        return {}

    def load_weights(self, model: Any) -> None:
        """Copy pretrained weights into a model that `build` has just made."""

    def check_start(self, earlier: "ModelSettings", path: Path) -> None:
        """Raise an `InputError` if the weights in `init_from` have the right shapes, and still do not fit."""

    def prepare_for_inference(self, model: Any) -> None:
        """Adjust a trained model before a `Policy` takes it."""

    def export_limits(
        self, target: str, actions: ActionSettings, per_step: bool
    ) -> tuple[list[str], list[str]]:
        """What `Export.unsupported` and `Export.nonstandard` will say, as far as the config shows it."""
        return [], []

    def exporter(self, target: str, model: Any, robot: "Robot") -> "Export":
        """Prepare a trained model for one of the formats in `EXPORTS`."""
        raise NotImplementedError


def model_class(name: str) -> type[ModelSettings]:
    """Find a model's settings class. Other packages are searched only if the name is not built in."""
    if name in BUILT_IN:
        return pkgutil.resolve_name(BUILT_IN[name])
    offered = plugins.offered(ENTRY_POINTS)
    if name not in offered:
        raise InputError(
            f"model.name is {name or 'missing'}. {suggest(name, [*BUILT_IN, *offered])}"
            + " If another package provides it, install that package." * bool(name)
        )
    return _plugged_in(name)


def all_models() -> list[type[ModelSettings]]:
    """The built-in models, and then those of other packages."""
    return [*map(model_class, BUILT_IN), *map(_plugged_in, plugins.offered(ENTRY_POINTS))]


def _plugged_in(name: str) -> type[ModelSettings]:
    def fault_of(found: Any) -> str | None:
        if not (isinstance(found, type) and issubclass(found, ModelSettings)):
            return "it is not a subclass of egopipe.ModelSettings"
        if found.model_fields["name"].default != name:
            return f"its field `name` does not default to {name!r}"
        return "it has no method `build`" if found.build is ModelSettings.build else None

    return plugins.load(ENTRY_POINTS, name, BUILT_IN, fault_of)
