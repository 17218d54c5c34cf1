"""Read and write `model.ckpt`.

It holds everything that inference needs, and is readable with `torch.load(weights_only=True)`.
"""

import pickle
import re
import zipfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from egopipe.base import console, plugins
from egopipe.base.errors import InputError, check_format_version, suggest
from egopipe.base.files import replacing
from egopipe.base.hashes import FileDigests, fingerprint
from egopipe.config import own_models
from egopipe.config.models import BUILT_IN, ENTRY_POINTS, is_installed, model_class
from egopipe.config.runs import RunConfig
from egopipe.layout import CHECKPOINTS
from egopipe.models.downloads import model_path
from egopipe.models.interface import PolicyModel
from egopipe.policy.legacy import read_header
from egopipe.policy.robot import Robot
from egopipe.policy.sizes import check_sizes

MODEL_FORMAT_VERSION = 3  # legacy.py upgrades the earlier ones
_OWN_FILE = "a file of its project"  # stands for the package
_REMEDY = "Name a model.ckpt that `egopipe train` wrote, or copy it again."


@dataclass(frozen=True)
class ModelFile:
    """The content of a model file."""

    settings: RunConfig
    robots: Sequence[Robot]
    state_dict: Mapping[str, Tensor]  # the weights after the last step
    ema: Mapping[str, Tensor]  # the moving average of those that trained; empty without one
    assets: Mapping[str, bytes]  # such as the tokenizer and the camera map
    provenance: Mapping[str, Any]

    @property
    def robot_names(self) -> list[str]:
        """The datasets that the model can act as. People who were trained as a robot are not among them."""
        return [robot.name for robot in self.robots]

    def weights(self, ema: bool = True) -> dict[str, Tensor]:
        """Return the full state dict, with the moving average in place of the trained weights if `ema`."""
        return {**self.state_dict, **(self.ema if ema else {})}

    def model(self, ema: bool = True) -> PolicyModel:
        """Build the trained model, on the CPU and in evaluation mode. It needs no download."""
        with torch.device("meta"):
            model = self.settings.model.build([robot.embodiment for robot in self.robots], self.assets)
        model.load_state_dict(self.weights(ema), assign=True)
        return model.eval()


def write_model_file(path: Path, content: ModelFile) -> None:
    """Write a model file atomically, with only tensors and plain data in it."""
    stored = {
        "format_version": MODEL_FORMAT_VERSION,
        "state_dict": dict(content.state_dict),
        "ema": dict(content.ema),
        "settings": content.settings.training_settings(),
        "model_package": _package_of(content.settings.model.name),
        "robots": [robot.to_dict() for robot in content.robots],
        "generated_data": any(robot.generated for robot in content.robots),
        "assets": {
            name: torch.tensor(bytearray(data), dtype=torch.uint8) for name, data in content.assets.items()
        },
        "provenance": dict(content.provenance),
    }
    _save(path, stored)


def copy_model_file(source: Path, path: Path, edit: Callable[[Any], Any]) -> None:
    """Copy a model file of any version, with `edit` applied to its settings and to its provenance."""
    stored = _load(source, checked=False)
    _save(path, stored | {key: edit(stored[key]) for key in ("settings", "provenance")})


def _save(path: Path, stored: Mapping[str, Any]) -> None:
    with replacing(path) as scratch, scratch.open("wb") as file:
        try:
            torch.save(stored, file)
        except RuntimeError as error:
            # torch reports a full disk as an archive that it could not finish, so raise the real cause.
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def read_model_file(path: Path) -> ModelFile:
    """Read a model file of any supported version, after verifying its checksums."""
    stored = _load(path)
    check_format_version(
        stored.get("format_version") if isinstance(stored, dict) else None, MODEL_FORMAT_VERSION, path
    )
    try:
        _require_model(path, stored["settings"]["model"]["name"], stored.get("model_package"))
        check_sizes(stored, path, _REMEDY)
        settings, robots = read_header(stored)
        _warn_of_edited_code(path, settings.model.name, stored["provenance"])
        return ModelFile(
            settings=settings,
            robots=robots,
            state_dict=stored["state_dict"],
            ema=stored["ema"],
            assets={name: data.numpy().tobytes() for name, data in stored["assets"].items()},
            provenance=stored["provenance"],
        )
    except InputError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not a whole egopipe model ({error!r}). {_REMEDY}") from error


def read_provenance(path: Path) -> Mapping[str, Any]:
    """Read how a model was made, without checking or loading its weights."""
    stored = _load(path, checked=False)
    return stored.get("provenance", {}) if isinstance(stored, dict) else {}


def read_model_name(path: Path) -> str:
    """Read a model file's `model.name`, without checking or loading its weights."""
    try:
        return str(_load(path, checked=False)["settings"]["model"]["name"])
    except (IndexError, KeyError, TypeError) as error:
        raise InputError(f"{path} is not a whole egopipe model ({error!r}). {_REMEDY}") from error


def identity(provenance: Mapping[str, Any], sha256: str) -> dict[str, Any]:
    """Return the fields by which a result identifies the model that it describes."""
    return {
        "model_sha256": sha256,
        "model_step": provenance.get("step"),
        "model_date": provenance.get("date"),
    }


def model_id(content: ModelFile) -> str:
    """Return a short name that tells a model from others, and that its exported copies keep.

    A server announces it, since hashing a large file would delay its start.
    """
    made = [content.provenance.get(key) for key in ("fingerprint", "step", "date")]
    return f"{content.settings.model.name}-{fingerprint(made)[:8]}".lower()


