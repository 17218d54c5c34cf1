"""Overrides some keys of a run, for the arms of an A/B test and the points of a sweep."""

from collections.abc import Mapping
from typing import Any

from egopipe.base.errors import InputError
from egopipe.config.layers import key_layer
from egopipe.config.loading import LoadedConfig, validated
from egopipe.config.runs import RunConfig

# Prefixes of the keys that change what the loss measures, so that two variants' losses are not comparable.
CHANGE_THE_LOSS = ("datasets", "model.", "normalization", "norm_stats")


def variant_of(loaded: LoadedConfig, run: str, overrides: Mapping[str, Mapping[str, Any]]) -> RunConfig:
    """Return a run with overrides applied. `overrides` maps each origin to dotted keys, and later ones
    win.

    They apply to the settings as written, so defaults that depend on an overridden key change with it.
    """
    # Only this run is validated again, or a config with many variants would take quadratic time.
    layers = [key_layer("", ("runs", run), loaded.values["runs"][run])]
    for origin, values in overrides.items():
        for dotted, value in values.items():
            keys = dotted.split(".")
            if keys[0] == "datasets" and len(keys) > 2:
                raise InputError(
                    f"{origin}: {dotted} is a setting of a dataset, and these keys override a run. Add a "
                    "second dataset with the same source and that setting, and choose it with `datasets: "
                    "NAME`."
                )
            layers.append(key_layer(origin, ("runs", run, *keys), value))
    variant = validated(layers).runs[run]
    for dataset in variant.datasets:
        try:
            loaded.config.dataset(dataset)
        except InputError as error:
            raise InputError(f"{list(overrides)[-1]}: runs.{run}.datasets: {error}") from None
    return variant
