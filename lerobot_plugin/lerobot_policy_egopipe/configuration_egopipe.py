"""The settings of the policy type `egopipe`. LeRobot's tools take each as `--policy.NAME`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from lerobot.configs import FeatureType, PolicyFeature, PreTrainedConfig

from egopipe.base.errors import InputError
from egopipe.layout import MODEL

if TYPE_CHECKING:
    from egopipe.policy.model_file import TrainedModel

NOT_TRAINED_HERE = "An egopipe model only acts in LeRobot. Train it with `egopipe train`."


@PreTrainedConfig.register_subclass("egopipe")
@dataclass
class EgopipeConfig(PreTrainedConfig):
    """The options of an egopipe policy in LeRobot's tools.

    Those check the actions' width, the chunk's length and the trained delay before they load a policy. So
    these are properties, which read the model file.
    """

    model: str | None = None  # a model.ckpt or hf://owner/name, instead of the one in --policy.path
    dataset: str | None = None  # the robot that a co-trained model acts as
    ema: bool = True
    seed: int = 0
    prompt: str | None = None  # overrides the task that LeRobot passes
    n_action_steps: int | None = None  # the actions played from each chunk; by default as in `rollout`
    chunking: str | None = None  # with --inference.type=rtc
    max_step: list[float] | None = None  # on a robot; by default twice the largest recorded step
    fps: float | None = None  # the model's rate, which a robot needs if the recordings state none
    on_warning: str | None = None  # stop or log; the default is stop on a robot and log in a simulator
    # The robot's name for each dimension of the model, by default as in the recordings.
    state_names: list[str] | None = None
    action_names: list[str] | None = None
    normalization_mapping: dict[str, Any] = field(default_factory=dict)

    def trained(self) -> "TrainedModel":
        """Open the file that `model` names, or else the one in the exported folder or hub repository."""
        from egopipe.policy.model_file import open_model

        source: str | Path
        if self.model:
            source = self.model
        elif not self.pretrained_path:
            raise InputError(
                "Name the model with --policy.path=FOLDER, which `egopipe export --format lerobot-plugin` "
                "writes. lerobot-eval also takes --policy.model=FILE."
            )
        elif Path(self.pretrained_path).is_dir():
            source = Path(self.pretrained_path, MODEL)
        else:
            revision = f"@{self.pretrained_revision}" if self.pretrained_revision else ""
            source = f"hf://{self.pretrained_path}{revision}"
        return open_model(source, dataset=self.dataset, ema=None if self.ema else False)

    @property
    def output_features(self) -> dict[str, PolicyFeature]:
        self._outputs: dict[str, PolicyFeature]
        if not self._outputs:
            self._outputs = {"action": PolicyFeature(FeatureType.ACTION, (self.trained().robot.action_dim,))}
        return self._outputs

    @output_features.setter
    def output_features(self, features: dict[str, PolicyFeature]) -> None:
        self._outputs = features

    @property
    def chunk_size(self) -> int:
        return self.trained().robot.actions.ticks

    @property
    def rtc_training_max_delay(self) -> int:
        return self.trained().content.settings.model.capabilities.max_delay or 0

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
