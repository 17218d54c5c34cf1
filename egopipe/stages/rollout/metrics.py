"""A rollout's scores and success rates: overall, by task and by tier."""

import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from egopipe.base import console
from egopipe.config.rollout import RolloutSettings
from egopipe.sim.registry import suite_of
from egopipe.sim.wiring import EnvSpec
from egopipe.stages.rollout.episodes import Played
from egopipe.stages.rollout.intervals import CONFIDENCE, rate_interval, score_interval, weighted_rate


def metrics(played: Sequence[Played], env: EnvSpec, settings: RolloutSettings) -> dict[str, Any]:
    """Return the part of `rollout.json` that describes the outcomes."""
    is_reported = any(each.outcome.success is not None for each in played)
    if settings.success and not is_reported:
        console.warn(
            f"No step of {settings.env} had {settings.success!r} in its info, so there is no success rate. "
            "Either no episode succeeded, or rollout.success is misspelt."
        )

    def summary(episodes: Sequence[Played]) -> dict[str, Any]:
        scores = [each.outcome.score for each in episodes]
        successes = sum(bool(each.outcome.success) for each in episodes)
        return {
            "score": statistics.fmean(scores),
            "score_interval": score_interval(scores, None if settings.score else env.score_range),
            "success_rate": successes / len(episodes) if is_reported else None,
            "success_interval": rate_interval(successes, len(episodes)) if is_reported else None,
        }

    def entry(each: Played) -> dict[str, Any]:
        named = {} if each.task == settings.env else {"task": each.task}
        return named | asdict(each.outcome) | {"success": bool(each.outcome.success) if is_reported else None}

    tier_of = {task.name: task.tier for task in suite_of(settings).tasks}
    tasks, tiers = {}, {}
    for name, tier in tier_of.items():
        own = [each for each in played if each.task == name]
        failed = [each.outcome.seed for each in own if is_reported and not each.outcome.success]
        tasks[name] = {"tier": tier, "prompt": own[0].prompt, **summary(own), "failed_seeds": failed}
    sizes = Counter(tier for tier in tier_of.values() if tier)
    for tier, size in sizes.items():
        tiers[tier] = {"tasks": size, **summary([each for each in played if tier_of[each.task] == tier])}

    tier_mean, tier_mean_interval = None, None
    if tiers and is_reported:
        tiered = [(each.outcome, tier) for each in played if (tier := tier_of[each.task])]
        tier_mean, tier_mean_interval = weighted_rate(
            [bool(outcome.success) for outcome, _ in tiered], [1 / sizes[tier] for _, tier in tiered]
        )
    return {
        **summary(played),
        "tier_mean": tier_mean,
        "tier_mean_interval": tier_mean_interval,
        "confidence": CONFIDENCE,
        "tiers": tiers,
        "tasks": tasks,
        "episodes": [entry(each) for each in played],
    }
