"""HPT as EgoVerse configures it: a stem for each input, one trunk, and flow-matching heads."""

from collections.abc import Mapping, Sequence

from egopipe.config.hpt import HptSettings
from egopipe.models.hpt.model import Hpt
from egopipe.models.hpt.prompts import PromptFeatures
from egopipe.models.interface import Embodiment

__all__ = ["Hpt", "build"]


def build(settings: HptSettings, embodiments: Sequence[Embodiment], assets: Mapping[str, bytes]) -> Hpt:
    """A model with random weights. `egopipe.pretrained.hpt` supplies the assets and the encoders' weights."""
    return Hpt(settings, embodiments, PromptFeatures(assets) if settings.text_encoder else None)
