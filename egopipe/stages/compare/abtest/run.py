"""Compare an A/B test's finished trials, and write `result.json`, `seeds.csv` and `report.html`."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import pandas as pd

from egopipe.base.errors import EgopipeError, InputError
from egopipe.base.files import write_json, write_text
from egopipe.plan.steps import Build, ensure
from egopipe.stages.compare.abtest.arms import ARMS
from egopipe.stages.compare.abtest.closed_loop import compare_episodes
from egopipe.stages.compare.abtest.paired import CONFIDENCE, Comparison, compare_seeds
from egopipe.stages.compare.abtest.report import write_comparison_report
from egopipe.stages.compare.abtest.rollouts import compare_rollouts, read_rollouts
from egopipe.stages.compare.abtest.summary import conclusion
from egopipe.stages.compare.abtest.trials import AbTest
from egopipe.stages.train.leaks import scored_episodes

if TYPE_CHECKING:
    from egopipe.stages.compare.abtest.action_error import SharedEpisodes

RESULT_FORMAT_VERSION = 1

Trial = tuple[str, int]
Values = dict[Trial, float | None]  # a metric of each trial; None for a trial that diverged


def compare(test: AbTest, build: Build) -> None:
    outcomes = {trial: test.trial(*trial).result() for trial in test.trials}
    measured = test.dag.step("measure", test.name).result()
    losses: Values = {trial: _final_loss(outcome) for trial, outcome in outcomes.items()}
    action_error = simulation = None
    if test.settings.metric:
        values, comparison, simulation = _by_rollouts(test, test.settings.metric, outcomes)
    else:
        values, action_error = _action_errors(test, losses) if _loss_changers(test) else (losses, None)
        a, b = ([values[arm, seed] for seed in test.seeds] for arm in ARMS)
        comparison = compare_seeds(a, b, test.settings.margin)
    table = _seeds_table(test, values, losses, outcomes)
    result = {
        "format_version": RESULT_FORMAT_VERSION,
        "name": test.name,
        "run": test.settings.run,
        "differences": {
            key: dict(zip(ARMS, pair, strict=True)) for key, pair in test.arms.differences.items()
        },
        "settings_of_a": test.training("a").recipe.settings,
        **asdict(comparison),
        "metric": test.settings.metric or ("action_error" if action_error else "heldout_loss"),
        "simulation": simulation,
        "action_error": action_error,
        "margin": test.settings.margin,
        "confidence": CONFIDENCE,
        "seeds": table.astype(object).where(table.notna(), None).to_dict("records"),
        "max_step_ratio": test.settings.max_step_ratio,
        **{key: measured[key] for key in ("step_time", "numerics", "augmentation", "generated_data")},
        "rollouts": compare_rollouts(read_rollouts(test.rollouts_file)) if test.rollouts_file else None,
        "provenance": measured["provenance"] | {"fingerprint": build.fingerprint},
    }
    result |= {"summary": conclusion(result), "regressions": list(regressions(result))}
    curves = {trial: outcome["heldout_loss"] for trial, outcome in outcomes.items()}
    result_file, page, seeds_file = build.outputs
    write_comparison_report(page, result, curves)
    if result["augmentation"]:
        for entry in result["augmentation"]["tests"]:
            del entry["percentiles"]  # only the page needs them, and measurements.json keeps them
    write_json(result_file, result)
    write_text(seeds_file, table.to_csv(index=False, lineterminator="\n"))


def _loss_changers(test: AbTest) -> list[str]:
    """Return the differences that make the arms' held-out losses incomparable."""
    if test.arms.loss_changers:
        return test.arms.loss_changers
    a, b = ([scored_episodes(test.dag, run, name) for name in run.shares] for run in test.arms.runs.values())
    return [] if a == b else ["init_from"]  # one arm's start has seen episodes that the other scores


def _final_loss(outcome: Mapping[str, Any]) -> float | None:
    """Return the last held-out loss, or None if the run diverged or held out no episodes."""
    curve = outcome["heldout_loss"]
    return curve[-1][1] if curve and outcome["diverged_at_step"] is None else None


def _by_rollouts(
    test: AbTest, metric: str, outcomes: Mapping[Trial, Any]
) -> tuple[Values, Comparison, dict[str, Any]]:
    """Return each trial's `metric`, the verdict on it, and a summary of both success rate and score."""
    settings = test.arms.runs["a"].rollout
    assert settings
    simulation: dict[str, Any] = {"env": settings.env, "episodes": settings.episodes, "seed": settings.seed}
    played = {trial: outcome["episodes"] for trial, outcome in outcomes.items()}
    tasks = _success_by_task(played)
    if len(tasks) > 1:
        simulation["tasks"] = tasks
        played = _in_shared_tasks(test, played, tasks)
    compared: dict[str, tuple[Values, Comparison]] = {}
    for name, key in (("success_rate", "success"), ("score", "score")):
        # Some environments report success only when it happens, so a trial without any has only None.
        if (
            key == "success"
            and all(own[0][key] is None for own in played.values() if own)
            and any(played.values())
        ):
            simulation[name] = None
            continue
        episodes = {trial: own and [float(each[key] or 0) for each in own] for trial, own in played.items()}
        values = {trial: statistics.fmean(own) if own else None for trial, own in episodes.items()}
        a, b = ([episodes[arm, seed] for seed in test.seeds] for arm in ARMS)
        comparison = compare_episodes(a, b, test.settings.margin, is_rate=key == "success")
        compared[name] = values, comparison
        by_arm = {arm: [values[arm, seed] for seed in test.seeds] for arm in ARMS}
        simulation[name] = by_arm | {"difference": asdict(comparison)["difference"]}
    if metric not in compared:
        raise InputError(
            f"{settings.env} reported no success or failure. Name the key of its info in rollout.success, or "
            f"set abtests.{test.name}.metric to score. The trainings are kept."
        )
    return *compared[metric], simulation


