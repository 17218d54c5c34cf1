"""The base class of the three wrappers, which builds LeRobot's config and batches for an embodiment."""

import json
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, get_type_hints

import torch
from lerobot.configs import FeatureType, NormalizationMode, PolicyFeature
from pydantic import TypeAdapter, ValidationError
from torch import Tensor, nn

from egopipe.base.errors import InputError
from egopipe.models.convolutions import speed_up_convolutions
from egopipe.models.interface import Embodiment, Example, Observation, PolicyModel
from egopipe.models.lerobot.settings import LeRobotSettings

PRETRAINED_ASSET = "pretrained.json"  # what `weights.py` keeps of the config in `model.weights`
_NETWORK_ASSET = "network.json"
IMAGES, STATE, ACTION = "observation.images.", "observation.state", "action"
IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}  # as `lerobot-train` takes them
_EPSILON = 1e-8  # LeRobot's


class LeRobotModel(PolicyModel):
    """Holds a LeRobot policy as `policy`. A subclass computes its loss per sample, from the given draws."""

    POLICY: ClassVar[Any]
    BLOCKS: ClassVar[tuple[type[nn.Module], ...]] = ()

    def __init__(
        self, settings: LeRobotSettings, embodiments: Sequence[Embodiment], assets: Mapping[str, bytes]
    ) -> None:
        super().__init__()
        self.settings, self._assets = settings, dict(assets)
        self.embodiment = _common_embodiment(settings.label, embodiments)
        self.pretrained = json.loads(assets.get(PRETRAINED_ASSET, b"{}"))
        self._cameras = _in_pretrained_order(
            self.embodiment.cameras, list(self.pretrained.get("cameras", ()))
        )
        try:
            self.config = self._config(self.pretrained.get("settings", {}) | settings.settings)
            self.policy: Any = self.make_policy()
        except (InputError, torch.OutOfMemoryError):
            raise
        except (
            ValueError,
            TypeError,
            AttributeError,
            ArithmeticError,
            AssertionError,
            RuntimeError,
        ) as error:
            sizes = ", ".join(f"{height}x{width}" for height, width in self.embodiment.frame_sizes.values())
            raise InputError(
                f"{settings.label} cannot be built for frames of {sizes}: {str(error).rstrip('.')}. Correct "
                "model.settings, or the dataset's images.size."
            ) from error
        speed_up_convolutions(self.policy)

    @abstractmethod
    def fixed_settings(self) -> dict[str, Any]:
        """Return the settings that follow from the dataset, and those that stop LeRobot from reading
        files."""

    @abstractmethod
    def losses(self, example: Example) -> Tensor:
        """Return float32 (B,), whose mean is the loss of LeRobot's `forward`."""

    def make_policy(self) -> nn.Module:
        return self.POLICY(self.config)

    def cameras(self, embodiment: str) -> tuple[str, ...]:
        return self._cameras

    def forward(self, examples: Sequence[Example]) -> tuple[list[Tensor], Tensor | None]:
        return [self.losses(example) for example in examples], None

    def repeated_blocks(self) -> list[nn.Module]:
        return [module for module in self.modules() if isinstance(module, self.BLOCKS)]

    def assets(self) -> dict[str, bytes]:
        return self._assets | {_NETWORK_ASSET: json.dumps(self._network()).encode()}

    def remap_state_dict(
        self, weights: Mapping[str, Tensor], assets: Mapping[str, bytes]
    ) -> dict[str, Tensor]:
        """Return the weights unchanged, or raise if they were trained with other network settings.

        Many settings, such as the number of heads, change the network without changing any tensor's shape.
        """
        earlier, now = (
            json.loads(assets.get(_NETWORK_ASSET, b"{}")),
            json.loads(self.assets()[_NETWORK_ASSET]),
        )
        if set(earlier.get("cameras", ())) != set(self._cameras):  # other names have no order to compare
            del now["cameras"]
        for key in sorted((now.keys() & earlier.keys()) - self.settings.settings.keys()):
            if now[key] != earlier[key]:
                raise InputError(
                    f"The model in init_from has {key} {earlier[key]}, and this run would have {now[key]}. "
                    "Give it the same model.settings and model.weights."
                )
        return dict(weights)

    @property
    def normalizes_images(self) -> bool:
        return self.config.normalization_mapping["VISUAL"] == NormalizationMode.MEAN_STD

    def images(self, observation: Observation) -> dict[str, Tensor]:
        """Return each camera's frames as LeRobot's preprocessor would. An absent camera gives black
        frames."""
        state, images = observation.state, {}
        for name in self._cameras:
            frames = observation.images.get(name)
            if frames is None:
                frames = state.new_zeros((*state.shape[:-1], 3, *self.embodiment.frame_sizes[name]))
            images[IMAGES + name] = frames.contiguous()  # or each convolution would copy its weights
        if not self.normalizes_images:
            return images
        # Filled in on the device, since a CUDA graph cannot copy from the host's ordinary memory.
        numbers = [state.new_full((), each, dtype=torch.float32) for row in IMAGENET.values() for each in row]
        mean, std = torch.stack(numbers).view(2, 3, 1, 1)
        return {key: (frames - mean) / (std + _EPSILON) for key, frames in images.items()}

    def _network(self) -> dict[str, Any]:
        """Return the settings that the weights depend on."""
        inputs = {"cameras": self._cameras, "normalized images": self.normalizes_images}
        return self.settings.preset.inherited(vars(self.config)) | inputs

    def _config(self, given: Mapping[str, Any]) -> Any:
        """Build LeRobot's config from the user's settings and the embodiment."""
        kind, robot = self.POLICY.config_class, self.embodiment
        types, values = get_type_hints(kind), {}
        for key, value in given.items():
            try:
                values[key] = TypeAdapter(types[key]).validate_python(value)
            except ValidationError as error:
                fault = error.errors()[0]["msg"].replace("Input", "it", 1)
                raise InputError(f"model.settings.{key}: {fault}, not {value!r:.60}.") from None
        values.setdefault("n_action_steps", min(kind.n_action_steps, robot.horizon))
        if values["n_action_steps"] > robot.horizon:
            raise InputError(
                f"model.settings.n_action_steps is {values['n_action_steps']}, and a chunk has only "
                f"{robot.horizon} steps. Lower it, or raise datasets.{robot.name}.actions.horizon."
            )
        inputs = {STATE: PolicyFeature(FeatureType.STATE, (robot.state_dim,))}
        for name in self._cameras:
            inputs[IMAGES + name] = PolicyFeature(FeatureType.VISUAL, (3, *robot.frame_sizes[name]))
        outputs = {ACTION: PolicyFeature(FeatureType.ACTION, (robot.action_dim,))}
        fixed = {"input_features": inputs, "output_features": outputs, "device": "cpu", "push_to_hub": False}
        config = kind(**values | fixed | self.fixed_settings())
        if mode := self.pretrained.get("modes", {}).get("VISUAL"):
            config.normalization_mapping["VISUAL"] = NormalizationMode(mode)
        return config


