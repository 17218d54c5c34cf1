"""One package for each model, named as `model.name` is in the config, with a function `build`."""

from collections.abc import Mapping, Sequence
from importlib import import_module

from egopipe.config.runs import ModelSettings
from egopipe.models.interface import Embodiment, PolicyModel


def build_model(
    settings: ModelSettings, embodiments: Sequence[Embodiment], assets: Mapping[str, bytes]
) -> PolicyModel:
    """A model with random weights. Only the chosen model's package is imported."""
    return import_module(f"egopipe.models.{settings.name}.model").build(settings, embodiments, assets)
