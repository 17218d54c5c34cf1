"""What a store and its report depend on."""

import json
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from egopipe.base import console
from egopipe.base.errors import InputError
from egopipe.base.files import write_json, write_text
from egopipe.base.hashes import FileDigests, fingerprint, visible_files
from egopipe.config.datasets import DatasetConfig
from egopipe.data.sources import registry
from egopipe.data.sources.listing import FileTree
from egopipe.data.sources.recordings import Recording, find_recordings, is_glob, missing_entries, settings_of
from egopipe.data.sources.registry import Declaration
from egopipe.layout import (
    EPISODES,
    MANIFEST,
    SAMPLE_VERSION,
    Layout,
    listed_sources,
    local_source,
    portable_source,
)
from egopipe.plan.artifacts import Artifact, Receipt, Recipe, flatten
from egopipe.plan.dag import Dag
from egopipe.plan.steps import PENDING, Build, Step, ensure, setting_changes

if TYPE_CHECKING:
    from egopipe.data.store import Store

# Raise a stage's version when the same inputs and settings come to give another result.
VERSION = 1
_REPORT_VERSION = 1
_SOURCE = "the source's content"
_TASKS = "the file of tasks"
_SOURCE_NOTE = ".source"
_DIGESTS_NOTE = ".source-digests.json"
_DECLARED = "files-"  # begins the digest of a source's declared files, and no digest of release 0.1
READERS = {"readers": 2}  # a fact in the receipts of every later release
DETECTION = {"detection": 2}  # a fact in the receipts of stores that follow today's defaults
PAGE = {"page": 2}  # a fact in the receipts of reports with a row for each episode


def conversion(dag: Dag, dataset: str) -> Step:
    config, artifact = dag.config.dataset(dataset), dag.artifact("convert", dag.layout.dataset(dataset))

    def recipe(digests: FileDigests) -> Recipe:
        planned = _recipe(config, _source_digest(dag, dataset, artifact, digests))
        if not isinstance(config.tasks, str):
            return planned
        if not (file := Path(config.tasks).expanduser()).is_file():
            raise InputError(
                f"datasets.{dataset}.tasks names the file {file}, which does not exist. Correct the path, or "
                "use `task` for one text that all episodes share."
            )
        return replace(planned, inputs={**planned.inputs, _TASKS: digests.of_file(file)})

    def build(build: Build) -> dict[str, Any]:
        from egopipe.stages.convert.run import build_store

        return build_store(dag, dataset, build)

    def missing_episodes() -> str | None:
        if not step.finished():
            return None
        stored = {f"{EPISODES}/{path.name}" for path in (artifact.folder / EPISODES).glob("*")}
        missing = sorted(listing(step).episodes - stored)
        more = f", and {len(missing) - 1} more episodes" if len(missing) > 1 else ""
        return f"{artifact.folder / missing[0]} is missing{more}" if missing else None

    def remember_source() -> None:
        note, spellings = artifact.folder / _SOURCE_NOTE, "\n".join(_spellings(config.source))
        if not note.exists() or note.read_text(encoding="utf-8") != spellings:
            write_text(note, spellings)
        known, latest = _last_digests(artifact), {_reading(step.recipe): step.recipe.inputs[_SOURCE]}
        if known | latest != known:
            write_json(artifact.folder / _DIGESTS_NOTE, known | latest)

    step = Step(dataset, artifact, recipe, build, when_current=remember_source, damage=missing_episodes)
    return step


class Listing(NamedTuple):
    episodes: frozenset[str] = frozenset()  # their paths
    cameras: tuple[str, ...] = ()


def listing(converted: Step) -> Listing:
    """Read what a store lists without NumPy. While a conversion is pending, the earlier store stands in."""
    artifact = converted.artifact
    if receipt := converted.finished() or artifact.published():
        for folder in (artifact.history(receipt.recipe), artifact.folder):
            if not artifact.damaged(receipt, folder):
                return _listing_in(folder / MANIFEST, receipt.outputs[MANIFEST])
    return Listing()


@lru_cache(1024)
def _listing_in(manifest: Path, _digest: str) -> Listing:
    episodes = json.loads(manifest.read_bytes())["episodes"]
    cameras = {camera for episode in episodes for camera in episode["cameras"]}
    return Listing(frozenset(episode["path"] for episode in episodes), tuple(sorted(cameras)))


def dataset_report(dag: Dag, dataset: str) -> Step:
    converted = dag.step("convert", dataset)

    def recipe(_: FileDigests) -> Recipe:
        settings = dag.config.dataset(dataset).split_settings()
        return Recipe("report", _REPORT_VERSION, settings, {"the store": converted.output_digest(MANIFEST)})

    def build(build: Build) -> dict[str, Any]:
        from egopipe.stages.convert.run import build_report

        build_report(dag, dataset, build)
        return PAGE

    return Step(dataset, dag.artifact("report", dag.layout.dataset(dataset)), recipe, build, [converted])


