"""torchvision's own transforms, called once per image."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torchvision.transforms import InterpolationMode, v2

from egopipe.base.errors import InputError, suggest
from egopipe.config.augment import AugmentSettings, ExtraTransform

_TRANSFORMS = {
    name: value
    for name, value in vars(v2).items()
    if isinstance(value, type) and issubclass(value, v2.Transform) and value is not v2.Transform
}


def crop(settings: AugmentSettings, height: int, width: int) -> nn.Module:
    """Return the random resized crop. `crop_ratio` is relative to the frame's own aspect ratio."""
    least, most = (ratio * width / height for ratio in settings.crop_ratio)
    return v2.RandomResizedCrop((height, width), settings.crop_scale, (least, most))


def rotation(settings: AugmentSettings) -> nn.Module:
    return v2.RandomRotation(settings.rotation, InterpolationMode.BILINEAR, fill=None)


def shift(settings: AugmentSettings, height: int, width: int) -> nn.Module:
    return v2.RandomCrop((height, width), settings.shift, padding_mode="edge")


def jitter(settings: AugmentSettings) -> nn.Module:
    return v2.ColorJitter(settings.brightness, settings.contrast, settings.saturation, settings.hue)


class Extra(nn.Module):
    """A transform from `augment.extra`. Any error from torchvision is reported as a mistake in that entry."""

    def __init__(self, entry: ExtraTransform) -> None:
        super().__init__()
        self.name = entry.name
        if entry.name not in _TRANSFORMS:
            raise self._refusal(f"is not in torchvision.transforms.v2. {suggest(entry.name, _TRANSFORMS)}")
        if entry.name == "Normalize":
            raise self._refusal("would be applied twice, since each model normalizes its input. Remove it.")
        try:
            self.transform = _TRANSFORMS[entry.name](**entry.args)
        except Exception as error:
            raise self._refusal(f"does not take the args {entry.args}: {error}") from error

    def forward(self, frames: Tensor) -> Tensor:
        try:
            result = self.transform(frames)
        except Exception as error:
            raise self._refusal(f"fails on float frames: {error}. Change its args or remove it.") from error
        if not isinstance(result, Tensor) or (result.shape, result.dtype) != (frames.shape, frames.dtype):
            raise self._refusal(
                f"does not keep the frames' type and size, {list(frames.shape[-3:])}, so training would not"
                " see what serving sees. Change its args or remove it."
            )
        return result

    def _refusal(self, reason: str) -> InputError:
        return InputError(f"augment.extra: {self.name!r} {reason}")


def apply_each(
    transforms: Sequence[nn.Module],
    frames: Tensor,
    seeds: Sequence[int],
    only_for: Mapping[nn.Module, Sequence[bool]],
) -> Tensor:
    """Transform each sample of (B, T, 3, H, W) in one call, so that its T frames get the same draws.

    A transform in `only_for` changes only the samples that are marked there.
    """
    # torchvision draws from the global generators, so seed them for each sample and restore them afterwards.
    gpus = [frames.device.index] if frames.is_cuda else []
    generators = [torch.default_generator, *(torch.cuda.default_generators[index] for index in gpus)]
    results = []
    with torch.random.fork_rng(devices=gpus), torch.autocast(frames.device.type, enabled=False):
        for row, (sample, seed) in enumerate(zip(frames.clone(), seeds, strict=True)):
            for generator in generators:
                generator.manual_seed(seed)
            for transform in transforms:
                changed = transform(sample)  # always run, so that later transforms' draws do not shift
                if transform not in only_for or only_for[transform][row]:
                    sample = changed
            results.append(sample)
    return torch.stack(results)
