"""The config keys that all flow-matching models share. `flow.py` holds the half that needs torch."""

from typing import Annotated

from pydantic import Field

from egopipe.config.base import Count, Integer, Limit, Number
from egopipe.config.model_contract import Capabilities
from egopipe.config.models import ModelSettings

NoiseDraws = Annotated[Count, Field(le=256)]
TimeAlpha = Annotated[Number, Field(ge=0.1, le=10)]
SamplingSteps = Annotated[Count, Limit(10_000)]


class FlowSettings(ModelSettings):
    """The base class for the settings of a `FlowModel`."""

    noise_draws: NoiseDraws = 1
    """Noisy chunks to train on for each observation. The observation is encoded only once."""
    time_alpha: TimeAlpha = 1.5
    """Noise levels are drawn from Beta(this, 1). Higher values train more on very noisy chunks, where the
    model must rely on the observation."""
    max_delay: Annotated[Integer, Field(ge=0, le=10_000)] = 0
    """Train for real-time chunking, by giving the model up to this many of each chunk's first actions."""
    mask_padded_steps: bool = False
    """Leave steps past an episode's end out of the loss. Otherwise they teach the policy to hold still."""
    sampling_steps: SamplingSteps = 10
    """Euler steps from noise to an action chunk, at inference."""

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(max_delay=self.max_delay)
