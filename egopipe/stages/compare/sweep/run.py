"""Compare a sweep's finished trials, and write `result.json`, `runs.csv` and `report.html`."""

import csv
import io
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy import special

from egopipe.base.files import write_json, write_text
from egopipe.config.variants import CHANGE_THE_LOSS
from egopipe.layout import MODEL
from egopipe.plan.steps import Build, setting_changes
from egopipe.report.tables import as_text
from egopipe.stages.compare.abtest.closed_loop import spread_of_episodes
from egopipe.stages.compare.sweep.report import METRICS, conclusion, write_sweep_report
from egopipe.stages.compare.sweep.trials import Sweep
from egopipe.stages.convert.run import converted_store
from egopipe.stages.train.leaks import scored_episodes

RESULT_FORMAT_VERSION = 1
ERROR_RATE = 0.05
_LEAST_FRACTION_OF_SPREAD = 0.1

Entry = dict[str, Any]


def compare(sweep: Sweep, build: Build) -> None:
    outcomes = {each: sweep.trial(*each).result() for each in sweep.trials}
    # The metrics of any further stage follow the known ones.
    found = (key for each in outcomes.values() for key, value in each.items() if isinstance(value, float))
    names = list(dict.fromkeys([*METRICS, *found]))
    points = [
        _point(sweep, name, [outcomes[name, seed] for seed in sweep.seeds], names) for name in sweep.points
    ]
    metric, differing = _metric(sweep, points)
    scores = {name: [outcomes[name, seed].get("scores") for seed in sweep.seeds] for name in sweep.points}
    _set_verdicts(points, metric, scores)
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
    result_file, page, table_file = build.outputs
    write_sweep_report(page, result, outcomes, {each: _pages(sweep, *each) for each in sweep.trials})
    write_text(table_file, _table(points))
    write_json(result_file, result)


def _pages(sweep: Sweep, point: str, seed: int) -> dict[str, str]:
    """Return the file names of a trial's pages, by title."""
    folder = sweep.trial(point, seed).artifact.folder
    return {
        stage.title or key.capitalize(): stage.page
        for key, stage in sweep.dag.stages.items()
        if stage.heading == "runs" and stage.page and (folder / stage.page).exists()
    }


def _point(sweep: Sweep, name: str, outcomes: Sequence[Entry], names: Sequence[str]) -> Entry:
    """Describe one point: the metrics in `names` for each seed, and their means."""
    runs: list[Entry] = []
    for seed, outcome in zip(sweep.seeds, outcomes, strict=True):
        curve, finished = outcome["heldout_loss"], outcome["diverged_at_step"] is None
        metrics = outcome | {"heldout_loss": curve[-1][1] if curve and finished else None}
        runs.append(
            {
                "seed": seed,
                **{key: metrics.get(key) for key in (*names, "diverged_at_step")},
                "model_file": f"{name}/seed-{seed}/{MODEL}" if finished else None,
            }
        )
    # The seeds that survived would flatter their point, so a mean is given only if all have it.
    columns = {key: [run[key] for run in runs] for key in names}
    means = {key: None if None in values else statistics.fmean(values) for key, values in columns.items()}
    diverged = sum(run["diverged_at_step"] is not None for run in runs)
    return {"name": name, "values": sweep.points[name], **means, "diverged": diverged, "runs": runs}


def _metric(sweep: Sweep, points: Sequence[Entry]) -> tuple[str | None, set[str]]:
    """Return the metric that means the same at every point, and the keys in which the points differ."""
    first, *others = (run.comparable() | {"datasets": run.shares} for run in sweep.runs.values())
    differing = {key for other in others for key in setting_changes(first, other)}
    if "init_from" in differing:
        runs = sweep.runs.values()
        scored = [[scored_episodes(sweep.dag, run, name) for name in run.shares] for run in runs]
        if any(each != scored[0] for each in scored):  # a start has seen episodes that other points score
            differing.add("datasets")
    stable = [point for point in points if not point["diverged"]]
    changed_by = {
        "score": ("rollout.env", "rollout.options", "rollout.score", "rollout.max_steps", "rollout.episodes"),
        "heldout_loss": (*CHANGE_THE_LOSS, "train.eval_samples"),
        "action_error": ("datasets",),
    }
    for metric, keys in changed_by.items():
        if (
            stable
            and all(point[metric] is not None for point in stable)
            and not any(key.startswith(keys) for key in differing)
        ):
            return metric, differing
    return None, differing


def _set_verdicts(points: Sequence[Entry], metric: str | None, scores: Mapping[str, Any]) -> None:
    """Set each point's verdict, by comparing it with the best point."""
    for point in points:
        point["verdict"] = "diverged" if point["diverged"] else None
    if metric is None:
        return
    stable = [point for point in points if not point["diverged"]]
    best = (max if metric == "score" else min)(stable, key=lambda point: point[metric])
    for point in stable:
        if point is best or len(point["runs"]) == 1:
            point["verdict"] = "best" if point is best else "noise unknown"
            continue
        own, bests = (np.array([run[metric] for run in each["runs"]]) for each in (point, best))
        if metric == "score":
            floor = spread_of_episodes(np.array(scores[point["name"]]), np.array(scores[best["name"]]))
        else:  # in logarithms, one seed that ends far worse does not hide the others
            (own, bests), floor = -np.log(np.maximum([own, bests], np.finfo(np.float32).tiny)), 0.0
        # Paired seeds can show a steady difference that is nothing beside the choice of a seed.
        floor = max(floor, _LEAST_FRACTION_OF_SPREAD * float(np.std(bests, ddof=1)))
        is_worse = is_beyond_noise(list(bests - own), len(stable) - 1, floor)
        point["verdict"] = "worse" if is_worse else "within noise"


def is_beyond_noise(shortfalls: Sequence[float], rivals: int, least_spread: float = 0) -> bool:
    """Test how much worse a point is than the best with each seed, by a paired one-sided t-test.

    The best was chosen from the same values, and any of the point's `rivals` could have been it. So the
    level is divided by their number, and a point as good as any is called worse at most 5% of the time.
    """
    seeds = len(shortfalls)
    spread = max(float(np.std(shortfalls, ddof=1)), least_spread)
    return bool(
        np.mean(shortfalls) > special.stdtrit(seeds - 1, 1 - ERROR_RATE / rivals) * spread / math.sqrt(seeds)
    )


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
    """Return a value as a CSV cell, quoted if a spreadsheet would take it for a formula."""
    is_formula = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{as_text(value)}" if is_formula else as_text(value)
