"""Keep a dataset's held-out split on disk, so that no episode changes sides when the recordings change.

`splits/` in the dataset's folder has a file for each split that was made, and for each choice of `holdout` a
ledger of all episodes that it ever placed. Only making a split imports NumPy.
"""

import json
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from egopipe.base.errors import InputError
from egopipe.base.files import exclusive, read_json, write_json
from egopipe.base.hashes import fingerprint, signature_of
from egopipe.data.split import Placed, held_out_of, place_episodes
from egopipe.data.twins import Signature, listed_twins
from egopipe.layout import MANIFEST
from egopipe.plan.artifacts import Receipt
from egopipe.plan.dag import Dag
from egopipe.plan.steps import PENDING, nothing

SPLIT = {"split": 2}  # a fact in a store's receipt. Stores without it were split by their ids alone.
_REMEDY = "Delete it, and the split is made anew."


@dataclass(frozen=True)
class Split:
    """The sides of a store's episodes."""

    file: Path
    held_out: frozenset[str]
    digest: str | None  # None if the ids alone give this split, so that older results stay current
    twins: Sequence[Sequence[str]] = ()  # the ids in each group, the longest first

    def repeats(self, episodes: Collection[str]) -> set[str]:
        """Return those of the episodes that a score leaves out, since it counts a twin of theirs instead."""
        given = set(episodes)
        return {each for group in self.twins for each in [one for one in group if one in given][1:]}

    @cached_property
    def signatures(self) -> dict[str, Signature]:
        stored = read_json(self.file.with_suffix(".episodes.json"), f"Delete {self.file}.")
        return {episode: Signature(*fields) for episode, fields in stored.items()}

    @property
    def training_signatures(self) -> list[Signature]:
        return [each for episode, each in self.signatures.items() if episode not in self.held_out]


def split_of(dag: Dag, dataset: str) -> Split:
    """Return the split of a dataset whose conversion is finished. The first call makes it."""
    receipt = dag.step("convert", dataset).finished()
    assert receipt, f"the split of {dataset} is read before its conversion"
    return _split(dag, dataset, receipt)


def planned_split(dag: Dag, dataset: str, tables: str) -> Split | None:
    """Return the split of the store with these tables for a recipe, or None if it cannot be known yet."""
    converted = dag.step("convert", dataset)
    receipt = converted.finished() or converted.artifact.published()
    if receipt and receipt.facts["tables"] == tables and not _may_not_be_made(dag, dataset, tables):
        with suppress(InputError, OSError):  # the step that reads the store reports this
            return _split(dag, dataset, receipt)
    return None


def split_input(dag: Dag, dataset: str, tables: str, name: str = "the held-out split") -> dict[str, str]:
    """Return the split as a recipe's input. It is empty where the recipe's settings already decide it."""
    if _may_not_be_made(dag, dataset, tables):
        return {name: PENDING}
    split = planned_split(dag, dataset, tables)
    return {name: split.digest} if split and split.digest else {}


def remember_published_split(dag: Dag, dataset: str) -> None:
    """Put the published store's episodes into the ledger, before another store replaces it."""
    if receipt := dag.step("convert", dataset).artifact.published():
        with suppress(InputError):  # it is damaged, or `episodes.holdout` names episodes that it lacks
            _split(dag, dataset, receipt)


def _may_not_be_made(dag: Dag, dataset: str, tables: str) -> bool:
    """Return whether a DAG that only looks lacks this split. Making it would fix the episodes' sides."""
    return dag.only_looks and not _file(dag, dataset, tables).exists()


def _ledger(dag: Dag, dataset: str) -> Path:
    settings = fingerprint(dag.config.dataset(dataset).split_settings())
    return dag.layout.dataset(dataset) / "splits" / f"{settings}.json"


def _file(dag: Dag, dataset: str, tables: str) -> Path:
    ledger = dag.cached(_ledger, dataset)
    return ledger.with_name(f"{ledger.stem}-{tables}.json")


def _split(dag: Dag, dataset: str, receipt: Receipt) -> Split:
    file = _file(dag, dataset, receipt.facts["tables"])
    if not file.exists():
        with exclusive(file.parent / ".lock", nothing):
            if not file.exists():
                _make(dag, dataset, receipt, file, _ledger(dag, dataset))
    return _read(file.absolute(), tuple(signature_of(file.stat())))


@lru_cache(64)
def _read(file: Path, _status: tuple[int, ...]) -> Split:
    stored = read_json(file, _REMEDY)
    return Split(file, frozenset(stored["held_out"]), stored["digest"], stored.get("twins", ()))


def _make(dag: Dag, dataset: str, receipt: Receipt, file: Path, ledger: Path) -> None:
    from egopipe.config.datasets import DatasetConfig
    from egopipe.data.signatures import store_signatures
    from egopipe.data.store import Store
    from egopipe.data.store.manifest import read_manifest

    artifact, settings = dag.step("convert", dataset).artifact, dag.config.dataset(dataset)
    kept = artifact.history(receipt.recipe) if artifact.finished(receipt.recipe) else artifact.folder
    store = Store(artifact.folder.absolute(), read_manifest(kept / MANIFEST))
    about, as_read = store.manifest.about, settings
    with suppress(KeyError, ValueError):  # the config may have changed since this store was converted
        as_read = DatasetConfig.model_validate(about["settings"] | {"source": about["source"]})
    signatures = store_signatures(store, as_read)
    by_id = held_out_of(signatures, settings)

    stored: list[Any] = read_json(ledger, _REMEDY) if ledger.exists() else []
    earlier: list[Placed] = [(Signature(*fields), is_held_out) for fields, is_held_out in stored]
    if not earlier and SPLIT.keys().isdisjoint(receipt.facts):
        earlier = [(each, episode in by_id) for episode, each in signatures.items()]
    held_out = place_episodes(signatures, {e.id: e.tasks for e in store.episodes}, settings, earlier)

    placed = [*earlier, *((each, episode in held_out) for episode, each in signatures.items())]
    write_json(ledger, list({json.dumps(each[0]): each for each in placed}.values()), indent=None)
    write_json(file.with_suffix(".episodes.json"), signatures, indent=None)
    digest = None if held_out == by_id else fingerprint(sorted(held_out))
    write_json(file, {"held_out": sorted(held_out), "digest": digest, "twins": listed_twins(signatures)})