def ensure_store(dag: Dag, dataset: str) -> "Store":
    """Makes a dataset's store and its report current, and opens the store."""
    from egopipe.stages.convert.run import converted_store

    ensure(dag.step("report", dataset))
    return converted_store(dag, dataset)


def content(converted: Step, part: str) -> str:
    """Returns the fingerprint of a store's "tables" or "frames", if it is known before converting."""
    if receipt := converted.finished():
        return receipt.facts[part]
    published = converted.artifact.published()
    if part == "tables" and published:
        old, new = published.recipe, converted.recipe
        only_images = all(key.startswith("images.") for key in setting_changes(old.settings, new.settings))
        if only_images and (old.version, old.inputs) == (new.version, new.inputs):
            return published.facts[part]
    return PENDING


def source_hash(converted: Step) -> str:
    """The hash of the files that a store was read from. For a download or a sample, it is of the address."""
    return converted.recipe.inputs[_SOURCE].removeprefix(_DECLARED)


def _recipe(config: DatasetConfig, source_digest: str) -> Recipe:
    settings = config.conversion_settings()
    if isinstance(config.tasks, str):
        del settings["tasks"]  # the file counts by its content
    return Recipe("convert", VERSION, settings, {_SOURCE: source_digest})


def _address_digest(source: str) -> str:
    return fingerprint([source, SAMPLE_VERSION if source.startswith("sample:") else None])


def _merged_digest(recordings: Sequence[Recording], config: DatasetConfig, digests: FileDigests) -> str:
    """Hashes the recordings in order, since the first decides the order of the joints."""
    parts = []
    for each in recordings:
        if (own := settings_of(each, config)) and each.tree:
            names = registry.declare(each.tree, own, digests).names
            parts.append([each.name, registry.digest_of(each.tree, names, digests)])
        elif own:
            parts.append([each.name, _address_digest(each.source)])
    return _DECLARED + fingerprint(parts)


def _source_digest(dag: Dag, dataset: str, artifact: Artifact, digests: FileDigests) -> str:
    config = dag.config.dataset(dataset)
    source, earlier = config.source, _Release(config, dag.layout, artifact)
    if isinstance(source, str) and local_source(source) is None:
        return earlier.digest_of_download(_address_digest(source))

    def as_one(tree: FileTree) -> str:
        declared = registry.declare(tree, config, digests)
        digest = _DECLARED + registry.digest_of(tree, declared.names, digests)
        return earlier.digest_of_tree(tree, declared, digest)

    if not (missing := missing_entries(source)):
        for path in filter(None, map(local_source, listed_sources(source))):
            if path.resolve() in (artifact.folder.resolve(), *dag.run_folders):
                raise InputError(
                    f"egopipe would write results into the source {path}, and it never writes among "
                    "recordings. Move them, or choose another folder with `results` or --results."
                )
        found = find_recordings(source, dag.layout)
        if not found.is_merged and (tree := found.recordings[0].tree):
            return as_one(tree)
        if isinstance(source, str) and not is_glob(source) and earlier.may_have_read_a_part():
            # Such a folder was once read in one of its formats alone, and that store stays current.
            old = as_one(FileTree.on_disk(Path(source).expanduser(), dag.layout))
            if artifact.finished(_recipe(config, old)) or artifact.current(_recipe(config, old)):
                return old
        return _merged_digest(found.recordings, config, digests)
    path = missing[0]
    # A store outlives its source, but must not stand in for a new path that is mistyped.
    if (published := artifact.published()) and _was_converted_from(source, artifact):
        console.warn(f"{path} is not there, so {dataset} is taken as it was last converted.")
        known = _last_digests(artifact) | {_reading(published.recipe): published.recipe.inputs[_SOURCE]}
        return known.get(_reading(_recipe(config, "")), published.recipe.inputs[_SOURCE])
    cause = "matches nothing" if is_glob(str(path)) else "does not exist"
    raise InputError(f"{path} {cause}. Correct datasets.{dataset}.source, or --source.")


def _reading(recipe: Recipe) -> str:
    """Identify the settings that decide which of a source's files are read, and so its digest."""
    return fingerprint(flatten({key: value for key, value in recipe.settings.items() if key != "images"}))


