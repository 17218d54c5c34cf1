"""The `evaluate` section of a run."""

from typing import Annotated

from pydantic import Field

from egopipe.config.base import Count, Integer, Section


class EvaluateSettings(Section):
    samples: Count = 256
    """Action chunks to sample for each dataset, spread evenly over its held-out episodes."""
    seed: Annotated[Integer, Field(ge=0)] = 0
    """Decides the noise that the chunks are sampled from."""
