"""Choose the evidence, compare every pair of models on it, and write `compare.json` and `compare.html`."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from itertools import combinations
from pathlib import Path
from typing import Any

from egopipe.base.errors import InputError
from egopipe.base.files import write_json
from egopipe.base.hashes import FileDigests
from egopipe.base.machine import provenance
from egopipe.commands.compare import recordings, simulator
from egopipe.commands.compare.evidence import MARGIN, Candidate, Evidence, Measured, read_candidates
from egopipe.commands.compare.report import conclusion, print_comparison, write_comparison_report
from egopipe.commands.compare.trials import by_trials
from egopipe.plan.artifacts import Artifact, Recipe
from egopipe.plan.steps import Build, Step, ensure_and_print
from egopipe.policy.model_file import identity, model_id
from egopipe.stages.compare.abtest.paired import CONFIDENCE
from egopipe.stages.options import StageOptions
from egopipe.stages.table import open_dag

COMPARE_FORMAT_VERSION = 1
_VERSION = 1
_OUTPUTS = ("compare.json", "compare.html")


def compare_files(
    options: StageOptions,
    files: Sequence[Path],
    out: Path,
    rollout_flags: Mapping[str, Any],
    dataset: str | None,
    source: str | None,
    trials: Sequence[Path],
    device: str,
    force: bool,
) -> None:
    """Run `egopipe compare`. Without a choice of evidence, a simulator comes before recordings."""
    plays = [f"--{key}" for key, value in rollout_flags.items() if value is not None and key != "robot"]
    named = {"--dataset": dataset, "--source": source, "--trials": trials}
    if len(chosen := plays[:1] + [flag for flag, value in named.items() if value]) > 1:
        raise InputError(f"{' and '.join(chosen)} choose different evidence. Keep one of them.")
    artifact = Artifact("compare", out, _OUTPUTS, FileDigests())
    artifact.refuse_files_of_others()
    candidates = read_candidates(files, artifact.digests)
    robot = rollout_flags["robot"] or _shared_robot(candidates)
    with ExitStack() as opened:
        if trials:
            evidence = by_trials(candidates, trials)
        elif plays or (not chosen and simulator.known_environments(candidates, robot)):
            settings = simulator.shared_settings(
                candidates, {**rollout_flags, "robot": robot}, options.assignments or []
            )
            evidence = simulator.in_simulator(
                candidates, settings, out, device, options.threads, artifact.digests
            )
            for rollout in evidence.needs:
                rollout.forced = force
        else:
            loaded = project = options.load()
            if dataset is None:
                loaded, dataset = recordings.own_dataset(candidates[0], robot, source, project, out)
            dag = options.open_dag(loaded) if loaded is project else open_dag(loaded, options.threads)
            evidence = recordings.on_recordings(candidates, opened.enter_context(dag), dataset, robot, device)
        ensure_and_print(_step(candidates, evidence, artifact, force), print_comparison)


def _shared_robot(candidates: Sequence[Candidate]) -> str | None:
    """Return the dataset that a co-trained model acts as, if all the models have just one in common."""
    shared = set.intersection(*(set(each.content.robot_names) for each in candidates))
    is_co_trained = any(len(each.content.settings.datasets) > 1 for each in candidates)
    return shared.pop() if len(shared) == 1 and is_co_trained else None


def _step(candidates: Sequence[Candidate], evidence: Evidence, artifact: Artifact, force: bool) -> Step:
    def recipe(digests: FileDigests) -> Recipe:
        settings = {"evidence": evidence.kind, "files": [str(each.file) for each in candidates]}
        models = {f"the model {each.label}": digests.of_file(each.file) for each in candidates}
        return Recipe(
            "compare", _VERSION, {**settings, **evidence.settings}, {**models, **evidence.inputs(digests)}
        )

    def build(build: Build) -> None:
        result = _result(candidates, evidence.kind, evidence.measure())
        result["provenance"] = provenance(["torch", "numpy", "scipy"]) | {"fingerprint": build.fingerprint}
        result_file, page = build.outputs
        write_comparison_report(page, result)
        write_json(result_file, result)

    return Step(str(artifact.folder), artifact, recipe, build, evidence.needs, forced=force)


def _result(candidates: Sequence[Candidate], kind: str, measured: Measured) -> dict[str, Any]:
    """Return the content of `compare.json`."""
    models = [
        {"label": each.label, "file": str(each.file), "model_id": model_id(each.content)}
        | identity(each.content.provenance, each.sha256)
        | dict(own)
        for each, own in zip(candidates, measured.models, strict=True)
    ]
    result = {
        "format_version": COMPARE_FORMAT_VERSION,
        "evidence": kind,
        "metric": measured.metric,
        **verdicts([each.label for each in candidates], measured),
        "margin": MARGIN,
        "models": models,
        "place": measured.place,
        "method": measured.method,
        "warnings": list(measured.warnings),
        "details": dict(measured.details),
        "generated_data": any(robot.generated for each in candidates for robot in each.content.robots),
    }
    return result | {"summary": conclusion(result)}


def verdicts(labels: Sequence[str], measured: Measured) -> dict[str, Any]:
    """Compare every pair, with intervals so wide that they all hold together (Bonferroni's correction).

    That also makes it fair to single out the `challenger`, which is the best of the models after the first.
    """
    places = list(combinations(range(len(labels)), 2))
    confidence = 1 - (1 - CONFIDENCE) / len(places)
    pairs = [{"a": labels[a], "b": labels[b], **measured.compare(a, b, confidence)} for a, b in places]
    values = {label: each["value"] for label, each in zip(labels, measured.models, strict=True)}
    ranking = sorted(labels, key=values.__getitem__, reverse=measured.metric != "action_error")
    challenger = next(label for label in ranking if label != labels[0])
    against_baseline = pairs[labels.index(challenger) - 1]
    winners = [
        pair["b" if pair["verdict"] == "better" else "a"]
        for pair in pairs
        if pair["verdict"] in ("better", "worse")
    ]
    return {
        "verdict": against_baseline["verdict"],
        "challenger": challenger,
        "difference": against_baseline["difference"],
        "best": next((label for label in labels if winners.count(label) == len(labels) - 1), None),
        "ranking": ranking,
        "confidence": CONFIDENCE,
        "confidence_of_each_pair": confidence,
        "pairs": pairs,
    }
