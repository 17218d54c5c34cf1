"""Print an evaluation, and write `eval.html`. Results of 0.1 and 0.2 lack the groups, tasks and reliance."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from rich.text import Text

from egopipe.base.text import counted
from egopipe.report.page import Chart, chart_of, new_figure, write_page
from egopipe.report.tables import Rows, Terminal, print_rows, provenance_rows

if TYPE_CHECKING:
    from egopipe.stages.evaluate.scores import Motion

ACTORS = {"policy": "policy", "hold_still": "hold still", "mean_action": "mean action"}
CAVEAT = (
    "Action error is not task success: a policy may reach the goal by another path, or drift off this one."
)
_IF_IGNORED = {
    "images": "It will miss objects that are placed anew. Train longer, crop closer with `images.crop`, or "
    "give it less of the state.",
    "instruction": "It will not do another task when told to. Train longer, or record tasks in one scene.",
}


def conclusion(dataset: str, entry: Mapping[str, Any]) -> str:
    """Say whether the policy beats the baselines."""
    policy, still, mean = (entry["errors"][actor]["mean"] for actor in ACTORS)
    finding = {
        (True, True): "beats both baselines",
        (True, False): "beats holding still, but does not beat the mean action",
        (False, True): "does not beat holding still",
        (False, False): "does not beat holding still, nor the mean action",
    }[entry["beats_hold_still"], entry["beats_mean_action"]]
    return (
        f"On {dataset} the policy {finding}: its mean error is {policy:.3g}, against {still:.3g} for holding "
        f"still and {mean:.3g} for the mean action."
    )


def coverage(entry: Mapping[str, Any]) -> str:
    """Say what the errors were measured on."""
    policy, still = (entry["errors"][actor]["per_episode"] for actor in ("policy", "hold_still"))
    wins = sum(ours < theirs for ours, theirs in zip(policy, still, strict=True))
    episodes = counted(len(policy), f"{entry.get('episodes_are', 'held-out')} episode")
    return (
        f"Mean absolute error in the units of the recordings, over {entry['chunks']:,} chunks from "
        f"{episodes}. The policy beats holding still in {wins} of {len(policy)}."
    )


def warnings_of(entry: Mapping[str, Any]) -> list[str]:
    """Return the warnings about one dataset's result: seen episodes, and inputs that the policy ignores."""
    found = [entry["warning"]] if entry.get("warning") else []
    for key, swap in entry.get("reliance", {}).items():
        if swap["ignored"] and key in _IF_IGNORED:
            found.append(
                f"The policy ignores its {key}: with another sample's, its error is {swap['ratio']:.2f} "
                f"times as large. {_IF_IGNORED[key]}"
            )
    return found


def tables_of(entry: Mapping[str, Any]) -> dict[str, Rows]:
    """Return one dataset's tables by their titles, without those that would say nothing."""
    errors = [entry["errors"][actor] for actor in ACTORS]
    by_joint = [*zip(*(each["per_joint"] for each in errors), strict=True), [each["mean"] for each in errors]]
    tables = {"Error by joint": _error_rows("joint", zip([*entry["joints"], "all"], by_joint, strict=True))}
    if len(groups := entry.get("groups", ())) > 1:
        by_group = ((group, [each["per_group"][group] for each in errors]) for group in groups)
        tables["Error by group of joints"] = _error_rows("group", by_group)
    if len(tasks := errors[0].get("per_task", ())) > 1:
        rows = [["task", *groups]]
        for task in tasks:
            policy, still = (each["per_task"][task]["per_group"] for each in errors[:2])
            rows.append([task, *(f"{policy[group]:.3g} ({still[group]:.3g})" for group in groups)])
        tables["Error by task, with that of holding still in brackets"] = rows
    if swaps := entry.get("reliance"):
        rows = [["swapped", "error before", "error after", "ratio", "used"]]
        for key, swap in swaps.items():
            cells = (f"{swap[name]:.3g}" for name in ("error", "swapped_error", "ratio"))
            rows.append([key, *cells, "no" if swap["ignored"] else "yes"])
        tables["Error when an input comes from another sample"] = rows
    return tables


def _error_rows(heading: str, named_errors: Iterable[tuple[str, Sequence[float]]]) -> Rows:
    rows = [[heading, *ACTORS.values(), "beats holding still"]]
    for name, (policy, still, mean) in named_errors:
        beats = "yes" if policy < still else "no"
        rows.append([name, *(f"{error:.3g}" for error in (policy, still, mean)), beats])
    return rows


