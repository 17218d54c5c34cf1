"""Defines the `convert` and `report` steps: their inputs, their fingerprints and when they are stale."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from egopipe.base import console
from egopipe.base.addresses import bucket_address
from egopipe.base.errors import InputError
from egopipe.base.files import write_json, write_text
from egopipe.base.hashes import FileDigests, fingerprint
from egopipe.config.datasets import DatasetConfig
from egopipe.data.sources import registry
from egopipe.data.sources.listing import FileTree
from egopipe.data.sources.recordings import (
    Recording,
    find_recordings,
    is_glob,
    missing_entries,
    settings_of,
    why_missing,
)
from egopipe.layout import (
    EPISODES,
    MANIFEST,
    SAMPLE_VERSION,
    SIM_SOURCE,
    listed_sources,
    local_source,
    portable_source,
)
from egopipe.plan.artifacts import Artifact, Recipe, flatten
from egopipe.plan.dag import Dag
from egopipe.plan.legacy import without_first_code
from egopipe.plan.steps import PENDING, Build, Step, ensure, setting_changes
from egopipe.sim.registry import read_source, suite_digest, suite_of
from egopipe.stages.convert import legacy
from egopipe.stages.convert.plugin_code import plugin_inputs
from egopipe.stages.convert.recipe import DECLARED, REREAD, SOURCE, store_recipe
from egopipe.stages.convert.split import SPLIT, split_input

if TYPE_CHECKING:
    from egopipe.data.store import Store

_REPORT_VERSION = 1
_SOURCE_NOTE = ".source"
_DIGESTS_NOTE = ".source-digests.json"
PAGE = {"page": 2}  # a fact in the receipts of reports with a row for each episode


def conversion(dag: Dag, dataset: str) -> Step:
    """Returns the step that converts a dataset's source into its store."""
    config, artifact = dag.config.dataset(dataset), dag.artifact("convert", dag.layout.dataset(dataset))

    def recipe(digests: FileDigests) -> Recipe:
        published = artifact.published()
        is_old = published is not None and SPLIT.keys().isdisjoint(published.facts)
        planned = without_first_code(plain_recipe(digests), artifact, not dag.only_looks, is_old)
        return legacy.unless_misread(planned, config, dag.layout, artifact)

    def plain_recipe(digests: FileDigests) -> Recipe:
        planned = store_recipe(config, _source_digest(dag, dataset, config, artifact, digests))
        files = {key: config.list_file(key, f"datasets.{dataset}.") for key in config.list_files()}
        lists = {f"the file of {key}": digests.of_file(file) for key, file in files.items()}
        code = plugin_inputs(config, dag.layout, artifact, digests)
        return replace(planned, inputs={**planned.inputs, **lists, **code})

    def build(build: Build) -> dict[str, Any]:
        from egopipe.stages.convert.run import build_store

        if (missing := missing_entries(config.source)) and not isinstance(config.source, str):
            raise InputError(
                f"{dataset} must be converted again, but its recording {missing[0]} does not exist. Put it "
                f"back, or remove it from datasets.{dataset}.source to continue without its episodes."
            )
        return build_store(dag, dataset, build)

    def missing_episodes() -> str | None:
        if not step.finished():
            return None
        stored = {f"{EPISODES}/{path.name}" for path in (artifact.folder / EPISODES).glob("*")}
        missing = sorted(listing(step).episodes - stored)
        more = f", and {len(missing) - 1} more episodes" if len(missing) > 1 else ""
        return f"{artifact.folder / missing[0]} is missing{more}" if missing else None

    def same_source(earlier: Recipe) -> list[str]:
        """Name the source if it is unchanged, and other settings only read other files of it."""
        if earlier.inputs.get(SOURCE) == step.recipe.inputs[SOURCE] or missing_entries(config.source):
            return []
        with suppress(ValueError, InputError):  # the earlier settings may not fit the source any more
            before = DatasetConfig.model_validate({**earlier.settings, "source": config.source})
            if _source_digest(dag, dataset, before, artifact, dag.digests) == earlier.inputs.get(SOURCE):
                return [SOURCE]
        return []

    def remember_source() -> None:
        note, spellings = artifact.folder / _SOURCE_NOTE, "\n".join(_spellings(config.source))
        if not note.exists() or note.read_text(encoding="utf-8") != spellings:
            write_text(note, spellings)
        known, latest = _last_digests(artifact), {_reading(step.recipe): step.recipe.inputs[SOURCE]}
        if not missing_entries(config.source):
            latest |= _entry_digests(dag, config, dag.digests)
        if known | latest != known:
            write_json(artifact.folder / _DIGESTS_NOTE, known | latest)

    step = Step(
        dataset,
        artifact,
        recipe,
        build,
        when_current=remember_source,
        damage=missing_episodes,
        same_inputs=same_source,
    )
    return step


class StoreListing(NamedTuple):
    episodes: frozenset[str] = frozenset()  # their paths
    cameras: tuple[str, ...] = ()
    has_attempts: bool = False


def listing(converted: Step) -> StoreListing:
    """Returns a store's episodes and cameras, without NumPy. Before a new conversion it uses the last one."""
    artifact = converted.artifact
    if receipt := converted.finished() or artifact.published():
        for folder in (artifact.history(receipt.recipe), artifact.folder):
            if not artifact.damaged(receipt, folder):
                return listing_of(folder / MANIFEST, receipt.outputs[MANIFEST])
    return StoreListing()


@lru_cache(1024)
def listing_of(manifest: Path, _digest: str) -> StoreListing:
    """Returns what a manifest lists. It is cached by the file's digest."""
    listed = json.loads(manifest.read_bytes())
    episodes, facts = listed["episodes"], listed.get("about", {}).get("marks", {})
    return StoreListing(
        frozenset(episode["path"] for episode in episodes),
        tuple(sorted({camera for episode in episodes for camera in episode["cameras"]})),
        any(each.get("is_attempt") for each in facts.values()),
    )


