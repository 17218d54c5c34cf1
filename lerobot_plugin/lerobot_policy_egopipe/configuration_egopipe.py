"""The settings of the policy type `egopipe`. LeRobot's tools take each as `--policy.NAME`."""

from dataclasses import dataclass, field
from typing import Any, NoReturn

from lerobot.configs import PreTrainedConfig

NOT_TRAINED_HERE = "An egopipe model only acts in LeRobot. Train it with `egopipe train`."


@PreTrainedConfig.register_subclass("egopipe")
@dataclass
class EgopipeConfig(PreTrainedConfig):
    """The options of an egopipe policy in LeRobot's tools."""

    model: str | None = None  # a model.ckpt or hf://owner/name, instead of the one in --policy.path
    dataset: str | None = None  # the robot that a co-trained model acts as
    ema: bool = True
    seed: int = 0
    prompt: str | None = None  # overrides the task that LeRobot passes
    n_action_steps: int | None = None  # the actions played from each chunk; half of it by default
    chunking: str | None = None  # with --inference.type=rtc
    max_step: list[float] | None = None  # on a robot; by default twice the largest recorded step
    on_warning: str | None = None  # stop or log; the default is stop on a robot and log in a simulator
    # The robot's name for each dimension of the model, by default as in the recordings.
    state_names: list[str] | None = None
    action_names: list[str] | None = None
    normalization_mapping: dict[str, Any] = field(default_factory=dict)

    @property
    def observation_delta_indices(self) -> None:
        return None

    @property
    def action_delta_indices(self) -> None:
        return None

    @property
    def reward_delta_indices(self) -> None:
        return None

    def get_optimizer_preset(self) -> NoReturn:
        raise NotImplementedError(NOT_TRAINED_HERE)

    def get_scheduler_preset(self) -> NoReturn:
        raise NotImplementedError(NOT_TRAINED_HERE)

    def validate_features(self) -> None:
        """Do nothing: the policy checks each observation against its model file."""
