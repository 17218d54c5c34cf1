"""Evaluate a model on episodes that it has not seen, and write `eval.json` and `eval.html`."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from egopipe.base import console
from egopipe.base.devices import usable_device
from egopipe.base.errors import InputError
from egopipe.base.files import write_json
from egopipe.base.machine import provenance
from egopipe.base.text import some
from egopipe.config.runs import EvaluateSettings, RunConfig
from egopipe.layout import MODEL
from egopipe.plan.dag import Dag
from egopipe.plan.steps import Build
from egopipe.policy import Policy, load_policy
from egopipe.policy.inference import policy_of
from egopipe.policy.model_file import choose_from, identity, read_model_file, read_provenance
from egopipe.stages.convert.run import converted_store
from egopipe.stages.convert.split import split_of
from egopipe.stages.evaluate.other_data import as_test_set
from egopipe.stages.evaluate.reliance import reliance
from egopipe.stages.evaluate.report import conclusion, write_evaluation_report
from egopipe.stages.evaluate.scores import Motion, motion, score
from egopipe.stages.train.run import training_sets, use_threads
from egopipe.stages.train.step import THE_MODEL
from egopipe.training.datasets import TrainingSet
from egopipe.training.world import World, choose_device

EVAL_FORMAT_VERSION = 1


def trained_policy(dag: Dag, run: str, dataset: str) -> Policy:
    """Load a run's trained model, to act as one of its datasets."""
    device = choose_device(dag.run(run).train.device)
    return load_policy(dag.step("train", run).output(MODEL), dataset=dataset, device=str(device))


def run_evaluation(dag: Dag, run: str, build: Build) -> None:
    """Evaluate a run's model on the held-out episodes of each of its datasets."""
    use_threads(dag.threads_of(run))
    settings, sets = dag.run(run), [each for each in training_sets(dag, run) if not each.pupil]
    if not any(dataset.held_out_ids for dataset in sets):
        raise InputError(
            f"The only held-out episodes of {run} are attempts, and resembling those is no merit. Name "
            "unseen demonstrations in episodes.holdout, or judge the model with `rollout` or `compare`."
        )
    scores, motions = {}, {}
    for dataset in sets:
        name = dataset.robot.name
        if not dataset.held_out_ids:
            console.warn(f"No episode of {name} is held out, so the policy is not evaluated on it.")
            continue
        if repeats := split_of(dag, name).repeats(dataset.held_out_ids):
            console.notice(f"{name}: twins are scored once, which leaves out {some(sorted(repeats))}.")
            dataset = replace(dataset, held_out_ids=set(dataset.held_out_ids) - repeats)
        policy = trained_policy(dag, run, name)
        # Use the model's own statistics, since a file that the run names may have changed by now.
        dataset = replace(
            dataset, robot=replace(dataset.robot, stats=policy.robot.stats, actions=policy.robot.actions)
        )
        scores[name], motions[name] = _measure(policy, dataset, settings)
        del policy  # two copies of a large model may not fit the device
    about = {
        "run": run,
        "generated_data": any(dataset.robot.generated for dataset in sets),
        "not_evaluated": [dataset.robot.name for dataset in sets if not dataset.held_out_ids],
    }
    _write(build, dag.step("train", run).output(MODEL), settings, about, scores, motions)


def evaluate_file(
    dag: Dag,
    file: Path,
    robots: Mapping[str, str | None],
    own: EvaluateSettings,
    ema: bool | None,
    device: str,
    build: Build,
) -> None:
    """Evaluate a model file on any datasets. It keeps its own statistics and action settings."""
    use_threads(dag.threads)
    content, scores, motions, generated = read_model_file(file), {}, {}, False
    settings = content.settings.model_copy(
        update={"evaluate": own, "train": content.settings.train.model_copy(update={"device": device})}
    )
    for name, robot in robots.items():
        trained = choose_from(
            file, content, robot or (name if name in content.settings.datasets else None), ema
        )
        policy, store = policy_of(trained, str(usable_device(device)), seed=0), converted_store(dag, name)
        dataset, facts = as_test_set(trained, policy.cameras, dag, name, store)
        entry, motions[name] = _measure(policy, dataset, settings)
        scores[name] = entry | facts
        generated |= store.manifest.generated or trained.robot.generated
        del policy
    about = {"run": str(file), "generated_data": generated, "not_evaluated": []}
    _write(build, file, settings, about, scores, motions)


def _measure(policy: Policy, dataset: TrainingSet, run: RunConfig) -> tuple[dict[str, Any], Motion]:
    """Return a dataset's entry in `eval.json`, and the motion that the page plots."""
    entry = score(policy, dataset, run)
    entry["reliance"] = reliance(policy, dataset, run)
    return entry, motion(policy, dataset, run, entry["episodes"][0])


def _write(
    build: Build,
    model: Path,
    settings: RunConfig,
    about: Mapping[str, Any],
    scores: Mapping[str, Any],
    motions: Mapping[str, Motion],
) -> None:
    result = {
        "format_version": EVAL_FORMAT_VERSION,
        **about,
        "summary": " ".join(conclusion(name, entry) for name, entry in scores.items()),
        **{
            key: all(entry[key] for entry in scores.values())
            for key in ("beats_hold_still", "beats_mean_action")
        },
        "datasets": scores,
        "provenance": provenance(["torch", "numpy"])
        | {
            "fingerprint": build.fingerprint,
            **identity(read_provenance(model), build.recipe.inputs[THE_MODEL]),
            "seed": settings.evaluate.seed,
            "device": World(usable_device(settings.train.device)).device_name,
        },
    }
    result_file, page = build.outputs
    write_json(result_file, result)
    write_evaluation_report(page, result, motions)