def print_evaluation(result: Mapping[str, Any]) -> None:
    """Print each dataset's tables, warnings and conclusion."""
    console = Terminal()
    for name, entry in result["datasets"].items():
        console.print(Text(f"{result['run']} on {name}", "bold"), soft_wrap=True)
        for title, rows in tables_of(entry).items():
            print_rows(console, title, rows)
        console.print(Text(coverage(entry)), soft_wrap=True)
        for warning in warnings_of(entry):
            console.print(Text(f"Warning: {warning}", "bold yellow"), soft_wrap=True)
        passes = entry["beats_hold_still"] and entry["beats_mean_action"]
        console.print(Text(conclusion(name, entry), "bold green" if passes else "bold red"), soft_wrap=True)
    generated = " The data is generated." if result["generated_data"] else ""
    console.print(Text(CAVEAT + generated), soft_wrap=True)


_COLOURS = {"policy": "#2f6fbd", "hold_still": "#d9730d", "mean_action": "#8a94a3"}
_PANELS_IN_A_ROW, _MOST_PANELS = 4, 32


def write_evaluation_report(path: Path, result: Mapping[str, Any], motions: Mapping[str, "Motion"]) -> None:
    sections = [
        {
            "name": name,
            "entry": entry,
            "conclusion": conclusion(name, entry),
            "coverage": coverage(entry),
            "warnings": warnings_of(entry),
            "tables": tables_of(entry),
            "error_plots": _error_plots(entry),
            "motion": motions[name],
            "motion_plots": _motion_plots(motions[name]),
        }
        for name, entry in result["datasets"].items()
    ]
    write_page(
        path,
        "stages/evaluate/report.html",
        title=f"Evaluation of {result['run']}",
        generated=result["generated_data"],
        sections=sections,
        made=result["provenance"],
        actors=ACTORS,
        caveat=CAVEAT,
        most_panels=_MOST_PANELS,
        not_evaluated=result["not_evaluated"],
        provenance=provenance_rows(result["provenance"]),
    )


def _error_plots(entry: Mapping[str, Any]) -> Chart:
    places = np.arange(len(entry["joints"]))
    with new_figure(10, min(12, max(3.2, 0.22 * len(places)))) as figure:
        by_step, by_joint = figure.subplots(1, 2)
        for number, (actor, label) in enumerate(ACTORS.items()):
            errors, colour = entry["errors"][actor], _COLOURS[actor]
            per_step = np.array(errors["per_step"], float)  # null, for a step past every episode, becomes NaN
            by_step.plot(entry["seconds_ahead"], per_step, ".-", markersize=3, color=colour, label=label)
            by_joint.barh(places + 0.28 * (number - 1), errors["per_joint"], height=0.28, color=colour)
        by_step.set(title="Error by step of the chunk", xlabel="seconds ahead", ylim=0)
        by_step.legend()
        by_joint.set(title="Error by joint", xlabel="units of the recordings")
        by_joint.set_yticks(places, [_short(name) for name in entry["joints"]])
        by_joint.invert_yaxis()
        return chart_of(figure)


def _motion_plots(motion: "Motion") -> Chart:
    names, chunks = motion.names[:_MOST_PANELS], motion.chunks
    columns = min(_PANELS_IN_A_ROW, len(names))
    rows = -(-len(names) // columns)
    seconds = np.where(chunks.valid, motion.seconds, np.nan).T
    with new_figure(10, 1 + 1.5 * rows) as figure:
        for joint, name in enumerate(names):
            axes = figure.add_subplot(rows, columns, joint + 1)
            recorded, predicted = chunks.recorded[..., joint].T, chunks.predicted[..., joint].T
            shown = axes.plot(seconds, recorded, color="#1d2430", linewidth=1.6)[:1]
            shown += axes.plot(seconds, predicted, color=_COLOURS["policy"], linewidth=0.8, alpha=0.85)[:1]
            axes.plot(seconds[0], predicted[0], "o", color=_COLOURS["policy"], markersize=2.5)
            axes.set_title(_short(name), fontsize=9)
        figure.legend(shown, ["recorded", "predicted"], loc="outside upper right", ncols=2)
        figure.supxlabel("seconds into the episode", fontsize=9)
        return chart_of(figure)


def _short(name: str) -> str:
    return name if len(name) <= 30 else f"{name[:14]}…{name[-15:]}"
