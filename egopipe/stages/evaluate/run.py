"""Sampling a run's model on its held-out episodes, and writing `eval.json` and `eval.html`."""

from dataclasses import replace

from egopipe.base import console
from egopipe.base.files import write_json
from egopipe.base.machine import provenance
from egopipe.layout import MODEL
from egopipe.plan.steps import Build
from egopipe.policy import Policy, load_policy
from egopipe.stages.dag import Dag
from egopipe.stages.evaluate.report import conclusion, write_evaluation_report
from egopipe.stages.evaluate.scores import motion, score
from egopipe.stages.evaluate.step import EVAL_JSON, EVAL_PAGE
from egopipe.stages.train.run import training_sets, use_threads
from egopipe.training.world import World, choose_device

EVAL_FORMAT_VERSION = 1


def trained_policy(dag: Dag, run: str, dataset: str) -> Policy:
    device = choose_device(dag.run(run).train.device)
    return load_policy(dag.step("train", run).output(MODEL), dataset=dataset, device=str(device))


def run_evaluation(dag: Dag, run: str, build: Build) -> None:
    use_threads(dag.threads)
    settings, sets = dag.run(run), training_sets(dag, run)
    scores, motions = {}, {}
    for dataset in sets:
        name = dataset.robot.name
        if not dataset.held_out_ids:
            console.warn(f"No episode of {name} is held out, so the policy is not evaluated on it.")
            continue
        policy = trained_policy(dag, run, name)
        # The model's own statistics, as a file that the run names may have changed since it was trained.
        dataset = replace(dataset, robot=replace(dataset.robot, stats=policy.robot.stats))
        scores[name] = score(policy, dataset, settings)
        motions[name] = motion(policy, dataset, settings, scores[name]["episodes"][0])
        del policy  # two copies of a large model may not fit the device
    result = {
        "format_version": EVAL_FORMAT_VERSION,
        "run": run,
        "summary": " ".join(conclusion(name, entry) for name, entry in scores.items()),
        **{
            key: all(entry[key] for entry in scores.values())
            for key in ("beats_hold_still", "beats_mean_action")
        },
        "generated_data": any(dataset.robot.generated for dataset in sets),
        "datasets": scores,
        "not_evaluated": [dataset.robot.name for dataset in sets if not dataset.held_out_ids],
        "provenance": provenance(["torch", "numpy"])
        | {
            "fingerprint": build.fingerprint,
            "model_sha256": dag.step("train", run).output_digest(MODEL),
            "seed": settings.evaluate.seed,
            "device": World(choose_device(settings.train.device)).device_name,
        },
    }
    write_json(build.work / EVAL_JSON, result)
    write_evaluation_report(build.work / EVAL_PAGE, result, motions)
