"""Running a model file in its simulator, and writing `rollout.json` and `rollout.html`."""

import statistics
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from egopipe.base import console
from egopipe.base.errors import InputError
from egopipe.base.files import write_json
from egopipe.base.machine import provenance
from egopipe.config.rollout import RolloutSettings
from egopipe.plan.steps import Build
from egopipe.policy import Policy
from egopipe.policy.inference import policy_of
from egopipe.policy.model_file import identity, open_model
from egopipe.sim.simulator import Film, Outcome
from egopipe.sim.wiring import RENDER, EnvSpec, PolicySpec, Wiring, wire
from egopipe.sim.workers import Worker
from egopipe.stages.rollout.episodes import Played, jumps, on_each_worker, play
from egopipe.stages.rollout.intervals import CONFIDENCE, rate_interval, score_interval
from egopipe.stages.rollout.report import conclusion, write_rollout_report
from egopipe.stages.rollout.step import ROLLOUT_JSON, ROLLOUT_PAGE
from egopipe.stages.train.step import THE_MODEL

ROLLOUT_FORMAT_VERSION = 1


def run_rollout(
    build: Build, name: str, model: Path, settings: RolloutSettings, device: str, workers: Sequence[Worker]
) -> None:
    offer, *_ = [worker.receive() for worker in workers]
    trained = open_model(model, dataset=settings.robot)
    policy = policy_of(trained, device, settings.seed)
    if not trained.content.settings.model.has_fixed_shapes:
        settings = settings.model_copy(update={"batch": 1})
    wiring = wire(demand_of(policy), offer, settings)
    if offer.fps is None:
        console.warn(
            f"{settings.env} states no rate, so it is assumed to take the recordings' {wiring.fps:g} steps a "
            "second. State it in rollout.fps."
        )

    scores: list[float] = []
    with console.progress(f"rollout {name}", settings.episodes, "episodes") as advance:

        def when_over(outcome: Outcome) -> None:
            scores.append(outcome.score)
            advance(detail=f"score {statistics.fmean(scores):.3f}")

        played = play(policy, workers, wiring, settings, when_over)

    ranked = sorted(played, key=lambda each: (each.outcome.score, -each.outcome.steps))
    shown = {"best": ranked[-1], "typical": ranked[len(ranked) // 2], "worst": ranked[0]}
    result = {
        "format_version": ROLLOUT_FORMAT_VERSION,
        "name": name,
        "env": settings.env,
        **_figures([each.outcome for each in played], offer, settings),
        "jump": jumps(played, settings),
        "shown": {label: each.outcome.seed for label, each in shown.items()},
        "settings": settings.model_dump(mode="json") | asdict(wiring) | {"score": offer.score},
        "generated_data": policy.robot.generated,
        "provenance": provenance(["torch", "numpy"])
        | {
            "simulator": dict(offer.packages),
            "fingerprint": build.fingerprint,
            **identity(trained.content.provenance, build.recipe.inputs[THE_MODEL]),
            "device": str(policy.device),
        },
    }
    result["summary"] = conclusion(result)
    write_rollout_report(
        build.work / ROLLOUT_PAGE, result, _films(list(shown.values()), workers, offer, wiring)
    )
    write_json(build.work / ROLLOUT_JSON, result)


def demand_of(policy: Policy) -> PolicySpec:
    robot = policy.robot
    return PolicySpec(
        dataset=robot.name,
        cameras={camera: robot.cameras[camera] for camera in policy.cameras},
        state_dim=robot.state_dim,
        action_dim=robot.action_dim,
        fps=robot.rate,
        actions=robot.actions,
        needs_prompt=policy.default_prompt is None,
        max_delay=policy.max_delay,
        intake=robot.intake or {},
    )


def _figures(outcomes: Sequence[Outcome], offer: EnvSpec, settings: RolloutSettings) -> dict[str, Any]:
    scores, successes = [each.score for each in outcomes], sum(bool(each.success) for each in outcomes)
    is_reported = any(each.success is not None for each in outcomes)
    if settings.success and not is_reported:
        console.warn(
            f"No step of {settings.env} had {settings.success!r} in its info, so there is no success rate. "
            "Either no episode succeeded, or rollout.success is misspelt."
        )
    return {
        "score": statistics.fmean(scores),
        "score_interval": score_interval(scores, None if settings.score else offer.score_range),
        "success_rate": successes / len(outcomes) if is_reported else None,
        "success_interval": rate_interval(successes, len(outcomes)) if is_reported else None,
        "confidence": CONFIDENCE,
        "episodes": [
            asdict(each) | {"success": bool(each.success) if is_reported else None} for each in outcomes
        ],
    }


def _films(
    shown: Sequence[Played], workers: Sequence[Worker], offer: EnvSpec, wiring: Wiring
) -> dict[int, Film]:
    """Film each episode by its seed, unless the environment has no picture."""
    key = RENDER if offer.renders else next(iter(wiring.cameras.values()), None)
    if key is None:
        return {}
    longest_first = sorted(
        {each.outcome.seed: each for each in shown}.values(), key=lambda each: -len(each.actions)
    )
    waiting, films = iter(longest_first), {}

    def film(worker: Worker, _: None) -> None:
        for each in waiting:
            films[each.outcome.seed] = worker.call("film", each.outcome.seed, each.actions, key, wiring.fps)

    try:
        on_each_worker(workers, film, [None] * len(workers))
    except InputError as error:  # a policy that reads no picture is still worth its figures
        console.warn(f"The page plays no episodes. {error}")
        return {}
    return films
