"""A training set without the pipeline, for a GPU machine that has neither Snakemake, PyAV nor JAX."""

import json

import numpy as np

from egopipe.config.datasets import DatasetConfig
from egopipe.config.runs import RunConfig
from egopipe.training.datasets import training_set


def set_of(store, scratch, horizon):
    """Normalized by NumPy's statistics of single frames."""
    figures = {}
    for key, column in (("state", "state"), ("actions", "action")):
        rows = np.concatenate([getattr(episode, column) for episode in store.episodes])
        low, high = np.quantile(rows, [0.01, 0.99], axis=0).tolist()
        figures[key] = {"mean": rows.mean(0).tolist(), "std": rows.std(0).tolist(), "q01": low, "q99": high}
    statistics = scratch / "norm_stats.json"
    statistics.write_text(json.dumps({"norm_stats": figures}))
    settings = DatasetConfig(source=str(store.path), actions={"horizon": horizon})
    return training_set(
        "robot", settings, store, statistics, RunConfig(datasets="robot", model={"name": "hpt"})
    )
