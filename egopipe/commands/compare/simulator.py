"""Judge models by rollouts from the same starts, with the same noise."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from egopipe.base import console
from egopipe.base.errors import InputError
from egopipe.base.hashes import FileDigests
from egopipe.base.text import some
from egopipe.commands.compare.evidence import MARGIN, Candidate, Evidence, Measured
from egopipe.config.rollout import RolloutSettings
from egopipe.layout import SIM_SOURCE
from egopipe.plan.steps import Step
from egopipe.sim.registry import as_trained, options_in_effect, read_source, suite_names, suite_of
from egopipe.stages.compare.abtest.closed_loop import compare_starts
from egopipe.stages.rollout.command import section_of
from egopipe.stages.rollout.step import of_checkpoint
from egopipe.stages.train.origin import sources_of

# Not `rollout`'s seeds: a model may have been chosen for its luck there, or have learnt from those episodes.
FIRST_SEED = 900_000
ROLLOUTS = "rollouts"  # the folder, under --out, of each model's own result


def known_environments(candidates: Sequence[Candidate], robot: str | None) -> dict[str, Mapping[str, Any]]:
    """Return the simulators that the files name, each with the first `rollout` section that was set for it.

    Only installed suites count, so that no file decides which module is imported.
    """
    sections: list[Mapping[str, Any]] = [
        own for each in candidates if (own := each.content.provenance.get("rollout"))
    ]
    sources = [source for each in candidates for source in sources_of(each.content, robot)]
    sections += [{"env": read_source(each).env} for each in sources if each.startswith(SIM_SOURCE)]
    known: dict[str, Mapping[str, Any]] = {}
    for section in sections:
        if section["env"] in suite_names():
            known.setdefault(section["env"], section)
    return known


def shared_settings(
    candidates: Sequence[Candidate], flags: Mapping[str, Any], assignments: Sequence[str]
) -> RolloutSettings:
    """Return the one `rollout` section that all models play, with its tasks and options filled in."""
    known = known_environments(candidates, flags["robot"])
    if flags["env"] is None and len(known) != 1:
        found = f"several simulators: {', '.join(known)}" if known else "no simulator"
        raise InputError(f"The model files name {found}. Choose one with --env.")
    recorded = known.get(flags["env"] or next(iter(known)), {})
    settings = section_of(flags, assignments, {**recorded, "seed": FIRST_SEED})
    # Each rollout would fill these in from its own model, and the models would then face different tests.
    sources = [sources_of(each.content, settings.robot) for each in candidates]
    shared = settings.model_copy(update={"tasks": _shared_tasks(settings, sources)})
    for own in sorted(sources, key=lambda own: not any(each.startswith(SIM_SOURCE) for each in own)):
        shared = as_trained(shared, own)
    for each, own in zip(candidates, sources, strict=True):
        trained = options_in_effect(as_trained(settings, own))
        for key, value in shared.options.items():
            if trained.get(key) != value:
                console.warn(
                    f"All models play with {key}={value}, and {each.file} was trained otherwise, which may "
                    f"count against it. To choose, add --set options.{key}=VALUE."
                )
    return shared


def _shared_tasks(settings: RolloutSettings, sources: Sequence[Sequence[str]]) -> Any:
    """Return the chosen tasks, or else those that all `sim:` sources with a list of tasks demonstrated."""
    trained = [each for own in sources if (each := as_trained(settings, own)).tasks]
    if settings.tasks or not trained:
        return settings.tasks
    known = [[task.name for task in suite_of(each).tasks] for each in trained]
    if not (shared := tuple(name for name in known[0] if all(name in own for own in known))):
        raise InputError(
            f"The models were trained on different tasks of {settings.env}, and have none in common. Name "
            "some with --set tasks=[...]."
        )
    if others := sorted({name for own in known for name in own}.difference(shared)):
        console.warn(f"Not every model was trained on {some(others)}, so only the other tasks are played.")
    return shared


def in_simulator(
    candidates: Sequence[Candidate],
    settings: RolloutSettings,
    out: Path,
    device: str,
    threads: int | None,
    digests: FileDigests,
) -> Evidence:
    """Plan a rollout of each model. Each is kept by the model's hash, so adding a model plays only that."""
    steps: dict[str, Step] = {}
    for each in candidates:
        has_robot = settings.robot in each.content.robot_names or len(each.content.robots) > 1
        own = settings if has_robot else settings.model_copy(update={"robot": None})
        folder = out / ROLLOUTS / each.sha256[:12]
        steps.setdefault(each.sha256, of_checkpoint(each.file, own, folder, device, threads, digests))
    rollouts = [steps[each.sha256] for each in candidates]

    def inputs(_: FileDigests) -> dict[str, str]:
        pairs = zip(candidates, rollouts, strict=True)
        return {f"the rollout of {each.label}": step.output_digest() for each, step in pairs}

    return Evidence("simulator", {}, inputs, lambda: _measure(rollouts, settings, out), [*steps.values()])


def _measure(rollouts: Sequence[Step], settings: RolloutSettings, out: Path) -> Measured:
    results = [step.result() for step in rollouts]
    by_start = [{(each.get("task"), each["seed"]): each for each in own["episodes"]} for own in results]
    starts = list(by_start[0])
    if any(own.keys() != by_start[0].keys() for own in by_start):
        raise InputError(
            f"The models played different tasks of {settings.env}. Name them with --set tasks=[...]."
        )
    # Where no model ever succeeds, only the scores can tell them apart.
    is_rate = any(own["success_rate"] for own in results)
    metric, key, interval = (
        ("success_rate", "success", "success_interval") if is_rate else ("score", "score", "score_interval")
    )
    values = [[float(own[start][key] or 0) for start in starts] for own in by_start]
    models = []
    for step, result, own in zip(rollouts, results, values, strict=True):
        low, high = result[interval] or (None, None)
        models.append(
            {
                "value": statistics.fmean(own),
                "low": low,
                "high": high,
                "count": len(own),
                "score": result["score"],
                "page": step.artifact.paths[1].relative_to(out).as_posix(),
            }
        )
    tasks = len({task for task, _ in starts})

    def compare(a: int, b: int, confidence: float) -> dict[str, Any]:
        found = asdict(compare_starts(values[a], values[b], MARGIN, is_rate, confidence))
        needed = found.pop("seeds_needed")
        return found | {"episodes_needed": needed and -(-needed // tasks)}

    of_tasks = f" of {tasks} tasks" if tasks > 1 else ""
    return Measured(
        metric,
        f"in {settings.env}, over the same {len(starts):,} episodes{of_tasks}",
        models,
        compare,
        f"Every model plays the seeds {settings.seed} to {settings.seed + settings.episodes - 1}, and the "
        "differences are taken episode by episode.",
        {"rollout": settings.model_dump(mode="json")},
        [] if is_rate else ["No episode is reported as a success, so the scores are compared."],
    )
