"""A rollout in words and pictures, for the terminal and for `rollout.html`."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from egopipe.report.page import data_uri, write_page
from egopipe.report.tables import provenance_rows

if TYPE_CHECKING:
    from egopipe.sim.simulator import Film

Result = Mapping[str, Any]

_SCORES = {"return": "the sum of its rewards", "max_reward": "its highest reward"}
_MOST_BARS = 500


def conclusion(result: Result) -> str:
    score = _with_interval(result["score"], result["score_interval"], "{:.3f}")
    opening = f"Over {len(result['episodes']):,} episode(s) of {result['env']}, the score is {score}"
    if result["success_rate"] is None:
        return f"{opening}. The environment reported no success or failure: name its key in rollout.success."
    rate = _with_interval(result["success_rate"], result["success_interval"], "{:.1%}")
    return f"{opening} and the success rate {rate}."


def protocol(result: Result) -> str:
    settings, episodes = result["settings"], result["episodes"]
    inputs = [f"{key} as the camera {camera}" for camera, key in settings["cameras"].items()]
    inputs += [f"{' + '.join(settings['state'])} as the state"] * bool(settings["state"])
    late = f", and its chunks arrive {settings['delay']} step(s) late" if settings["delay"] else ""
    if settings.get("chunking", "plain") != "plain":
        late += f", with {settings['chunking']} real-time chunking"
    return (
        f"Every {settings['execute']} step(s) the policy reads {' and '.join(inputs) or 'nothing'}{late}. An "
        f"episode has at most {settings['max_steps']} steps, and its score is {_SCORES[settings['score']]}. "
        f"The seeds are {episodes[0]['seed']} to {episodes[-1]['seed']}. The intervals hold for this one "
        "model: another training seed gives another."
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
    print(protocol(result) + " The training data is generated." * result["generated_data"])
    print(f"{result['summary']} {smoothness(result)}".rstrip())


def write_rollout_report(path: Path, result: Result, films: Mapping[int, "Film"]) -> None:
    by_seed = {episode["seed"]: episode for episode in result["episodes"]}
    players = [
        {
            "label": label,
            "episode": by_seed[seed],
            "uri": data_uri(films[seed].webp, "image/webp"),
            "replay": asdict(films[seed].outcome),
        }
        for label, seed in result["shown"].items()
        if seed in films
    ]
    write_page(
        path,
        "stages/rollout/report.html",
        title=f"Rollout of {result['name']}",
        generated=result["generated_data"],
        result=result,
        protocol=f"{protocol(result)} {smoothness(result)}",
        players=players,
        chart=_chart(result),
        settings=provenance_rows(result["settings"]),
        provenance=provenance_rows(result["provenance"]),
    )


def _chart(result: Result) -> dict[str, Any]:
    """A bar for each episode, from worst to best, in shares of the height. The page draws them itself."""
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