def _success_by_task(played: Mapping[Trial, Any]) -> dict[str, dict[str, float]]:
    """Return, for each task, the success rate over all seeds of each arm that played it."""
    tasks: dict[str, dict[str, list[bool]]] = {}
    for (arm, _), episodes in played.items():
        for each in episodes or ():
            tasks.setdefault(each.get("task", ""), {}).setdefault(arm, []).append(bool(each["success"]))
    return {task: {arm: statistics.fmean(own) for arm, own in arms.items()} for task, arms in tasks.items()}


def _in_shared_tasks(
    test: AbTest, played: Mapping[Trial, Any], tasks: Mapping[str, Mapping[str, float]]
) -> dict[Trial, Any]:
    """Leave out the tasks that only one arm played, since its data alone had them."""
    arms = {arm for (arm, _), episodes in played.items() if episodes}
    if not (shared := [task for task, rates in tasks.items() if rates.keys() == arms]):
        raise InputError(
            f"The arms of {test.name} were trained on different tasks, and have none in common to compare. "
            "List some in rollout.tasks. The trainings are kept."
        )
    # Episodes are paired by their places in the lists, and each arm plays its tasks in the suite's order.
    return {trial: own and [each for each in own if each["task"] in shared] for trial, own in played.items()}


def _seeds_table(test: AbTest, values: Values, losses: Values, outcomes: Mapping[Trial, Any]) -> pd.DataFrame:
    """Return a row for each seed. The columns `a` and `b` hold the metric that decides the verdict."""
    table = pd.DataFrame({"seed": test.seeds})
    for arm in ARMS:
        table[arm] = pd.Series([values[arm, seed] for seed in test.seeds], dtype=float)
    table["difference"] = table["b"] - table["a"]
    for arm in ARMS:
        table[f"{arm}_heldout_loss"] = pd.Series([losses[arm, seed] for seed in test.seeds], dtype=float)
    for arm in ARMS:
        steps = [outcomes[arm, seed]["diverged_at_step"] for seed in test.seeds]
        table[f"{arm}_diverged_at_step"] = pd.Series(steps, dtype="Int64")
    return table


def _action_errors(test: AbTest, losses: Values) -> tuple[Values, dict[str, Any]]:
    """Return each trial's action error, and the episodes it was measured on. Only this path imports torch."""
    from egopipe.stages.compare.abtest.action_error import shared_episodes
    from egopipe.stages.train.run import training_sets, use_threads

    use_threads(test.dag.threads)
    shared = shared_episodes(*(training_sets(test.dag, test.run_name(arm)) for arm in ARMS))
    scores = {
        trial: None if loss is None else _errors_of(test, *trial, shared) for trial, loss in losses.items()
    }
    taken_on = [
        {"dataset": each.sets["a"].robot.name, "episodes": each.episode_ids, "frames": each.frames}
        for each in shared
    ]
    hold_still = next((score[1] for score in scores.values() if score), None)
    errors = {trial: score[0] if score else None for trial, score in scores.items()}
    return errors, {"because": _loss_changers(test), "taken_on": taken_on, "hold_still": hold_still}


def _errors_of(
    test: AbTest, arm: str, seed: int, shared: Sequence["SharedEpisodes"]
) -> tuple[float, float] | None:
    """Return the error of one trial's policy, and that of holding still."""
    from egopipe.stages.evaluate.run import trained_policy

    run, settings = test.run_name(arm, seed), test.arms.runs[arm]
    ensure(test.training(arm, seed))  # it trains again if the model was deleted after its trial
    try:
        errors = [
            each.errors(arm, trained_policy(test.dag, run, each.sets[arm].robot.name), settings)
            for each in shared
        ]
    except InputError:
        raise
    except EgopipeError:  # the policy's actions are not finite, which counts as diverged
        return None
    policy, hold_still = map(statistics.fmean, zip(*errors, strict=True))
    return policy, hold_still


def regressions(result: Mapping[str, Any]) -> Iterator[str]:
    """Yield the findings that fail `--check`. An inconclusive test passes, as do intended differences."""
    diverged = {arm: sum(row[arm] is None for row in result["seeds"]) for arm in "ab"}
    if diverged["b"] > diverged["a"]:
        yield f"b diverged with {diverged['b']} of {len(result['seeds'])} seeds, and a with {diverged['a']}"
    elif result["verdict"] == "worse":
        yield "b is worse than a"
    if (numerics := result["numerics"]) and not numerics["agrees"]:
        yield "the arms should compute the same step, and do not"
    if (augmentation := result["augmentation"]) and augmentation["should_match"] and augmentation["differs"]:
        yield "the arms should augment alike, and do not"
    if (rollouts := result["rollouts"]) and rollouts["verdict"] == "worse":
        yield "b succeeds less often on the robot"
    limit, ratio = result["max_step_ratio"], result["step_time"]["ratio"]
    if limit is not None and ratio["low"] > limit:
        yield f"b's step takes {ratio['mean']:.2f} times as long as a's, and max_step_ratio is {limit:g}"
