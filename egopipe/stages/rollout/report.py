"""A rollout as text and as a page, for the terminal and for `rollout.html`."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from egopipe.base.text import counted
from egopipe.report.page import data_uri, write_page
from egopipe.report.tables import Terminal, print_rows, provenance_rows
from egopipe.stages.rollout.verdict import verdict

if TYPE_CHECKING:
    from egopipe.sim.simulator import Video

Result = Mapping[str, Any]

_SCORES = {"return": "the sum of its rewards", "max_reward": "its highest reward"}
_MOST_BARS = 500


def conclusion(result: Result) -> str:
    score = _with_interval(result["score"], result["score_interval"], "{:.3f}")
    played = result["env"]
    if _is_suite(result):
        played = f"{len(result['tasks'])} tasks of {played}"
    opening = f"Over {counted(len(result['episodes']), 'episode')} of {played}, the score is {score}"
    if result["success_rate"] is None:
        return f"{opening}. The environment reported no success or failure: name its key in rollout.success."
    rate = _with_interval(result["success_rate"], result["success_interval"], "{:.1%}")
    text = f"{opening} and the success rate {rate}."
    if len(result["tiers"]) > 1:
        mean = _with_interval(result["tier_mean"], result["tier_mean_interval"], "{:.1%}")
        text += f" The mean of its {len(result['tiers'])} tiers is {mean}."
    return text


def protocol(result: Result) -> str:
    settings, episodes = result["settings"], result["episodes"]
    inputs = [
        f"the camera {camera}" if key == camera else f"{key} as the camera {camera}"
        for camera, key in settings["cameras"].items()
    ]
    if settings["state"]:
        inputs.append(f"{' + '.join(settings['state'])} as the state")
    late = f", and its chunks arrive {counted(settings['delay'], 'step')} late" if settings["delay"] else ""
    if settings.get("chunking", "plain") != "plain":
        late += f", with {settings['chunking']} real-time chunking"
    return (
        f"Every {counted(settings['execute'], 'step')} the policy reads {' and '.join(inputs) or 'nothing'}"
        f"{late}. An episode has at most {settings['max_steps']} steps, and its score is "
        f"{_SCORES[settings['score']]}. The seeds are {episodes[0]['seed']} to {episodes[-1]['seed']}. The "
        "intervals hold for this one model: another training seed gives another."
    )


def smoothness(result: Result) -> str:
    jump = result.get("jump", {})
    if jump.get("at_switch") is None or jump.get("within_chunks") is None:
        return ""
    return (
        f"The action moves by {jump['at_switch']:.3g} a step where chunks change, and by "
        f"{jump['within_chunks']:.3g} within them."
    )


def print_rollout(result: Result) -> None:
    print(protocol(result) + (" The training data is generated." if result["generated_data"] else ""))
    for title, rows in _tables(result).items():
        print_rows(Terminal(), title, rows)
    print(f"{result['summary']} {smoothness(result)}".rstrip())


def write_rollout_report(path: Path, result: Result, videos: Mapping[str, "Video"]) -> None:
    """Write the page. `videos` has the labels of `result["shown"]`, which for a suite are its tasks."""
    is_suite = _is_suite(result)
    episodes = {(each["task"] if is_suite else None, each["seed"]): each for each in result["episodes"]}
    labels_of: dict[tuple[str | None, int], list[str]] = {}  # one episode may be both best and worst
    for label, seed in result["shown"].items():
        if label in videos:
            labels_of.setdefault((label if is_suite else None, seed), []).append(label)
    players = [
        {
            "label": " and ".join(labels),
            "episode": episodes[key],
            "uri": data_uri(videos[labels[0]].webm, "video/webm"),
            "replay": asdict(videos[labels[0]].outcome),
        }
        for key, labels in labels_of.items()
    ]
    if is_suite:
        ranked = _ranked_tasks(result)
        players.sort(key=lambda each: ranked.index(each["label"]))
    write_page(
        path,
        "stages/rollout/report.html",
        title=f"Rollout of {result['name']}",
        generated=result["generated_data"],
        result=result,
        headline=verdict(result),
        protocol=f"{protocol(result)} {smoothness(result)}",
        players=players,
        is_suite=is_suite,
        tables=_tables(result),
        chart=_chart(result),
        settings=provenance_rows(result["settings"]),
        provenance=provenance_rows(result["provenance"]),
    )


def _is_suite(result: Result) -> bool:
    return len(result.get("tasks", ())) > 1  # a result of release 0.2 has no such key


def _ranked_tasks(result: Result) -> list[str]:
    """Return the names of a suite's tasks, from worst to best."""
    tasks = result["tasks"]
    return sorted(tasks, key=lambda name: (tasks[name]["success_rate"] or 0, tasks[name]["score"]))


def _tables(result: Result) -> dict[str, list[list[str]]]:
    """Return a suite's tables, each with its heading row: the tasks from worst to best, and the tiers."""
    if not _is_suite(result):
        return {}

    def cells(own: Result) -> list[str]:
        if own["success_rate"] is None:
            return ["", "", f"{own['score']:.3f}"]
        low, high = own["success_interval"]
        return [f"{own['success_rate']:.0%}", f"{low:.0%} to {high:.0%}", f"{own['score']:.3f}"]

    headings = ["success", "95% interval", "score"]
    ranked = {name: result["tasks"][name] for name in _ranked_tasks(result)}
    tasks = [[name, own["tier"] or "", *cells(own)] for name, own in ranked.items()]
    tables = {"By task": [["task", "tier", *headings], *tasks]}
    if tiers := [[name, str(own["tasks"]), *cells(own)] for name, own in result["tiers"].items()]:
        tables["By tier"] = [["tier", "tasks", *headings], *tiers]
    return tables


def _chart(result: Result) -> dict[str, Any]:
    """Return a bar for each episode, from worst to best, in fractions of the chart's height."""
    ranked = sorted(result["episodes"], key=lambda episode: (episode["score"], bool(episode["success"])))
    low, high = min(0, ranked[0]["score"]), max(0, ranked[-1]["score"])
    span, count = high - low or 1, min(len(ranked), _MOST_BARS)
    picked = [ranked[place * (len(ranked) - 1) // max(1, count - 1)] for place in range(count)]
    bars = [
        {**each, "top": (high - max(0, each["score"])) / span, "height": abs(each["score"]) / span}
        for each in picked
    ]
    return {"low": low, "high": high, "bars": bars}


def _with_interval(value: float, interval: list[float] | None, form: str) -> str:
    reach = f" (95% interval {' to '.join(map(form.format, interval))})" if interval else ""
    return form.format(value) + reach
