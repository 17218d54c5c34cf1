"""Diffusion Policy: a U-Net that denoises an action chunk, which starts at the oldest observation."""

import zlib
from typing import Any, ClassVar

import torch
from lerobot.policies.diffusion.modeling_diffusion import (
    DiffusionConditionalResidualBlock1d,
    DiffusionPolicy,
    DiffusionRgbEncoder,
)
from torch import Generator, Tensor, nn
from torchvision.models.resnet import BasicBlock, Bottleneck
from torchvision.transforms import RandomCrop

from egopipe.models.interface import Example, Observation
from egopipe.models.lerobot.model import STATE, LeRobotModel, masked_means


class DeviceRandomCrop(RandomCrop):
    """torchvision's random crop of a whole batch, which on a GPU draws its corner there.

    A CUDA graph would repeat the corner that the CPU drew while it was recorded.
    """

    def forward(self, images: Tensor) -> Tensor:
        return super().forward(images) if images.is_cpu else self.drawn_on_device(images)

    def drawn_on_device(self, images: Tensor) -> Tensor:
        for axis, kept in zip((-2, -1), self.size, strict=True):
            first = torch.randint(images.shape[axis] - kept + 1, (), device=images.device)
            images = images.index_select(axis, first + torch.arange(kept, device=images.device))
        return images


class Diffusion(LeRobotModel):
    TRAINS_IN_GRAPHS = True
    POLICY: ClassVar[Any] = DiffusionPolicy
    BLOCKS: ClassVar[tuple[type[nn.Module], ...]] = (
        DiffusionConditionalResidualBlock1d,
        BasicBlock,
        Bottleneck,
    )

    def fixed_settings(self) -> dict[str, Any]:
        horizon = self.settings.preset.past_steps + self.embodiment.horizon
        return {"horizon": horizon, "pretrained_backbone_weights": None}

    def make_policy(self) -> nn.Module:
        policy: Any = super().make_policy()
        self.recomputes_blocks = self.config.gradient_checkpointing
        for encoder in (each for each in policy.modules() if isinstance(each, DiffusionRgbEncoder)):
            if encoder.do_crop and self.config.crop_is_random:
                encoder.maybe_random_crop = DeviceRandomCrop(encoder.maybe_random_crop.size)
        scheduler = policy.diffusion.noise_scheduler
        with torch.device("cpu"):  # its tables are not in the state_dict, so the meta device would lose them
            policy.diffusion.noise_scheduler = type(scheduler).from_config(scheduler.config)
        # This raises now, and not after training, if the number of inference steps is invalid.
        policy.diffusion.noise_scheduler.set_timesteps(policy.diffusion.num_inference_steps)
        return policy

    def backbones(self) -> list[nn.Module]:
        return [module.backbone for module in self.modules() if isinstance(module, DiffusionRgbEncoder)]

    def draw(self, embodiment: str, samples: int, generator: Generator) -> dict[str, Tensor]:
        return {
            "noise": torch.randn(samples, *self.noise_shape(embodiment), generator=generator),
            "time": torch.randint(self.config.num_train_timesteps, (samples,), generator=generator),
        }

    def noise_shape(self, embodiment: str) -> tuple[int, ...]:
        return self.config.horizon, self.embodiment.action_dim

    def losses(self, example: Example) -> Tensor:
        network, noise, time = self.policy.diffusion, example.draws["noise"], example.draws["time"]
        noisy = network.noise_scheduler.add_noise(example.actions, noise, time)
        predicted = network.unet(noisy, time, global_cond=self._conditioning(example.observation))
        target = noise if self.config.prediction_type == "epsilon" else example.actions
        errors = (predicted.float() - target).square()
        if self.config.do_mask_loss_for_padding:
            return masked_means(errors, example.action_is_pad)
        return errors.mean(dim=(1, 2))

    def sample_actions(self, observation: Observation, noise: Tensor) -> Tensor:
        actions = self.policy.diffusion.conditional_sample(
            len(noise), self._conditioning(observation), generator=later_noise(noise), noise=noise
        )
        return actions[:, self.settings.preset.past_steps :].float()

    def outer_layers(self) -> list[nn.Module]:
        return [self.policy.diffusion.unet.final_conv[-1]]

    def _conditioning(self, observation: Observation) -> Tensor:
        batch = {
            STATE: observation.state,
            "observation.images": torch.stack(list(self.images(observation).values()), dim=-4),
        }
        if self.config.n_obs_steps == 1:
            batch = {key: values[:, None] for key, values in batch.items()}
        return self.policy.diffusion._prepare_global_conditioning(batch)


def later_noise(noise: Tensor) -> list[Generator]:
    """Return a generator for each sample, for the noise that DDPM adds at every step.

    Each is seeded from the sample's initial noise, so the same initial noise gives the same chunk.
    """
    return [Generator().manual_seed(zlib.crc32(row.tobytes())) for row in noise.cpu().numpy()]
