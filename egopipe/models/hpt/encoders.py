"""Image encoders: any timm model, or a small network for the size `tiny`."""

from typing import Any

import torch
from torch import Tensor, nn

from egopipe.base.errors import InputError, suggest
from egopipe.models.hpt.layers import linear
from egopipe.models.hpt.settings import HptSettings


class ImageEncoder(nn.Module):
    """Turns frames in [0, 1] into tokens, such as one for each cell of a ResNet's last feature map."""

    mean: Tensor
    std: Tensor

    def __init__(self, settings: HptSettings, width: int) -> None:
        super().__init__()
        self.backbone = create_backbone(settings)
        # A model file is loaded into a model that was built without storage, so it must hold every buffer.
        for module in self.backbone.modules():
            for name, buffer in list(module.named_buffers(recurse=False)):
                module.register_buffer(name, buffer, persistent=True)
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(self.backbone.pretrained_cfg[name]))
        self.channels_come_last = getattr(self.backbone, "output_fmt", "NCHW") == "NHWC"
        self.has_batch_norm = any(hasattr(module, "running_mean") for module in self.backbone.modules())
        self.projection = linear(self.backbone.head_hidden_size, width)

    def forward(self, images: Tensor) -> Tensor:
        # Many networks refuse an empty batch, and only a synchronized batch norm needs to see one.
        if images.shape[0] == 0 and not (self.training and self.has_batch_norm):
            # An empty slice of every weight keeps them all in the autograd graph, with zero gradients.
            no_weights = torch.cat([weight.flatten()[:0] for weight in self.parameters()])
            return no_weights.view(0, 1, self.projection.out_features).clone()
        images = normalize(images, self.mean, self.std).contiguous(memory_format=torch.channels_last)
        features = self.backbone(images)
        if features.ndim == 4 and not self.channels_come_last:
            features = features.permute(0, 2, 3, 1)
        return self.projection(features.flatten(1, -2)).clone()  # FSDP2 warns of outputs that are views


def create_backbone(settings: HptSettings, download: bool = False) -> Any:
    """Build the network that `settings.encoder` names, without its pooling and classifier."""
    if settings.encoder == "tiny":
        return KeypointNet()
    import timm  # takes seconds, which the size tiny is spared

    name = settings.encoder.removeprefix("timm/")
    if not timm.is_model(name):
        raise InputError(f"model.encoder: timm has no model {name!r}. {suggest(name, timm.list_models())}")
    try:
        published = timm.get_pretrained_cfg(name)
    except RuntimeError as error:
        known = timm.list_pretrained(f"{name.partition('.')[0]}.*")
        raise InputError(f"model.encoder: timm has no weights {name!r}. {suggest(name, known)}") from error
    options: dict[str, Any] = {}
    if published and published.fixed_input_size:
        if settings.image_size is None:
            raise InputError(
                f"{name} takes one size of frame. Set model.image_size: {published.input_size[-1]}."
            )
        options["img_size"] = settings.image_size
    return timm.create_model(name, pretrained=download, num_classes=0, global_pool="", **options)


class KeypointNet(nn.Module):
    """A small encoder whose one output token holds keypoints: a spatial softmax over two convolutions.

    From random weights it locates an object within a few hundred steps, where a small ResNet does not. It
    has no batch norm, so each sample is independent of its batch.
    """

    def __init__(self, keypoints: int = 32) -> None:
        super().__init__()
        # Named as in timm's models.
        self.pretrained_cfg = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
        self.head_hidden_size = 2 * keypoints
        self.layers = nn.Sequential(
            nn.Conv2d(3, 16, kernel_size=4, stride=4),
            nn.ReLU(),
            nn.Conv2d(16, keypoints, kernel_size=3, padding=1, bias=False),
            nn.GroupNorm(keypoints, keypoints),
        )

    def forward(self, images: Tensor) -> Tensor:
        scores = self.layers(images)
        # Coordinates up to 3 give the keypoints about unit variance.
        axes = (torch.linspace(-3, 3, side, device=images.device) for side in scores.shape[-2:])
        keypoints = scores.flatten(2).softmax(dim=-1) @ torch.cartesian_prod(*axes)
        return keypoints.flatten(1)[:, None]


def normalize(images: Tensor, mean: Tensor, std: Tensor) -> Tensor:
    """Return a copy of (..., 3, H, W) images, standardized by each channel's mean and std."""
    return (images - mean.view(3, 1, 1)).div_(std.view(3, 1, 1))
