"""Write a run's `report.html`."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import simplejpeg
from matplotlib.axes import Axes

from egopipe.models.interface import Example
from egopipe.policy.model_file import ModelFile
from egopipe.report.description import description
from egopipe.report.page import chart_of, data_uri, new_figure, plain_log_labels, write_page
from egopipe.training.trainer import Trainer

Metrics = Mapping[str, Mapping[int, float]]

_POINTS_IN_A_TREND = 60
_SAMPLES_SHOWN = 8
_BLUE, _ORANGE = "#2f6fbd", "#d9730d"


def data_wait_share(metrics: Metrics) -> float:
    return sum(metrics["data_s"].values()) / sum(metrics["step_s"].values())


def headline(metrics: Metrics) -> str:
    return ", ".join(f"{name} {value}" for name, value in _key_metrics(metrics).items()) + "."


def _key_metrics(metrics: Metrics) -> dict[str, str]:
    held_out = list(metrics["heldout_loss"].values())
    return {
        "steps": f"{max(metrics['loss']):,}",
        "held-out loss": f"{held_out[0]:.4g} -> {held_out[-1]:.4g}" if held_out else "not taken",
        "median step": f"{statistics.median(metrics['step_s'].values()) * 1000:.0f} ms",
        "waiting for data": f"{data_wait_share(metrics):.1%}",
    }


def write_training_report(
    path: Path, name: str, metrics: Metrics, model: ModelFile, trainer: Trainer
) -> None:
    run = model.settings
    with new_figure(10, 6) as figure:
        (loss, norm), (timing, rate) = figure.subplots(2, 2, sharex=True)
        _plot_steps(loss, metrics["loss"], "training", _BLUE)
        if held_out := metrics["heldout_loss"]:
            loss.plot(
                list(held_out), list(held_out.values()), "o-", color=_ORANGE, markersize=4, label="held out"
            )
        loss.set(title="Loss", yscale="log")
        _plot_steps(norm, metrics["grad_norm"], "before clipping", _BLUE)
        if run.train.clip:
            norm.axhline(run.train.clip, color=_ORANGE, linestyle="--", label="clip")
        norm.set(title="Gradient norm", yscale="log")
        _plot_steps(timing, metrics["step_s"], "whole step", _BLUE, scale=1000)
        _plot_steps(timing, metrics["data_s"], "waiting for data", _ORANGE, scale=1000)
        timing.set(title="Milliseconds a step", yscale="log", xlabel="step")
        rate.plot(list(metrics["lr"]), list(metrics["lr"].values()), color=_BLUE)
        rate.set(title="Learning rate", xlabel="step", ylim=0)
        for axes in loss, norm, timing:
            plain_log_labels(axes)
            axes.legend()
        plots = chart_of(figure)
    write_page(
        path,
        "stages/train/report.html",
        title=f"Training of {name}",
        generated=any(robot.generated for robot in model.robots),
        key_metrics=_key_metrics(metrics),
        plots=plots,
        averaged=bool(run.train.ema),
        batch=list(_batch_images(trainer.first_examples())),
        parts=description(model),
    )


def _batch_images(examples: Sequence[Example]) -> Iterator[dict[str, Any]]:
    """Yield, for each camera, the current frame of the first few samples, as data URIs."""
    for observation in (example.observation for example in examples):
        for camera, images in observation.images.items():
            frames = images[:_SAMPLES_SHOWN, -1] if images.ndim == 5 else images[:_SAMPLES_SHOWN]
            pixels = (frames.float().clamp(0, 1) * 255).round().byte().permute(0, 2, 3, 1).contiguous().cpu()
            yield {
                "dataset": observation.embodiment,
                "camera": camera,
                "size": tuple(frames.shape[-2:]),
                "uris": [data_uri(simplejpeg.encode_jpeg(each, 90), "image/jpeg") for each in pixels.numpy()],
            }


def _plot_steps(axes: Axes, values: Mapping[int, float], label: str, colour: str, scale: float = 1) -> None:
    """Plot every step faintly, under a line of means over stretches of steps."""
    points = np.array([list(values), list(values.values())]).T * [1, scale]
    trend = np.array(
        [part.mean(axis=0) for part in np.array_split(points, min(len(points), _POINTS_IN_A_TREND))]
    )
    axes.plot(*points.T, color=colour, alpha=0.2, linewidth=0.7)
    axes.plot(*trend.T, color=colour, label=label)
