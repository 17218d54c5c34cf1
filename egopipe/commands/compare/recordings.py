"""Judge models by their action error on the episodes that none of them has seen."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from egopipe.base.devices import usable_device
from egopipe.base.errors import InputError
from egopipe.base.hashes import FileDigests
from egopipe.base.text import counted
from egopipe.commands.compare.evidence import MARGIN, Candidate, Evidence, Measured
from egopipe.config.layers import Layer
from egopipe.config.loading import LoadedConfig, validated
from egopipe.config.models import model_code
from egopipe.config.runs import EvaluateSettings
from egopipe.data.sources.recordings import missing_entries
from egopipe.data.store import Store
from egopipe.layout import CONVERTED, Layout, listed_sources, local_source
from egopipe.plan.dag import Dag
from egopipe.policy.inference import policy_of
from egopipe.policy.model_file import TrainedModel, choose_from
from egopipe.stages.compare.abtest.action_error import SharedEpisodes
from egopipe.stages.compare.abtest.paired import FEWEST_SEEDS, compare_seeds, mean_interval
from egopipe.stages.convert.run import converted_store
from egopipe.stages.convert.step import content
from egopipe.stages.evaluate.other_data import (
    bias_warnings,
    episodes_to_score,
    refuse_a_misfit,
    seen_episodes,
)
from egopipe.stages.train.origin import whole_source
from egopipe.stages.train.run import use_threads
from egopipe.stages.train.step import require_actions
from egopipe.training.datasets import TrainingSet

OTHER_EVIDENCE = (
    "Name new recordings with --source or --dataset, a simulator with --env, or real trials with --trials."
)
_CHUNKS_AN_EPISODE = 4  # at least, on average
# These settings name episodes or recordings of the model's own source.
_OF_ONE_SOURCE = ("episodes", "tasks", "outcomes", "rescale", "recordings", "accept", "attempts")


def own_dataset(
    baseline: Candidate, robot: str | None, source: str | None, project: LoadedConfig, out: Path
) -> tuple[LoadedConfig, str]:
    """Return a config with the baseline's dataset, and that dataset's name.

    It is the project's if that has the same recordings. With `source`, those are read in the same way.
    """
    name, datasets = robot or baseline.content.robot_names[0], baseline.content.provenance.get("datasets", {})
    if name not in datasets:
        cause = f"was not trained on {robot}" if robot else "does not record how its dataset was read"
        raise InputError(f"{baseline.file} {cause}. Name a dataset with --dataset, or use --env or --trials.")
    settings = datasets[name]["settings"]
    if source is not None:
        settings = {key: value for key, value in settings.items() if key not in _OF_ONE_SOURCE}
        settings["source"] = source
    elif (own := project.config.datasets.get(name)) and whole_source(own.source) == settings["source"]:
        return project, name
    elif missing_entries(settings["source"]) or not all(
        map(_needs_no_download, listed_sources(settings["source"]))
    ):
        listed = ", ".join(listed_sources(settings["source"]))
        raise InputError(f"{baseline.file} was trained on {listed}, which is not here. {OTHER_EVIDENCE}")
    written = {"results": str(out / CONVERTED), "models": project.config.models, "datasets": {name: settings}}
    layers = (Layer(str(baseline.file), written),)
    return LoadedConfig(validated(layers), Layout(out / CONVERTED), layers, layers), name


def _needs_no_download(source: str) -> bool:
    return local_source(source) is not None or source.startswith("sample:")


def on_recordings(
    candidates: Sequence[Candidate], dag: Dag, name: str, robot: str | None, device: str
) -> Evidence:
    """Plan the comparison on a dataset. `robot` is the dataset that a co-trained model acts as."""
    dag.config.dataset(name)
    converted = dag.step("convert", name)

    def inputs(digests: FileDigests) -> dict[str, str]:
        found = {f"the {part} of {name}": content(converted, part) for part in ("tables", "frames")}
        for each in candidates:
            found |= model_code(each.content.settings.model.name, digests)
        return found

    def acting_as(each: Candidate) -> TrainedModel:
        own = next((one for one in (robot, name) if one in each.content.settings.datasets), None)
        return choose_from(each.file, each.content, own, None)

    def measure() -> Measured:
        require_actions(dag, [name])
        return _measure({each.label: acting_as(each) for each in candidates}, dag, name, device)

    return Evidence("recordings", {"dataset": name, "robot": robot}, inputs, measure, [converted])


def _measure(models: Mapping[str, TrainedModel], dag: Dag, name: str, device: str) -> Measured:
    use_threads(dag.threads)
    store, settings = converted_store(dag, name), dag.config.dataset(name)
    for trained in models.values():
        refuse_a_misfit(trained, (), name, settings, store)
    unseen, warnings = _unseen(models, dag, name, store)
    others = {each.id for each in store.episodes}.difference(unseen)
    sets = {
        label: TrainingSet(store, each.robot, 1, others or unseen, unseen) for label, each in models.items()
    }
    shared = SharedEpisodes(sets, unseen)
    own = EvaluateSettings(samples=max(EvaluateSettings().samples, _CHUNKS_AN_EPISODE * len(unseen)))
    errors, hold_still = [], []
    for label, trained in models.items():
        policy = policy_of(trained, str(usable_device(device)), seed=0)
        refuse_a_misfit(trained, policy.cameras, name, settings, store)
        by_episode = shared.errors_by_episode(
            label, policy, trained.content.settings.model_copy(update={"evaluate": own})
        )
        errors.append([error for error, _ in by_episode.values()])
        hold_still.append(float(np.mean([still for _, still in by_episode.values()])))
        del policy  # two large models may not fit the device

    def entry(values: list[float]) -> dict[str, Any]:
        found = mean_interval(np.array(values))
        return {
            "value": found.mean,
            "low": found.low and max(0, found.low),
            "high": found.high,
            "count": len(values),
            "per_episode": values,
        }

    def compare(a: int, b: int, confidence: float) -> dict[str, Any]:
        found = asdict(compare_seeds(errors[a], errors[b], MARGIN, confidence))
        needed = found.pop("seeds_needed")
        return found | {"episodes_needed": needed}

    if losers := [
        label for label, own, still in zip(models, errors, hold_still, strict=True) if np.mean(own) >= still
    ]:
        warnings.append(
            f"Holding still has an error of {hold_still[0]:.3g}, which is not beaten by {', '.join(losers)}."
        )
    if len(by_episode) < FEWEST_SEEDS:
        warnings.append(f"Fewer than {FEWEST_SEEDS} episodes never give a verdict. {OTHER_EVIDENCE}")
    return Measured(
        "action_error",
        f"on the {counted(len(by_episode), 'episode')} of {name} that no model has seen",
        [entry(each) for each in errors],
        compare,
        f"These are mean absolute errors in the units of the recordings, over the first {shared.frames} "
        "frames of chunks that start at the same places. The ratios are taken episode by episode. Action "
        "error is not task success.",
        {"dataset": name, "episodes": list(by_episode), "hold_still": hold_still[0]},
        warnings,
    )


def _unseen(
    models: Mapping[str, TrainedModel], dag: Dag, name: str, store: Store
) -> tuple[list[str], list[str]]:
    """Return the episodes that are worth imitating and that no model has seen, and warnings."""
    seen, warnings = set(), []
    for trained in models.values():
        own, is_known = seen_episodes(trained, dag, name)
        seen.update(own)
        if not is_known:
            warnings.append(
                f"{trained.file} is too old to list its episodes, so it may have seen some of these."
            )
    if len(seen) == len(store.episodes):
        raise InputError(f"Every episode of {name} was seen by one of the models. {OTHER_EVIDENCE}")
    unseen = episodes_to_score(dag, name, store, seen)
    if not unseen:
        raise InputError(
            f"The unseen episodes of {name} are attempts, and no demonstrations. {OTHER_EVIDENCE}"
        )
    return [each.id for each in unseen], warnings + bias_warnings(unseen)
