"""A `model.ckpt` with its two open choices made: which robot to act as, and which weights to use."""

from dataclasses import dataclass
from pathlib import Path

from egopipe.errors import InputError, suggest
from egopipe.model_file import ModelFile, read_model_file
from egopipe.models.interface import PolicyModel
from egopipe.robots import Robot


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
