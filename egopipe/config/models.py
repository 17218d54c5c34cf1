"""`ModelSettings`, the half of a model that needs no torch, and the registry that finds a model by name."""

import pkgutil
from collections.abc import Mapping, Sequence
from copy import deepcopy
from functools import partial, reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

from egopipe.base import plugins
from egopipe.base.errors import InputError, suggest
from egopipe.base.hashes import FileDigests
from egopipe.config.actions import ActionSettings
from egopipe.config.base import Section
from egopipe.config.cameras import Cameras
from egopipe.config.model_contract import Capabilities, Exporter, Pretrained, Window, refuse_removed_hooks
from egopipe.config.own_models import find, may_be_found, own_models

if TYPE_CHECKING:
    from egopipe.config.runs import RunConfig
    from egopipe.models.interface import Embodiment, PolicyModel

ENTRY_POINTS = "egopipe.models"
BUILT_IN = {
    "pi05": "egopipe.models.pi05.settings:Pi05Settings",
    "hpt": "egopipe.models.hpt.settings:HptSettings",
    "compact": "egopipe.models.compact.settings:CompactSettings",
    "lerobot": "egopipe.models.lerobot.settings:LeRobotSettings",
}
EXPORT_FORMATS = {"openpi": "openpi", "lerobot": "LeRobot"}  # each format, with its name in messages
PLUGIN_FORMAT = "lerobot-plugin"  # wraps the model file, so it needs no exporter

_REMOVED_HOOKS = {
    "ADDED": "UNHASHED_AT_DEFAULT",
    **dict.fromkeys(["history", "chunk_length", "past_actions", "dropped_last_frames"], "window()"),
    **dict.fromkeys(
        ["reads_prompt", "PROMPT_IS_A_LABEL", "has_fixed_shapes", "MIXES_SAMPLES"], "capabilities"
    ),
    **dict.fromkeys(["BFLOAT16_ON_CPU", "FITS_FLOAT16", "MEMORY_ADVICE"], "capabilities"),
    **dict.fromkeys(
        ["input_files", "hub_names", "download", "fetch_assets", "load_weights"], "pretrained_parts()"
    ),
    **dict.fromkeys(["EXPORTS", "exporter", "export_limits"], "exporters"),
    **dict.fromkeys(["check_normalization", "check_actions"], "check()"),
    "prepare_for_inference": "PolicyModel.prepare_for_inference()",
}


class ModelSettings(Section):
    """The `model` section of a run. A model subclasses it with its own keys, and overrides `build`.

    All other methods are optional. Every command reads the config, so a subclass imports torch and NumPy
    only inside its methods.
    """

    DOCTOR_SETTINGS: ClassVar[dict[str, Any] | None] = {}
    """Keys that make a built-in model small and free of dropout, for `doctor --gpu`. None leaves it out."""

    name: str

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        refuse_removed_hooks(cls, _REMOVED_HOOKS)
        has_max_delay = "max_delay" in cls.model_fields or hasattr(cls, "max_delay")
        if has_max_delay and cls.capabilities is ModelSettings.capabilities:
            raise InputError(f"{cls.__name__} has a max_delay, so its `capabilities` must declare it")

    def build(self, embodiments: Sequence["Embodiment"], assets: Mapping[str, bytes]) -> "PolicyModel":
        """Build the model with random weights.

        `assets` come from `Pretrained.fetch_assets` in training, and from the model file afterwards.
        """
        raise NotImplementedError

    @property
    def label(self) -> str:
        """The model's name in messages."""
        return self.name

    @property
    def capabilities(self) -> Capabilities:
        """What the model can do: prompts, real-time chunking and precisions."""
        return Capabilities()

    @property
    def exporters(self) -> Mapping[str, Exporter]:
        """The exporter for each value of `export --format` that the model supports natively."""
        return {}

    def window(self, horizon: int) -> Window:
        """Return the frames and actions of one sample, for a dataset with this `actions.horizon`."""
        return Window(horizon)

    def pretrained_parts(self) -> Pretrained[Any]:
        """Return the loader of the model's pretrained weights and other assets."""
        return Pretrained(self)

    def check(self, run: "RunConfig", action_names: Mapping[str, Sequence[str]]) -> list[str]:
        """Raise an `InputError` if the model cannot be trained in this run, and otherwise return warnings.

        It is called when the config loads, with empty `action_names`, and again before training, with the
        names of each dataset's actions. Only the second call's warnings are shown.
        """
        return []

    def check_prompt(self, prompt: str, tasks: Sequence[str]) -> None:
        """Raise an `InputError` if a model that was trained on `tasks` cannot take this prompt."""

    def check_start(self, earlier: "ModelSettings", path: Path) -> None:
        """Raise an `InputError` if the weights in `init_from` are unusable although their shapes fit."""

    def run_defaults(self) -> dict[str, dict[str, Any]]:
        """Return the model's defaults for other sections of the run, such as `{"train": {"lr": 1e-4}}`."""
        return {}

    def completed_run(self, given: dict[str, Any]) -> dict[str, Any]:
        """Return a run as it was written, with `run_defaults` filled in.

        Override it for defaults that depend on the run's other keys.
        """
        defaults = self.run_defaults()
        sections = {key: given.get(key) or {} for key in defaults}
        return given | {key: defaults[key] | own for key, own in sections.items() if isinstance(own, dict)}

    def camera_places(self, datasets: Sequence[Cameras]) -> list[dict[str, str]]:
        """For each dataset, map the cameras that the model reads, in order, to the input that each feeds.

        A camera role that changes the result makes a run stale. The inputs' names appear only in messages.
        """
        return [{name: f"a {each.role(name)} input" for name in each.names} for each in datasets]

    def without_dropout(self) -> Self:
        """Return the settings of the same model with no randomness in its forward pass."""
        return self

    @classmethod
    def carried_over(cls, section: dict[str, Any], change: dict[str, Any]) -> dict[str, Any]:
        """Return the keys of an earlier layer's `model` section that survive a change to this model.

        Only built-in models are asked.
        """
        gone = model_class(section["name"]).model_fields.keys() - cls.model_fields.keys()
        return {key: value for key, value in section.items() if key not in gone}


