"""`model.ckpt`: one file with all that inference needs, readable with `torch.load(weights_only=True)`."""

import pickle
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from egopipe.config.runs import RunConfig
from egopipe.errors import InputError, check_format_version
from egopipe.files import replacing
from egopipe.models import build_model
from egopipe.models.interface import PolicyModel
from egopipe.robots import Robot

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
