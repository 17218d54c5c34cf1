"""`model.ckpt`: one file with all that inference needs, readable with `torch.load(weights_only=True)`."""

import pickle
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from egopipe.base.errors import InputError, check_format_version, suggest
from egopipe.base.files import replacing
from egopipe.config.runs import RunConfig
from egopipe.models.interface import PolicyModel
from egopipe.models.registry import build_model
from egopipe.policy.robot import Robot

MODEL_FORMAT_VERSION = 1
_REMEDY = "Name a model.ckpt that `egopipe train` wrote, or copy it again."


@dataclass(frozen=True)
class ModelFile:
    settings: RunConfig
    robots: Sequence[Robot]
    state_dict: Mapping[str, Tensor]  # the weights after the last step
    ema: Mapping[str, Tensor]  # the moving average of those that trained; empty without one
    assets: Mapping[str, bytes]  # such as the tokenizer and the camera map
    provenance: Mapping[str, Any]

    def weights(self, ema: bool = True) -> dict[str, Tensor]:
        return {**self.state_dict, **(self.ema if ema else {})}

    def model(self, ema: bool = True) -> PolicyModel:
        """The trained model, on the CPU and in evaluation mode. It needs no download."""
        with torch.device("meta"):
            model = build_model(self.settings.model, [robot.embodiment for robot in self.robots], self.assets)
        model.load_state_dict(self.weights(ema), assign=True)
        return model.eval()


def write_model_file(path: Path, content: ModelFile) -> None:
    stored = {
        "format_version": MODEL_FORMAT_VERSION,
        "state_dict": dict(content.state_dict),
        "ema": dict(content.ema),
        "settings": content.settings.model_dump(mode="json", exclude={"evaluate", "profile"}),
        "robots": [robot.to_dict() for robot in content.robots],
        "generated_data": any(robot.generated for robot in content.robots),
        "assets": {
            name: torch.tensor(bytearray(data), dtype=torch.uint8) for name, data in content.assets.items()
        },
        "provenance": dict(content.provenance),
    }
    with replacing(path) as scratch, scratch.open("wb") as file:
        try:
            torch.save(stored, file)
        except RuntimeError as error:
            # torch hides a full disk behind a complaint about the archive that it could not finish.
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def read_model_file(path: Path) -> ModelFile:
    stored = _load(path)
    check_format_version(
        stored.get("format_version") if isinstance(stored, dict) else None, MODEL_FORMAT_VERSION, path
    )
    try:
        return ModelFile(
            settings=RunConfig.model_validate(stored["settings"]),
            robots=[Robot.from_dict(robot) for robot in stored["robots"]],
            state_dict=stored["state_dict"],
            ema=stored["ema"],
            assets={name: data.numpy().tobytes() for name, data in stored["assets"].items()},
            provenance=stored["provenance"],
        )
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not a whole egopipe model ({error!r}). {_REMEDY}") from error


def _load(path: Path) -> Any:
    try:
        # torch.load ignores the archive's checksums, and would serve a flipped bit as a weight.
        with zipfile.ZipFile(path) as archive:
            if damaged := archive.testzip():
                raise InputError(f"{path} is damaged: {damaged} fails its checksum. {_REMEDY}")
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. {_REMEDY}") from error
    except pickle.UnpicklingError as error:
        raise InputError(f"{path} holds Python objects, which egopipe never loads. {_REMEDY}") from error
    except (zipfile.BadZipFile, RuntimeError) as error:
        raise InputError(f"{path} is cut short or is not a checkpoint. {_REMEDY}") from error


@dataclass(frozen=True)
class Checkpoint:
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
        """What was chosen, for the user."""
        if self.ema:
            weights = "the moving average (EMA); --no-ema takes the last step's"
        elif self.content.ema:
            weights = "the last step's; --ema takes their moving average"
        else:
            weights = "the last step's; the run kept no moving average (EMA)"
        model = self.content.settings.model
        generated = " (generated data)" if self.robot.generated else ""
        return f"{self.file}: {model.name} {model.size} for {self.robot.name}{generated}. Weights: {weights}."


def read_checkpoint(path: str | Path, *, dataset: str | None = None, ema: bool | None = None) -> Checkpoint:
    """With `ema` at None, the weights are the moving average if the run kept one."""
    file = Path(path).expanduser()
    content = read_model_file(file)
    if ema and not content.ema:
        raise InputError(f"{file} has no moving average, since train.ema was null. Leave out --ema.")
    robot = chosen_robot(content, dataset, file)
    return Checkpoint(file, content, robot, bool(content.ema) if ema is None else ema)


def chosen_robot(content: ModelFile, dataset: str | None, file: Path) -> Robot:
    robots = {robot.name: robot for robot in content.robots}
    if dataset is None and len(robots) > 1:
        raise InputError(
            f"{file} was trained on several datasets: {', '.join(robots)}. Name the one to act as, with "
            "--robot or load_policy's dataset."
        )
    if dataset is not None and dataset not in robots:
        raise InputError(f"{file} was not trained on a dataset {dataset!r}. {suggest(dataset, robots)}")
    return content.robots[0] if dataset is None else robots[dataset]
