"""Find the episodes that a model has seen, so that no score counts them. Planning does not import torch."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from egopipe.base.addresses import is_remote
from egopipe.base.errors import InputError
from egopipe.base.files import read_json, write_json
from egopipe.base.hashes import fingerprint
from egopipe.config.runs import RunConfig
from egopipe.data.twins import Signature, address_of, edits_of, with_twins_in
from egopipe.layout import MODEL
from egopipe.models.downloads import EXPORTED_EPISODES, model_path, optional_hub_file
from egopipe.plan.dag import Dag
from egopipe.stages.convert.split import Split, planned_split, split_of
from egopipe.stages.convert.step import content

SIGNATURES = "episode_signatures"  # the provenance's key. It holds JSON text, which torch loads quickly.


def signatures_trained_on(provenance: Mapping[str, Any]) -> list[Signature]:
    """Return the episodes that a model trained on, with those of every model that it started from."""
    if SIGNATURES in provenance:
        return [Signature(*fields) for fields in json.loads(provenance[SIGNATURES])]
    # Release 0.2 recorded only ids and hashes.
    signatures = [Signature(digest) for digest in provenance.get("inherited_episodes", ())]
    for dataset in provenance.get("datasets", {}).values():
        source, edits = dataset["settings"]["source"], edits_of(dataset["settings"])
        signatures += [
            Signature(digest, address_of(episode, source), edits)
            for episode, digest in dataset["trained_on"].items()
        ]
    return signatures


def knows_its_episodes(provenance: Mapping[str, Any]) -> bool:
    """Return whether a model lists its training episodes. Those from 0.1, and their descendants, do not."""
    return "datasets" in provenance and not provenance["inherits_unknown_episodes"]


def write_episodes(provenance: Mapping[str, Any], folder: Path) -> None:
    """List a model's training episodes in an export, since a run may take the folder as `model.weights`."""
    signatures, is_known = json.dumps(signatures_trained_on(provenance)), knows_its_episodes(provenance)
    record = {SIGNATURES: signatures, "datasets": {}, "inherits_unknown_episodes": not is_known}
    write_json(folder / EXPORTED_EPISODES, record)


def start_of(dag: Dag, init_from: str) -> str:
    """Return `init_from`, or its download if it is an address. All steps get the same version."""
    return dag.cached(_downloaded, init_from) if is_remote(init_from) else init_from


def _downloaded(_: Dag, address: str) -> str:
    return str(model_path(address))


def start_provenance(dag: Dag, run: RunConfig) -> Mapping[str, Any] | None:
    """Return the provenance of the model that a run starts from, or None if it is none of egopipe's."""
    start = dag.input_path(start_of(dag, run.init_from)) if run.init_from else _exported_episodes(run)
    return _provenance(start) if start else None


def _exported_episodes(run: RunConfig, ask_hub: bool = True) -> Path | None:
    """Return the list of episodes beside `model.weights`, if those are an export."""
    if not (weights := run.model.pretrained_parts().input_files().get("weights")):
        return None
    path = Path(weights).expanduser()
    file = (path.parent if path.is_file() else path) / EXPORTED_EPISODES
    if file.is_file():
        return file
    return optional_hub_file(weights, EXPORTED_EPISODES) if ask_hub else None


def _provenance(start: Path) -> Mapping[str, Any]:
    if start.name == EXPORTED_EPISODES:
        return read_json(start, "Export the model again.")
    from egopipe.policy.model_file import read_provenance

    return read_provenance(start)


def seen_by(provenance: Mapping[str, Any], dataset: str, episodes: Mapping[str, Signature]) -> set[str]:
    """Return the ids of a dataset's episodes that a model has trained on, or that are twins of such."""
    trained_on = signatures_trained_on(provenance)
    if "datasets" not in provenance and (held_out := provenance.get("held_out_episodes", {}).get(dataset)):
        # Release 0.1 recorded only the held-out ids. Merging may since have put a prefix before them.
        endings = tuple(f"/{episode}" for episode in held_out)
        trained_on += [each for id, each in episodes.items() if not f"/{id}".endswith(endings)]
    return with_twins_in(episodes, trained_on)


def scored_episodes(dag: Dag, run: RunConfig, dataset: str, ask_hub: bool = True) -> set[str]:
    """Return a dataset's held-out episodes, without any that the run's model sees in another way."""
    splits = {name: split_of(dag, name) for name in run.shares}
    return set(splits[dataset].held_out) - set(_leaked(dag, dataset, splits, _start_file(dag, run, ask_hub)))


def leak_inputs(dag: Dag, run: RunConfig) -> dict[str, str]:
    """Return the held-out episodes that a run cannot score, as inputs of its recipe. Most runs have none."""
    planned = {
        name: planned_split(dag, name, content(dag.step("convert", name), "tables")) for name in run.shares
    }
    splits = {name: split for name, split in planned.items() if split}
    inputs = {}
    with suppress(InputError, OSError):  # the training reports a model file that cannot be read
        for name in splits:
            # Planning needs no network, and the recipe already holds the name of weights on the hub.
            if leaked := _leaked(dag, name, splits, _start_file(dag, run, ask_hub=False)):
                inputs[f"the held-out episodes of {name} that the model sees"] = fingerprint(leaked)
    return inputs


def _start_file(dag: Dag, run: RunConfig, ask_hub: bool = True) -> Path | None:
    """Return the file that lists what a run's start trained on, or None if there is none yet."""
    if not run.init_from:
        return _exported_episodes(run, ask_hub)
    if not (producer := dag.producer(run.init_from)):
        return Path(start_of(dag, run.init_from)).expanduser()
    if not (receipt := producer.finished()):
        return None
    kept = producer.artifact.history(receipt.recipe) / MODEL
    return kept if kept.exists() else producer.artifact.folder / MODEL


def _leaked(dag: Dag, dataset: str, splits: Mapping[str, Split], start: Path | None) -> Sequence[str]:
    """List the held-out episodes that `start` has trained on, or that another of `splits` trains on."""
    own, others = splits[dataset], [split for name, split in splits.items() if name != dataset]
    if not own.held_out or not (others or start):
        return []

    def find() -> str:
        seen = with_twins_in(own.signatures, [each for split in others for each in split.training_signatures])
        if start:
            seen |= seen_by(_provenance(start), dataset, own.signatures)
        return json.dumps(sorted(seen & own.held_out))

    question = fingerprint([dataset, *([each.file.name, each.digest] for each in (own, *others))])
    return json.loads(dag.digests.of_part(start or own.file, f"leaks {question}", find))
