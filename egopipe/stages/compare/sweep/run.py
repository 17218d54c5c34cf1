"""Comparing a sweep's finished points, and writing `result.json`, `runs.csv` and `report.html`."""

import csv
import io
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from egopipe.base.files import read_json, write_json, write_text
from egopipe.config.variants import CHANGE_THE_LOSS
from egopipe.layout import MODEL, REPORT
from egopipe.plan.steps import Build, setting_changes
from egopipe.report.tables import as_text
from egopipe.stages.compare.abtest.closed_loop import spread_of_episodes
from egopipe.stages.compare.sweep.noise import is_beyond_noise
from egopipe.stages.compare.sweep.report import FIGURES, conclusion, write_sweep_report
from egopipe.stages.compare.sweep.step import POINT, RESULT, RUNS_TABLE, Sweep
from egopipe.stages.convert.run import converted_store

RESULT_FORMAT_VERSION = 1
_LEAST_SHARE_OF_SPREAD = 0.1

Entry = dict[str, Any]


def compare(sweep: Sweep, build: Build) -> None:
    outcomes = {
        each: read_json(sweep.trial(*each).output(POINT), "Run the command again.") for each in sweep.trials
    }
    points = [_point(sweep, name, [outcomes[name, seed] for seed in sweep.seeds]) for name in sweep.points]
    metric, differing = _metric(sweep, points)
    scores = {name: [outcomes[name, seed].get("scores") for seed in sweep.seeds] for name in sweep.points}
    _judge(points, metric, scores)
    datasets = {name for run in sweep.runs.values() for name in run.datasets}
    result = {
        "format_version": RESULT_FORMAT_VERSION,
        "name": sweep.name,
        "run": sweep.settings.run,
        "seeds": list(sweep.seeds),
        "metric": metric,
        "losses_compare": not any(key.startswith(CHANGE_THE_LOSS) for key in differing),
        "best": next((point["name"] for point in points if point["verdict"] == "best"), None),
        "points": points,
        "generated_data": any(converted_store(sweep.dag, name).manifest.generated for name in datasets),
    }
    result["summary"] = conclusion(result)
    write_sweep_report(build.work / REPORT, result, outcomes)
    write_text(build.work / RUNS_TABLE, _table(points))
    write_json(build.work / RESULT, result)


def _point(sweep: Sweep, name: str, outcomes: Sequence[Entry]) -> Entry:
    runs: list[Entry] = []
    for seed, outcome in zip(sweep.seeds, outcomes, strict=True):
        curve, is_sound = outcome["heldout_loss"], outcome["diverged_at_step"] is None
        figures = outcome | {"heldout_loss": curve[-1][1] if curve and is_sound else None}
        runs.append(
            {
                "seed": seed,
                **{key: figures.get(key) for key in (*FIGURES, "diverged_at_step")},
                "model_file": f"{name}/seed-{seed}/{MODEL}" if is_sound else None,
            }
        )
    # The seeds that survived would flatter their point, so a figure is given only if all have it.
    columns = {key: [run[key] for run in runs] for key in FIGURES}
    means = {key: None if None in values else statistics.fmean(values) for key, values in columns.items()}
    diverged = sum(run["diverged_at_step"] is not None for run in runs)
    return {"name": name, "values": sweep.points[name], **means, "diverged": diverged, "runs": runs}


def _metric(sweep: Sweep, points: Sequence[Entry]) -> tuple[str | None, set[str]]:
    """Choose the figure that means the same at every point, and name the keys in which the points differ."""
    first, *others = (run.comparable() | {"datasets": run.shares} for run in sweep.runs.values())
    differing = {key for other in others for key in setting_changes(first, other)}
    sound = [point for point in points if not point["diverged"]]
    spoilers = {
        "score": ("rollout.env", "rollout.options", "rollout.score", "rollout.max_steps", "rollout.episodes"),
        "heldout_loss": (*CHANGE_THE_LOSS, "train.eval_samples"),
        "action_error": ("datasets",),
    }
    for metric, keys in spoilers.items():
        if (
            sound
            and all(point[metric] is not None for point in sound)
            and not any(key.startswith(keys) for key in differing)
        ):
            return metric, differing
    return None, differing


def _judge(points: Sequence[Entry], metric: str | None, scores: Mapping[str, Any]) -> None:
    for point in points:
        point["verdict"] = "diverged" if point["diverged"] else None
    if metric is None:
        return
    sound = [point for point in points if not point["diverged"]]
    best = (max if metric == "score" else min)(sound, key=lambda point: point[metric])
    for point in sound:
        if point is best or len(point["runs"]) == 1:
            point["verdict"] = "best" if point is best else "noise unknown"
            continue
        own, bests = (np.array([run[metric] for run in each["runs"]]) for each in (point, best))
        if metric == "score":
            floor = spread_of_episodes(np.array(scores[point["name"]]), np.array(scores[best["name"]]))
        else:  # in logarithms, one seed that ends far worse does not hide the others
            (own, bests), floor = -np.log(np.maximum([own, bests], np.finfo(np.float32).tiny)), 0.0
        # Paired seeds can show a steady difference that is nothing beside the choice of a seed.
        floor = max(floor, _LEAST_SHARE_OF_SPREAD * float(np.std(bests, ddof=1)))
        is_worse = is_beyond_noise(list(bests - own), len(sound) - 1, floor)
        point["verdict"] = "worse" if is_worse else "within noise"


def _table(points: Sequence[Entry]) -> str:
    rows = [
        {**{key: _cell(value) for key, value in point["values"].items()}, **run, "verdict": point["verdict"]}
        for point in points
        for run in point["runs"]
    ]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def _cell(value: Any) -> str:
    """A spreadsheet would take a text that begins with one of these signs for a formula."""
    is_formula = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
    return "'" * is_formula + as_text(value)
