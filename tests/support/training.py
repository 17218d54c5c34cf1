"""Training a project's runs in the test's own process."""

import os
import signal
from contextlib import chdir

import torch

from egopipe.config.loading import load_config
from egopipe.plan.steps import ensure_needs
from egopipe.stages.table import open_dag
from egopipe.stages.train.run import training_sets
from egopipe.training.metrics import read_metrics
from egopipe.training.trainer import Trainer
from egopipe.training.world import World


def options(run, settings):
    return [f"--set=runs.{run}.{setting}" for setting in settings]


def train(project, *settings, run="pi05", status=0):
    """Train a run, and return its model file and metrics. `settings` are assignments within the run."""
    assert project.call("train", "--run", run, *options(run, settings)) == status
    return None if status else outputs(project, run)


def outputs(project, run="pi05"):
    folder = project.root / "results" / run
    return torch.load(folder / "model.ckpt", weights_only=True), read_metrics(folder / "metrics.csv")


def make_trainer(project, *settings, run="pi05"):
    with chdir(project.root):
        loaded = load_config([], [f"runs.{run}.{setting}" for setting in settings])
        dag = open_dag(loaded, threads=1)
        ensure_needs(dag.step("train", run))
        return Trainer(loaded.config.run(run), training_sets(dag, run), World(torch.device("cpu")))


def largest_difference(first, second):
    assert first.keys() == second.keys()
    return max((float((first[name].float() - second[name].float()).abs().max()) for name in first), default=0)


def learning(metrics):
    """Return the metrics that do not depend on the clock."""
    return {name: metrics[name] for name in ("loss", "heldout_loss", "grad_norm", "lr")}


def assert_identical(first, second):
    (first_model, first_metrics), (second_model, second_metrics) = first, second
    assert largest_difference(first_model["state_dict"], second_model["state_dict"]) == 0
    assert largest_difference(first_model["ema"], second_model["ema"]) == 0
    assert learning(first_metrics) == learning(second_metrics)


def crash(_):
    raise MemoryError


def stop(_):
    os.kill(os.getpid(), signal.SIGTERM)


def weights(path):
    stored = torch.load(path, weights_only=True)
    return {f"{part}/{name}": each for part in ("state_dict", "ema") for name, each in stored[part].items()}