def dataset_report(dag: Dag, dataset: str) -> Step:
    """Returns the step that writes a dataset's report."""
    converted = dag.step("convert", dataset)

    def recipe(_: FileDigests) -> Recipe:
        settings = dag.config.dataset(dataset).split_settings()
        split = split_input(dag, dataset, content(converted, "tables"))
        return Recipe(
            "report", _REPORT_VERSION, settings, {"the store": converted.output_digest(MANIFEST), **split}
        )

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
    """Returns the fingerprint of a store's "tables" or "frames", or PENDING if only converting can tell."""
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
    """Returns the hash of the files that a store was read from, or of the address of a download or sample."""
    return converted.recipe.inputs[SOURCE].removeprefix(DECLARED).removesuffix(REREAD)


def _address_digest(source: str) -> str:
    if source.startswith(SIM_SOURCE):
        return fingerprint([source, suite_digest(suite_of(read_source(source)))])
    return fingerprint([source, SAMPLE_VERSION if source.startswith("sample:") else None])


def _merged_digest(recordings: Sequence[Recording], config: DatasetConfig, digests: FileDigests) -> str:
    """Hashes the recordings in order, since the first decides the order of the joints."""
    parts = []
    for each in recordings:
        if (own := settings_of(each, config)) and each.tree:
            names = registry.declare(each.tree, own, digests).names
            parts.append([each.name, registry.digest_of(each.tree, names, digests)])
        elif own and each.copy:
            parts.append([each.name, each.copy.digest()])
        elif own:
            parts.append([each.name, _address_digest(each.source)])
    return DECLARED + fingerprint(parts)


def _source_digest(
    dag: Dag, dataset: str, config: DatasetConfig, artifact: Artifact, digests: FileDigests
) -> str:
    """Returns the digest of the source's content, or the last known one if the source is gone."""
    source, old_store = config.source, legacy.OldStore(config, dag.layout, artifact)
    if isinstance(source, str) and bucket_address(source):
        return _merged_digest(find_recordings(source, dag.layout).recordings, config, digests)
    if isinstance(source, str) and local_source(source) is None:
        return old_store.digest_of_download(_address_digest(source))

    def as_one(tree: FileTree) -> str:
        declared = registry.declare(tree, config, digests)
        digest = DECLARED + registry.digest_of(tree, declared.names, digests)
        return old_store.digest_of_tree(tree, declared, digest)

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
        if isinstance(source, str) and not is_glob(source) and old_store.may_have_read_a_part():
            # An older store may hold just one of this folder's formats. It stays current.
            old = as_one(FileTree.on_disk(Path(source).expanduser(), dag.layout))
            if artifact.finished(store_recipe(config, old)) or artifact.current(store_recipe(config, old)):
                return old
        return _merged_digest(found.recordings, config, digests)
    path = missing[0]
    # A store stays usable when its source is gone, but a mistyped new path must still be an error.
    if (published := artifact.published()) and _was_converted_from(source, artifact):
        present, last = _entry_digests(dag, config, digests), _last_digests(artifact)
        if any(last.get(key, digest) != digest for key, digest in present.items()):
            return DECLARED + fingerprint(present)  # another recording has changed, so the store is stale
        console.warn(f"{path} is not there, so {dataset} is taken as it was last converted.")
        known = _last_digests(artifact) | {_reading(published.recipe): published.recipe.inputs[SOURCE]}
        return known.get(_reading(store_recipe(config, "")), published.recipe.inputs[SOURCE])
    raise InputError(f"{why_missing(path)} Correct datasets.{dataset}.source, or --source.")


def _entry_digests(dag: Dag, config: DatasetConfig, digests: FileDigests) -> dict[str, str]:
    """Hashes each local entry of a list of sources, so that a change shows even while another is gone."""
    reading, entries = _reading(store_recipe(config, "")), listed_sources(config.source)
    return {
        f"{reading} {number}": _merged_digest(
            find_recordings([entry], dag.layout).recordings, config, digests
        )
        for number, entry in enumerate(entries)
        if len(entries) > 1 and local_source(entry) and not missing_entries(entry)
    }


def _reading(recipe: Recipe) -> str:
    """Returns a hash of the settings that decide which of a source's files are read."""
    return fingerprint(flatten({key: value for key, value in recipe.settings.items() if key != "images"}))


def _last_digests(artifact: Artifact) -> dict[str, str]:
    """Returns the source's last known digest for each choice of files."""
    try:
        return dict(json.loads((artifact.folder / _DIGESTS_NOTE).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _spellings(source: str | Sequence[str]) -> list[str]:
    """Hashes a source's absolute path, and two relative forms that survive moving the project."""

    def forms(entry: str) -> list[str]:
        if path := local_source(entry):
            return [str(path.resolve()), portable_source(entry, Path.cwd()), os.path.normpath(entry)]
        return [entry] * (1 if isinstance(source, str) else 3)

    spelt = forms(source) if isinstance(source, str) else zip(*map(forms, source), strict=True)
    return [fingerprint(form) for form in spelt]


def _was_converted_from(source: str | Sequence[str], artifact: Artifact) -> bool:
    """Returns whether the store was converted from this source, by any spelling of its path."""
    try:
        known = (artifact.folder / _SOURCE_NOTE).read_text(encoding="utf-8").split()
        if stored := legacy.unnoted_source(artifact, known):
            known += _spellings(stored)[-1:]
    except (OSError, ValueError, KeyError, TypeError):
        return False
    return not set(known).isdisjoint(_spellings(source))