def _package_of(model: str) -> str:
    if model in own_models.own_models():
        return _OWN_FILE
    return "egopipe" if model in BUILT_IN else plugins.package_of(plugins.offered(ENTRY_POINTS)[model][0])


def _require_model(path: Path, name: str, package: object) -> None:
    """Raise if the model is not installed. No module that the file names is ever imported."""
    if not (is_installed(name) or own_models.find(name)):
        if package == _OWN_FILE:
            raise InputError(
                f"{path} holds a {name!r} model, whose code is a Python file of the project that trained it. "
                f"Get that file, and if you trust it, set {own_models.VARIABLE} to its path."
            )
        remedy = "Upgrade egopipe" if package == "egopipe" else f"Install the package {package!r}"
        raise InputError(
            f"{path} holds a {name!r} model, which nothing installed here provides. {remedy}, which the "
            "file says that it was trained with."
        )
    model_class(name)


def _warn_of_edited_code(path: Path, name: str, provenance: Mapping[str, Any]) -> None:
    own = own_models.own_models().get(name)
    if own and not own.code(FileDigests()).items() <= provenance.get("inputs", {}).items():
        console.warn(f"{path} was trained with another version of {own.file}, and may now act differently.")


def _load(path: Path, checked: bool = True) -> Any:
    """Load a file without running code from it. With `checked`, verify its checksums first."""
    if path.is_dir() or (path.is_file() and path.suffix in (".safetensors", ".json")):
        _refuse_checkpoint(path)
    try:
        # torch.load ignores the archive's checksums, and would serve a flipped bit as a weight.
        with zipfile.ZipFile(path) as archive:
            if (unpacked := sum(each.file_size for each in archive.infolist())) > path.stat().st_size:
                raise InputError(
                    f"{path} unpacks to {unpacked:,} bytes, and a model file is never compressed. {_REMEDY}"
                )
            if checked and (damaged := archive.testzip()):
                raise InputError(f"{path} is damaged: {damaged} fails its checksum. {_REMEDY}")
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. {_REMEDY}") from error
    except pickle.UnpicklingError as error:
        raise InputError(f"{path} holds Python objects, which egopipe never loads. {_REMEDY}") from error
    except (zipfile.BadZipFile, RuntimeError) as error:
        raise InputError(f"{path} is cut short or is not a model file. {_REMEDY}") from error


def _refuse_checkpoint(path: Path) -> None:
    """Raise a helpful error if `path` is a training checkpoint, or part of one, and not a model file."""
    steps = (*path.glob("step-*"), path, path.parent) if path.is_dir() else (path.parent,)
    if any(re.fullmatch(r"step-[0-9]{9}", step.name) and step.parent.name == CHECKPOINTS for step in steps):
        raise InputError(
            f"{path} belongs to the checkpoints that an unfinished training resumes from, and is not a model "
            "file. Run the same `egopipe train` command to finish it, and name the model.ckpt that it "
            "writes. `egopipe snapshot` makes a model file of it as it stands."
        )


@dataclass(frozen=True)
class TrainedModel:
    """A model file, with one of its robots and one of its two sets of weights chosen."""

    file: Path
    content: ModelFile
    robot: Robot
    ema: bool

    def model(self) -> PolicyModel:
        try:
            return self.content.model(self.ema)
        except (KeyError, RuntimeError) as error:
            cause = " ".join(str(error).split())[:300]
            raise InputError(
                f"The weights in {self.file} do not fit the model that it describes ({cause}). Name a "
                "model.ckpt as `egopipe train` wrote it."
            ) from error

    def describe(self) -> str:
        """Return a line for the user that names the file, the robot and the weights."""
        if self.ema:
            weights = "the moving average (EMA); --no-ema takes the last step's"
        elif self.content.ema:
            weights = "the last step's; --ema takes their moving average"
        else:
            weights = "the last step's; the run kept no moving average (EMA)"
        model = self.content.settings.model
        generated = " (generated data)" if self.robot.generated else ""
        return f"{self.file}: {model.label} for {self.robot.name}{generated}. Weights: {weights}."


def open_model(path: str | Path, *, dataset: str | None = None, ema: bool | None = None) -> TrainedModel:
    """Read a model file, and choose its robot and weights.

    If `ema` is None, use the moving average if there is one.
    """
    file = model_path(path)
    return choose_from(file, read_model_file(file), dataset, ema)


def choose_from(file: Path, content: ModelFile, dataset: str | None, ema: bool | None) -> TrainedModel:
    """Choose a robot and weights from a model file that is already read, as `open_model` does."""
    if ema and not content.ema:
        raise InputError(f"{file} has no moving average, since train.ema was null. Leave out --ema.")
    robot = chosen_robot(content, dataset, file)
    return TrainedModel(file, content, robot, bool(content.ema) if ema is None else ema)


def chosen_robot(content: ModelFile, dataset: str | None, file: Path) -> Robot:
    """Return the robot of `dataset`, which may be None if the model has only one."""
    robots = {robot.name: robot for robot in content.robots}
    if dataset is None and len(robots) > 1:
        raise InputError(
            f"{file} was trained on several datasets: {', '.join(robots)}. Name the one to act as, with "
            "--robot or load_policy's dataset."
        )
    if dataset is not None and dataset not in robots:
        if dataset in content.settings.datasets:
            raise InputError(
                f"In {file}, the people of {dataset} were trained as a robot, and it acts only as that. Name "
                f"{' or '.join(robots)}."
            )
        raise InputError(f"{file} was not trained on a dataset {dataset!r}. {suggest(dataset, robots)}")
    return content.robots[0] if dataset is None else robots[dataset]