def model_actions(
    model: ModelSettings, dataset: str, actions: ActionSettings, per_step: bool
) -> ActionSettings:
    """Return a dataset's action settings with the model's chunk length as their horizon.

    Raises if the dataset's statistics would not hold for chunks of that length.
    """
    length = model.window(actions.horizon).chunk_length
    if length == actions.horizon:
        return actions
    changed = actions.model_copy(update={"horizon": length})
    is_relative = actions.delta or actions.convention not in ("none", "aloha")
    is_stretched = changed.frames == actions.frames
    if per_step or is_stretched or (is_relative and length > actions.horizon):
        raise InputError(
            f"{model.label} predicts {length} steps, and the statistics of {dataset} hold only for its "
            f"chunks of {actions.horizon}. Set datasets.{dataset}.actions.horizon to {length}."
        )
    return changed


def with_files(settings: dict[str, Any], files: Mapping[str, str | None]) -> dict[str, Any]:
    """Copy a model's plain settings with new values for the dotted keys in `files`. None drops the key."""
    changed = deepcopy(settings)
    for dotted, file in files.items():
        *headings, key = dotted.split(".")
        section = reduce(dict.__getitem__, headings, changed)
        if file is None:
            del section[key]
        else:
            section[key] = file
    return changed


def model_class(name: str) -> type[ModelSettings]:
    """Find a model's settings class. Other packages are searched only if the name is not built in."""
    if name in BUILT_IN:
        return pkgutil.resolve_name(BUILT_IN[name])
    if own := own_models().get(name):
        return own.settings
    offered = plugins.offered(ENTRY_POINTS)
    if name not in offered:
        hint = suggest(name, [*BUILT_IN, *own_models(), *offered])
        if not name:
            raise InputError(f"model.name is missing. {hint}")
        raise InputError(
            f"model.name is {name}. {hint} If it is your own, list its Python file under `models`. If "
            "another package provides it, install that package."
        )
    return _plugged_in(name)


def is_installed(name: str) -> bool:
    """Return whether egopipe or another package provides this model."""
    return name in BUILT_IN or name in plugins.offered(ENTRY_POINTS)


def model_code(name: str, digests: FileDigests) -> dict[str, str]:
    """Return the hashes of a model's code, as inputs of a recipe. A built-in model has none."""
    if name in BUILT_IN:
        return {}
    if is_installed(name):
        _plugged_in(name)
        return plugins.hashed("model", plugins.files_of(ENTRY_POINTS, name), digests)
    return own.code(digests) if (own := find(name)) else {}


def may_have_code() -> bool:
    """Return whether `model_code` finds code for any name."""
    return may_be_found() or bool(plugins.offered(ENTRY_POINTS))


def all_models() -> list[type[ModelSettings]]:
    """Return the built-in models, and then those of other packages."""
    return [*map(model_class, BUILT_IN), *map(_plugged_in, plugins.offered(ENTRY_POINTS))]


def _plugged_in(name: str) -> type[ModelSettings]:
    return plugins.load(ENTRY_POINTS, name, BUILT_IN, partial(_fault_of, name=name))


def _fault_of(found: Any, name: str) -> str | None:
    if not (isinstance(found, type) and issubclass(found, ModelSettings)):
        return "it is not a subclass of egopipe.ModelSettings"
    if found.model_fields["name"].default != name:
        return f"its field `name` does not default to {name!r}"
    return "it has no method `build`" if found.build is ModelSettings.build else None


def check_own_model(found: type[ModelSettings], file: Path) -> str:
    """Return the name of a model in a user's file, and raise if it is unusable or its name is taken."""
    if not isinstance(name := found.model_fields["name"].default, str):
        raise InputError(f'{found.__name__} in {file} needs a name, as in `name: Literal["NAME"] = "NAME"`.')
    if is_installed(name) or name in own_models():
        raise InputError(f"{file} calls a model {name!r}, and another has that name already. Rename it.")
    if fault := _fault_of(found, name):
        raise InputError(f"{found.__name__} in {file} is no model, since {fault}. Add that.")
    return name
