"""ACT: a transformer that predicts a chunk at once, trained as a conditional VAE."""

from contextlib import nullcontext
from typing import Any, ClassVar

from lerobot.policies.act.modeling_act import ACTDecoderLayer, ACTEncoderLayer, ACTPolicy
from torch import Tensor, nn
from torchvision.models.resnet import BasicBlock, Bottleneck

from egopipe.models.interface import Example, Observation
from egopipe.models.lerobot.model import ACTION, STATE, LeRobotModel, masked_means


class Act(LeRobotModel):
    """Wraps LeRobot's ACT. Like dropout, the VAE draws from torch's global generator, and only in
    training."""

    TRAINS_IN_GRAPHS = True
    POLICY: ClassVar[Any] = ACTPolicy
    BLOCKS: ClassVar[tuple[type[nn.Module], ...]] = (ACTEncoderLayer, ACTDecoderLayer, BasicBlock, Bottleneck)

    def fixed_settings(self) -> dict[str, Any]:
        return {"chunk_size": self.embodiment.horizon, "pretrained_backbone_weights": None}

    def make_policy(self) -> nn.Module:
        if not self.embodiment.state_dim:
            del self.config.input_features[STATE]
        return super().make_policy()

    def backbones(self) -> list[nn.Module]:
        return [self.policy.model.backbone]

    def losses(self, example: Example) -> Tensor:
        recorded = {ACTION: example.actions, "action_is_pad": example.action_is_pad}
        # Without the VAE, LeRobot makes its latent on the default device, and a copy from the CPU would wait.
        with nullcontext() if self.config.use_vae else example.actions.device:
            predicted, (mean, log_variance) = self.policy.model(self._batch(example.observation) | recorded)
        losses = masked_means((example.actions - predicted).abs(), example.action_is_pad)
        if mean is None:
            return losses
        mean, log_variance = mean.float(), log_variance.float()
        # The KL divergence of the latent's distribution from a standard normal.
        divergence = (mean.square() + log_variance.exp() - 1 - log_variance).sum(dim=1) / 2
        return losses + self.config.kl_weight * divergence

    def sample_actions(self, observation: Observation, noise: Tensor) -> Tensor:
        return self.policy.model(self._batch(observation))[0].float()

    def outer_layers(self) -> list[nn.Module]:
        return [self.policy.model.action_head]

    def lr_overrides(self) -> dict[str, float]:
        rate = self.config.optimizer_lr_backbone
        return {
            name: rate for name, _ in self.policy.model.backbone.named_parameters("policy.model.backbone")
        }

    def _batch(self, observation: Observation) -> dict[str, Any]:
        return {STATE: observation.state, "observation.images": list(self.images(observation).values())}