def masked_means(errors: Tensor, is_pad: Tensor) -> Tensor:
    """Return per-sample losses whose mean equals LeRobot's mean of `errors` over the unpadded steps."""
    counted = ((~is_pad).sum() * errors.shape[2]).clamp(min=1)
    return (errors.float() * ~is_pad[:, :, None]).sum(dim=(1, 2)) * len(errors) / counted


def _in_pretrained_order(cameras: Sequence[str], known: Sequence[str]) -> tuple[str, ...]:
    """Order the cameras as the pretrained policy had them. New names fill the positions that are left."""
    new = (name for name in cameras if name not in known)
    places = [name if name in cameras else next(new, None) for name in known]
    return (*filter(None, places), *new)


def _common_embodiment(label: str, embodiments: Sequence[Embodiment]) -> Embodiment:
    """Return the first embodiment, or raise if the others differ from it or it has no camera."""

    def traits(robot: Embodiment) -> dict[str, Any]:
        return {
            "cameras": {name: tuple(size) for name, size in robot.frame_sizes.items()},
            "state widths": robot.state_dim,
            "action widths": robot.action_dim,
            "horizons": robot.horizon,
        }

    first = embodiments[0]
    for other in embodiments[1:]:
        for what, own in traits(other).items():
            if own != traits(first)[what]:
                raise InputError(
                    f"{label} supports only one kind of robot, and the datasets {first.name} and "
                    f"{other.name} differ in their {what}: {traits(first)[what]} and {own}. Train on one of "
                    "them, or co-train HPT or pi0.5."
                )
    if not first.cameras:
        raise InputError(f"{label} needs a camera, and {first.name} has none. Train compact or HPT on it.")
    return first
