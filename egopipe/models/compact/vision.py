"""The image encoder of `compact`: a few convolutions that the task steers, and a spatial softmax."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from egopipe.models.compact.settings import CompactSettings

_STRIDE = 8  # pixels between two cells of the last feature map
_FRAME_EDGE = 2.5  # a keypoint's coordinate at the edge, which roughly matches a normalized state's spread


def _convolution(inputs: int, outputs: int, side: int, stride: int, padding: int) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, side, stride, padding, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


def _shifted(images: Tensor, shift: Tensor) -> Tensor:
    """Shift all images by the same (rows, columns), repeating their border.

    A separate shift for each image would take several times as long.
    """
    side, device = images.shape[-1], images.device
    rows, columns = (torch.arange(side, device=device) + shift[:, None]).clamp(0, side - 1)
    # The flat index of each shifted pixel's three values, in channels-last order.
    values = (rows[:, None] * side + columns)[..., None] * 3 + torch.arange(3, device=device)
    moved = images.permute(0, 2, 3, 1).flatten(1).gather(1, values.flatten().expand(len(images), -1))
    return moved.unflatten(1, (side, side, 3)).permute(0, 3, 1, 2)


def encoded_width(settings: CompactSettings) -> int:
    """Return the number of values that a `KeypointEncoder` makes of one image."""
    return 2 * settings.keypoints + (settings.channels if settings.steering else 0)


class KeypointEncoder(nn.Module):
    """Encodes an image as the position of each learned feature, by a spatial softmax.

    With `steering`, each task scales and shifts the residual layers' channels (FiLM), so that the same
    keypoints can follow other objects in other tasks.
    """

    def __init__(self, settings: CompactSettings, tasks: int) -> None:
        super().__init__()
        channels, first = settings.channels, max(1, settings.channels // 3)
        self.patches = _convolution(3, first, side=4, stride=4, padding=0)
        self.halve = _convolution(first, channels, side=4, stride=2, padding=1)
        self.refine, *deeper = (
            _convolution(channels, channels, side=3, stride=1, padding=1)
            for _ in range(settings.vision_depth)
        )
        self.deeper = nn.ModuleList(deeper)
        self.scores = nn.Conv2d(channels, settings.keypoints, 1, bias=False)
        self.task_table = None
        if settings.steering:  # a gain and a bias for each channel of each residual layer
            self.task_table = nn.Parameter(torch.zeros(tasks, settings.vision_depth * 2 * channels))

    def forward(self, images: Tensor, task: Tensor, shift: Tensor | None = None) -> Tensor:
        """Map images (N, 3, S, S) and their tasks' rows (N,) to (N, `encoded_width`).

        The keypoints' coordinates come first. With `steering` each channel's mean follows, which tells what
        has no position, such as whether a gripper is closed.

        `shift` moves the images by (rows, columns), and the keypoints are moved back. The convolutions
        then see other patches, which prevents overfitting, while the coordinates stay correct.
        """
        if shift is not None:
            images = _shifted(images, shift)
        features = self._features(images.contiguous(memory_format=torch.channels_last), task)
        scores = self.scores(features).float()
        # Spatial softmax: a keypoint is the mean position under the softmax of its score map.
        sides = [torch.linspace(-_FRAME_EDGE, _FRAME_EDGE, n, device=images.device) for n in scores.shape[2:]]
        with torch.autocast(images.device.type, enabled=False):
            keypoints = scores.flatten(2).softmax(2) @ torch.cartesian_prod(*sides)
        if shift is not None:
            keypoints = keypoints + shift * (2 * _FRAME_EDGE / (_STRIDE * (len(sides[0]) - 1)))
        if self.task_table is None:
            return keypoints.flatten(1)
        # In this order the gradient stays channels-last, which makes a step on a CPU a fifth faster.
        means = features.permute(0, 2, 3, 1).flatten(1, 2).mean(dim=1)
        return torch.cat([keypoints.flatten(1), means.float()], dim=1)

    def _features(self, images: Tensor, task: Tensor) -> Tensor:
        features, layers = self.halve(self.patches(images).relu_()).relu_(), [self.refine, *self.deeper]
        steering = None
        if self.task_table is not None:
            rows = functional.embedding(task, self.task_table).to(features.dtype)
            steering = rows.unflatten(1, (len(layers), 2, features.shape[1], 1, 1))
        for number, layer in enumerate(layers):
            update = layer(features)
            if steering is not None:
                gain, bias = steering[:, number].unbind(1)
                update = update * (1 + gain) + bias
            features = features + update.relu_()
        return features
