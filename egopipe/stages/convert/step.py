"""What a store and its report depend on."""

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from egopipe.base import console
from egopipe.base.errors import InputError
from egopipe.base.files import write_text
from egopipe.base.hashes import FileDigests, fingerprint
from egopipe.layout import MANIFEST, SAMPLE_VERSION, local_source, portable_source
from egopipe.plan.artifacts import Artifact, Recipe
from egopipe.plan.steps import PENDING, Build, Step, ensure, setting_changes

if TYPE_CHECKING:
    from egopipe.data.store import Store
    from egopipe.stages.dag import Dag

# Raise a stage's version when the same inputs and settings come to give another result.
VERSION = 1
_REPORT_VERSION = 1
_SOURCE = "the source's content"
_SOURCE_NOTE = ".source"


def conversion(dag: "Dag", dataset: str) -> Step:
    config, artifact = dag.config.dataset(dataset), dag.artifact("convert", dag.layout.dataset(dataset))

    def recipe(digests: FileDigests) -> Recipe:
        inputs = {_SOURCE: _source_digest(dag, dataset, artifact, digests)}
        return Recipe("convert", VERSION, config.conversion_settings(), inputs)

    def build(build: Build) -> dict[str, Any]:
        from egopipe.stages.convert.run import build_store

        return build_store(dag, dataset, build)

    def needs_repair() -> bool:
        from egopipe.stages.convert.run import is_damaged

        return is_damaged(dag.step("convert", dataset), thorough=False)

    def remember_source() -> None:
        note, spellings = artifact.folder / _SOURCE_NOTE, "\n".join(_spellings(config.source))
        if not note.exists() or note.read_text(encoding="utf-8") != spellings:
            write_text(note, spellings)

    return Step(dataset, artifact, recipe, build, when_current=remember_source, needs_repair=needs_repair)


def dataset_report(dag: "Dag", dataset: str) -> Step:
    converted = dag.step("convert", dataset)

    def recipe(_: FileDigests) -> Recipe:
        settings = {"holdout": dag.config.dataset(dataset).holdout}
        return Recipe("report", _REPORT_VERSION, settings, {"the store": converted.output_digest(MANIFEST)})

    def build(build: Build) -> None:
        from egopipe.stages.convert.run import build_report

        build_report(dag, dataset, build)

    return Step(dataset, dag.artifact("report", dag.layout.dataset(dataset)), recipe, build, [converted])


def ensure_store(dag: "Dag", dataset: str) -> "Store":
    """Make a dataset's store and its report current, and open the store."""
    from egopipe.stages.convert.run import converted_store

    ensure(dag.step("report", dataset))
    return converted_store(dag, dataset)


def content(converted: Step, part: str) -> str:
    """The fingerprint that a store's "tables" or "frames" will have, if that is known before converting."""
    if receipt := converted.finished():
        return receipt.facts[part]
    published = converted.artifact.published()
    if part == "tables" and published:
        old, new = published.recipe, converted.recipe
        only_images = all(key.startswith("images.") for key in setting_changes(old.settings, new.settings))
        if only_images and (old.version, old.inputs) == (new.version, new.inputs):
            return published.facts[part]
    return PENDING


def _source_digest(dag: "Dag", dataset: str, artifact: Artifact, digests: FileDigests) -> str:
    source = dag.config.dataset(dataset).source
    path = local_source(source)
    if path is None:
        return fingerprint([source, SAMPLE_VERSION if source.startswith("sample:") else None])
    if path.exists():
        return digests.of_tree(path, skip=dag.layout.root)
    # A store outlives its source, but must not stand in for a new path that is mistyped.
    if (published := artifact.published()) and _was_converted_from(source, artifact):
        console.warn(f"{path} is not there, so {dataset} is taken as it was last converted.")
        return published.recipe.inputs[_SOURCE]
    raise InputError(f"{path} does not exist. Correct datasets.{dataset}.source, or --source.")


def _spellings(source: str) -> list[str]:
    """Hashes of a source's absolute path and of the two forms that stay the same when the project moves."""
    path = local_source(source)
    forms = (
        [str(path.resolve()), portable_source(source, Path.cwd()), os.path.normpath(source)] if path else []
    )
    return [fingerprint(form) for form in forms or [source]]


def _was_converted_from(source: str, artifact: Artifact) -> bool:
    try:
        known = (artifact.folder / _SOURCE_NOTE).read_text(encoding="utf-8").split()
        if len(known) == 1:  # release 0.1.0 noted the absolute path alone
            known += _spellings(json.loads(artifact.paths[0].read_bytes())["about"]["source"])[-1:]
    except (OSError, ValueError, KeyError, TypeError):
        return False
    return not set(known).isdisjoint(_spellings(source))
