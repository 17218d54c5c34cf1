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
from egopipe.base.uploads import EXPORT_RECORD
from egopipe.config.runs import RunConfig
from egopipe.data.twins import Signature, address_of, edits_of, with_twins_in
from egopipe.layout import MODEL
from egopipe.models.downloads import EXPORTED_EPISODES, UnknownOrigin, export_file_on_the_hub, model_path
from egopipe.plan.dag import Dag
from egopipe.stages.convert.split import Split, planned_split, split_of
from egopipe.stages.convert.step import content

SIGNATURES = "episode_signatures"  # the provenance's key. It holds JSON text, which torch loads quickly.
JOINTS = "joints"  # the key, in an export's list of episodes, of its robot's names
_UNLISTED = "a model of release 0.1 or an export of 0.2, which do not list their training episodes"


def signatures_trained_on(provenance: Mapping[str, Any]) -> list[Signature]:
    """Return the episodes that a model trained on, with those of every model that it started from."""
    if SIGNATURES in provenance:
        return [Signature(*fields) for fields in json.loads(provenance[SIGNATURES])]
    # Release 0.2 recorded only ids and hashes.
    signatures = [Signature(digest) for digest in provenance.get("inherited_episodes", ())]
    for dataset in provenance.get("datasets", {}).values():
        source, edits = dataset["settings"]["source"], edits_of(dataset["settings"])
        if "ROS" in str(dataset.get("format")):  # today's reader may give the same bag other rows
            edits = "the reader of release 0.2"
        signatures += [
            Signature(digest, address_of(episode, source), edits)
            for episode, digest in dataset["trained_on"].items()
        ]
    return signatures


def knows_its_episodes(provenance: Mapping[str, Any]) -> bool:
    """Return whether a model lists its training episodes. Those from 0.1, and their descendants, do not."""
    return "datasets" in provenance and not provenance["inherits_unknown_episodes"]


def can_tell(provenance: Mapping[str, Any], dataset: str) -> bool:
    """Return whether `seen_by` finds every seen episode. Release 0.1 can tell for its own dataset alone."""
    return knows_its_episodes(provenance) or bool(_held_out_by_0_1(provenance, dataset))


def _held_out_by_0_1(provenance: Mapping[str, Any], dataset: str) -> Sequence[str]:
    return () if "datasets" in provenance else provenance.get("held_out_episodes", {}).get(dataset, ())


def refuse_unless_it_can_tell(dag: Dag, model: Path, provenance: Mapping[str, Any], dataset: str) -> None:
    """Raise if a model file may have trained on episodes of a dataset that cannot be left out."""
    if not (can_tell(provenance, dataset) or _is_vouched_for(dag, dataset)):
        raise InputError(f"{model} is not scored: {_doubt(f'it is or descends from {_UNLISTED}', dataset)}.")


def _is_vouched_for(dag: Dag, dataset: str) -> bool:
    return "maybe_seen" in dag.config.dataset(dataset).accept


def _doubt(cause: str, dataset: str) -> str:
    return (
        f"{cause}, so it may have seen episodes of {dataset}. If it has seen none that would be scored, put "
        f"`accept: [maybe_seen]` under datasets.{dataset}"
    )


def write_episodes(provenance: Mapping[str, Any], joints: Mapping[str, Any], folder: Path) -> None:
    """List a model's training episodes and joints in an export, which a run may take as `model.weights`."""
    signatures, is_known = json.dumps(signatures_trained_on(provenance)), knows_its_episodes(provenance)
    record = {SIGNATURES: signatures, "datasets": {}, "inherits_unknown_episodes": not is_known}
    write_json(folder / EXPORTED_EPISODES, record | {JOINTS: joints})


def start_of(dag: Dag, init_from: str) -> str:
    """Return `init_from`, or its download if it is an address. All steps get the same version."""
    return dag.cached(_downloaded, init_from) if is_remote(init_from) else init_from


def _downloaded(_: Dag, address: str) -> str:
    return str(model_path(address))


def start_provenance(dag: Dag, run: RunConfig) -> Mapping[str, Any] | None:
    """Return the provenance of the model that a run starts from, or None if it is none of egopipe's."""
    try:
        start = dag.input_path(start_of(dag, run.init_from)) if run.init_from else _exported_episodes(run)
    except UnknownOrigin:
        return {}
    return _provenance(start) if start else None


def _exported_episodes(run: RunConfig, ask_hub: bool = True) -> Path | None:
    """Return the list of episodes beside `model.weights`, or else the record, if those are an export."""
    if not (weights := run.model.pretrained_parts().input_files().get("weights")):
        return None
    path = Path(weights).expanduser()
    for name in EXPORTED_EPISODES, EXPORT_RECORD:
        if (file := (path.parent if path.is_file() else path) / name).is_file():
            return file
    return export_file_on_the_hub(weights) if ask_hub else None


def _provenance(start: Path) -> Mapping[str, Any]:
    if start.name == EXPORT_RECORD:
        return {}
    if start.name == EXPORTED_EPISODES:
        return read_json(start, "Export the model again.")
    from egopipe.policy.model_file import read_provenance

    return read_provenance(start)


def seen_by(provenance: Mapping[str, Any], dataset: str, episodes: Mapping[str, Signature]) -> set[str]:
    """Return the ids of a dataset's episodes that a model has trained on, or that are twins of such."""
    trained_on = signatures_trained_on(provenance)
    if held_out := _held_out_by_0_1(provenance, dataset):
        # Release 0.1 recorded only the held-out ids. Merging may since have put a prefix before them.
        endings = tuple(f"/{episode}" for episode in held_out)
        trained_on += [each for id, each in episodes.items() if not f"/{id}".endswith(endings)]
    return with_twins_in(episodes, trained_on)


def scored_episodes(dag: Dag, run: RunConfig, dataset: str, ask_hub: bool = True) -> set[str]:
    """Return a dataset's held-out episodes, without any that the run's model may see in another way."""
    if doubt_about_the_start(dag, run, dataset, ask_hub):
        return set()
    splits, start = {name: split_of(dag, name) for name in run.shares}, None
    with suppress(UnknownOrigin):  # and the config vouches for the dataset
        start = _start_file(dag, run, ask_hub)
    return set(splits[dataset].held_out) - set(_leaked(dag, dataset, splits, start))


def doubt_about_the_start(dag: Dag, run: RunConfig, dataset: str, ask_hub: bool = True) -> str | None:
    """Return why nothing shows which episodes of a dataset a run's start has seen, with the remedy."""
    if _is_vouched_for(dag, dataset):
        return None
    try:
        start = _start_file(dag, run, ask_hub)
    except UnknownOrigin:
        cause = "the hub did not say what model.weights trained on (`egopipe fetch` asks again)"
        return _doubt(cause, dataset)
    if not start:
        return None
    answer = dag.digests.of_part(
        start, f"can tell {dataset}", lambda: str(can_tell(_provenance(start), dataset))
    )
    return None if answer == "True" else _doubt(f"the model descends from {_UNLISTED}", dataset)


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