def _last_digests(artifact: Artifact) -> dict[str, str]:
    """The digest that the source last had, for each way of reading it."""
    try:
        return dict(json.loads((artifact.folder / _DIGESTS_NOTE).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


class _Release:
    """Keeps the stores of release 0.1 current, unless today's readers would give another store.

    That release hashed a source's whole folder and nothing beside it, and it misread some tables.
    """

    def __init__(self, config: DatasetConfig, layout: Layout, artifact: Artifact) -> None:
        self._config, self._layout, self._artifact = config, layout, artifact
        published = artifact.published()
        self._published = published.recipe.inputs[_SOURCE] if published else _DECLARED

    def may_have_read_a_part(self) -> bool:
        published = self._artifact.published()
        return published is not None and DETECTION.keys().isdisjoint(published.facts)

    def digest_of_tree(self, tree: FileTree, declared: Declaration, todays: str) -> str:
        """Returns the released digest of a source on disk while it still holds, and otherwise today's."""
        old, results = self._published, self._layout.root
        if old.startswith(_DECLARED) or old != self._artifact.digests.of_tree(tree.path, skip=results):
            return todays
        skipped = results.resolve()
        hashed = set(visible_files(tree.path, lambda folder: folder == skipped)) or {tree.path}
        unhashed = any(file not in hashed and file.exists() for file in map(tree.file, declared.names))
        is_suspect = unhashed or self._may_be_misread(tree, declared)
        return todays if is_suspect and not self._holds_the_source(old, todays) else old

    def digest_of_download(self, address: str) -> str:
        """Returns the digest of a hub dataset or a sample, which is its address unless it was misread."""
        corrected = _DECLARED + address
        if self._published == corrected:
            return corrected
        manifest = self._manifest(address) if self._is_released(address) else None
        revision = json.loads(manifest.read_bytes())["about"].get("revision") if manifest else None
        for copy in self._layout.sources.glob(f"hub/*/*/{revision}") if revision else ():
            tree = FileTree.on_disk(copy)
            declared = registry.declare(tree, self._config, self._artifact.digests)
            if self._may_be_misread(tree, declared) and not self._holds_the_source(address, corrected):
                return corrected
        return address

    def _receipt(self, digest: str) -> Receipt | None:
        recipe = _recipe(self._config, digest)
        return self._artifact.current(recipe) or self._artifact.finished(recipe)

    def _is_released(self, digest: str) -> bool:
        receipt = self._receipt(digest)
        return receipt is not None and READERS.keys().isdisjoint(receipt.facts)

    def _manifest(self, digest: str) -> Path | None:
        artifact, recipe = self._artifact, _recipe(self._config, digest)
        if artifact.current(recipe):
            return artifact.folder / MANIFEST
        return artifact.history(recipe) / MANIFEST if artifact.finished(recipe) else None

    def _may_be_misread(self, tree: FileTree, declared: Declaration) -> bool:
        corrected = declared.format and declared.format.corrected
        return bool(corrected and corrected(tree, self._config))

    def _holds_the_source(self, old: str, todays: str) -> bool:
        """Compares the finished store with the source. Only the first time does that import the readers."""

        def compare() -> str:
            from egopipe.data.store.manifest import read_manifest
            from egopipe.stages.convert.converter import would_give
            from egopipe.stages.convert.run import as_detected

            generation = receipt.facts.get("generation", 0) if (receipt := self._receipt(old)) else 0
            assert manifest
            config = as_detected(self._config, read_manifest(manifest))
            return str(would_give(manifest, config, self._layout, digests, generation))

        manifest, digests = self._manifest(old), self._artifact.digests
        part = f"holds {_recipe(self._config, todays).fingerprint}"
        return manifest is not None and digests.of_part(manifest, part, compare) == "True"


def _spellings(source: str | Sequence[str]) -> list[str]:
    """Hashes of a source's absolute path and of the two forms that stay the same when the project moves."""

    def forms(entry: str) -> list[str]:
        if path := local_source(entry):
            return [str(path.resolve()), portable_source(entry, Path.cwd()), os.path.normpath(entry)]
        return [entry] * (1 if isinstance(source, str) else 3)

    spelt = forms(source) if isinstance(source, str) else zip(*map(forms, source), strict=True)
    return [fingerprint(form) for form in spelt]


def _was_converted_from(source: str | Sequence[str], artifact: Artifact) -> bool:
    try:
        known = (artifact.folder / _SOURCE_NOTE).read_text(encoding="utf-8").split()
        if len(known) == 1:  # release 0.1.0 noted the absolute path alone
            known += _spellings(json.loads(artifact.paths[0].read_bytes())["about"]["source"])[-1:]
    except (OSError, ValueError, KeyError, TypeError):
        return False
    return not set(known).isdisjoint(_spellings(source))
