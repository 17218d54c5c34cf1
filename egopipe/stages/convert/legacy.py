"""Keeps the stores and receipts of releases 0.1 and 0.2 usable. No other part of `convert` knows of them.

Release 0.1 hashed a source's whole folder and nothing beside it, and chose other default columns and cameras
for some formats. Both misread some sources. Their stores stay current unless today's readers would give
different episodes, and 0.1's keep their columns and cameras when they are repaired or extended.

`status` imports this module, so whatever needs NumPy is imported on use.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from egopipe.base.errors import InputError
from egopipe.base.hashes import FileDigests, visible_files
from egopipe.base.machine import usable_cores
from egopipe.base.text import plain_task
from egopipe.config.datasets import DatasetConfig
from egopipe.config.findings import kind_and_text, stopping
from egopipe.data.sources import registry
from egopipe.data.sources.formats import hdf5, lerobot, replay, video
from egopipe.data.sources.formats.vocabulary import DROID_SPARE_CAMERA
from egopipe.data.sources.limits import MachineFault
from egopipe.data.sources.listing import FileTree
from egopipe.data.sources.recordings import find_recordings, missing_entries
from egopipe.data.sources.registry import DetectedFormat, Format
from egopipe.layout import MANIFEST, Layout
from egopipe.plan.artifacts import Artifact, Receipt, Recipe
from egopipe.plan.steps import Step
from egopipe.stages.convert.recipe import DECLARED, REREAD, SOURCE, store_recipe

if TYPE_CHECKING:
    from egopipe.data.store.manifest import Manifest
    from egopipe.stages.convert.episodes import PlannedEpisode

# Facts in a receipt. Release 0.1 wrote neither.
_READERS = {"readers": 3}  # 0.2 wrote 2
_DETECTION = {"detection": 2}  # it has today's default columns and cameras
# Release 0.2 said this of any gap. Only the source can show that one is harmless.
_GAPS = ("Training takes the rows for evenly spaced", "The rows there repeat the message before")
# Releases 0.1 and 0.2 stored their warnings without a kind. These are the ones that stop training,
# in those releases' words. Do not reword them along with today's messages.
_KINDS_BY_PHRASE = {
    **dict.fromkeys(_GAPS, "uneven_rows"),
    "name the state's dimensions differently": "joint_order",
    "name the action's dimensions differently": "joint_order",
    "so some rows may get the wrong frame": "out_of_sync",
    "get the wrong video frames": "out_of_sync",
    "the rows show them too early": "out_of_sync",
    "with red and blue exchanged": "swapped_colors",
    "as OpenGL's, upside down": "turned_camera",
    "No state shows whether they are": "wrong_action",
    "and the other side is read too": "missing_values",
    "it is declared but has no files": "missing_values",
    "is read as a whole number": "other_units",
    "Check the rows' order": "uneven_rows",
    "Check that the rows are in order": "uneven_rows",
    "so all have the first": "wrong_task",
}
_RATES = re.compile(r"recorded at (\S+) Hz by their timestamps, and are labelled (\S*\d)")


def reader_warnings(store: "Manifest", config: DatasetConfig, layout: Layout, conversion: Step) -> list[str]:
    """Returns the readers' warnings on a store's source, each with its kind.

    Earlier releases did not store how long a gap is, that a rate is a guess, or that RLDS's actions were
    joined. So such a store's source is surveyed again, once, if it is at hand.
    """
    about, receipt = store.about, conversion.finished()
    stored, kind = list(with_kinds(about["warnings"])), str(about.get("format"))
    is_in_doubt = kind.startswith(("RLDS", "HDF5")) or any(gap in text for gap in _GAPS for text in stored)
    if not (receipt and is_in_doubt) or _READERS.items() <= receipt.facts.items():
        return stored
    if missing_entries(config.source) or _lacks_its_download(about, layout):
        return stored
    digests = conversion.artifact.digests

    def survey_again() -> str:
        from egopipe.data.sources.opening import open_source
        from egopipe.stages.convert.health import survey_warnings
        from egopipe.stages.convert.survey import survey

        is_from_0_1 = _DETECTION.keys().isdisjoint(receipt.facts)
        source = open_source(
            config.source, _with_old_defaults(config, store) if is_from_0_1 else config, layout
        )
        return json.dumps(survey_warnings(source, survey(source, digests, usable_cores())[0]))

    try:
        return list(json.loads(digests.of_part(conversion.output(MANIFEST), "warnings", survey_again)))
    except (InputError, MachineFault):  # such as a machine without the reader's package
        return stored


def _lacks_its_download(about: Mapping[str, Any], layout: Layout) -> bool:
    revision = about.get("revision")
    return bool(revision) and not any(layout.sources.glob(f"hub/*/*/{revision}"))


def with_kinds(warnings: Sequence[str]) -> Iterator[str]:
    """Yields a manifest's warnings, each with the kind that today's readers would have given it."""
    from egopipe.data.sources.io.timeline import same_rate

    for warning in warnings:
        kind = next((kind for phrase, kind in _KINDS_BY_PHRASE.items() if phrase in warning), None)
        if (rates := _RATES.search(warning)) and not same_rate(*map(float, rates.groups())):
            kind = "wrong_rate"
        yield stopping(kind, warning) if kind and not kind_and_text(warning)[0] else warning


def version_facts(has_current_defaults: bool) -> dict[str, int]:
    """Returns the facts that tell a new store's receipt from an old one."""
    return _READERS | _DETECTION if has_current_defaults else _READERS


def unnoted_source(artifact: Artifact, noted: Sequence[str]) -> str | None:
    """Returns the source in the manifest if its note has only the absolute path, as release 0.1 wrote it."""
    return json.loads(artifact.paths[0].read_bytes())["about"]["source"] if len(noted) == 1 else None


class OldStore:
    """Gives a source the digest that release 0.1 gave it, for as long as that release's store is right."""

    def __init__(self, config: DatasetConfig, layout: Layout, artifact: Artifact) -> None:
        self._config, self._layout, self._artifact = config, layout, artifact
        published = artifact.published()
        self._published = published.recipe.inputs[SOURCE].removesuffix(REREAD) if published else DECLARED

    def may_have_read_a_part(self) -> bool:
        """Returns whether the store is from a time when a folder of mixed formats was read in just one."""
        published = self._artifact.published()
        return published is not None and _DETECTION.keys().isdisjoint(published.facts)

    def digest_of_tree(self, tree: FileTree, detected: DetectedFormat, todays: str) -> str:
        """Returns the old digest of a local source while it is still valid, and otherwise today's."""
        old, results = self._published, self._layout.root
        if old.startswith(DECLARED) or old != self._artifact.digests.of_tree(tree.path, skip=results):
            return todays
        skipped = results.resolve()
        hashed = set(visible_files(tree.path, lambda folder: folder == skipped)) or {tree.path}
        unhashed = any(file not in hashed and file.exists() for file in map(tree.file, detected.names))
        is_suspect = unhashed or _may_be_misread(detected.format, tree, self._config)
        return todays if is_suspect and not self._matches_source(old, todays) else old

    def digest_of_download(self, address: str) -> str:
        """Returns the digest of a hub dataset or a sample: that of its address, unless it was misread."""
        corrected = DECLARED + address
        if self._published == corrected:
            return corrected
        manifest = self._manifest(address) if self._has_old_readers(address) else None
        revision = json.loads(manifest.read_bytes())["about"].get("revision") if manifest else None
        for copy in self._layout.sources.glob(f"hub/*/*/{revision}") if revision else ():
            tree = FileTree.on_disk(copy)
            kind = registry.declare(tree, self._config, self._artifact.digests).format
            if _may_be_misread(kind, tree, self._config) and not self._matches_source(address, corrected):
                return corrected
        return address

    def _receipt(self, digest: str) -> Receipt | None:
        recipe = store_recipe(self._config, digest)
        return self._artifact.current(recipe) or self._artifact.finished(recipe)

    def _has_old_readers(self, digest: str) -> bool:
        receipt = self._receipt(digest)
        return receipt is not None and _READERS.keys().isdisjoint(receipt.facts)

    def _manifest(self, digest: str) -> Path | None:
        artifact, recipe = self._artifact, store_recipe(self._config, digest)
        if artifact.current(recipe):
            return artifact.folder / MANIFEST
        return artifact.history(recipe) / MANIFEST if artifact.finished(recipe) else None

    def _matches_source(self, old: str, todays: str) -> bool:
        """Returns whether today's readers would give the finished store. The answer is cached."""
        manifest, digests = self._manifest(old), self._artifact.digests
        if manifest is None:
            return False

        def compare() -> str:
            generation = receipt.facts.get("generation", 0) if (receipt := self._receipt(old)) else 0
            return str(
                _would_give(manifest, self._config, self._layout, digests, generation, is_from_0_1=True)
            )

        part = f"holds {store_recipe(self._config, todays).fingerprint}"
        return digests.of_part(manifest, part, compare) == "True"


def unless_misread(recipe: Recipe, config: DatasetConfig, layout: Layout, artifact: Artifact) -> Recipe:
    """Returns a store's recipe, or a variant of it if an earlier release misread the source for it."""
    digest, published = recipe.inputs[SOURCE], artifact.published()
    variant = replace(recipe, inputs={**recipe.inputs, SOURCE: digest.removesuffix(REREAD) + REREAD})
    if artifact.finished(variant) or (
        published and published.recipe.inputs[SOURCE] == variant.inputs[SOURCE]
    ):
        return variant
    current = artifact.current(recipe)
    receipt = current or artifact.finished(recipe)
    if not receipt or _READERS.items() <= receipt.facts.items() or missing_entries(config.source):
        return recipe
    manifest = (artifact.folder if current else artifact.history(recipe)) / MANIFEST

    def compare() -> str:
        stored = json.loads(manifest.read_bytes())
        if not (
            _may_be_misread_by_0_2(stored, layout)
            or _may_hold_attempts(stored["about"], config, layout)
            or _may_lack_poses(stored["about"], config, layout)
        ):
            return "True"
        generation, is_from_0_1 = (
            receipt.facts.get("generation", 0),
            _DETECTION.keys().isdisjoint(receipt.facts),
        )
        return str(_would_give(manifest, config, layout, artifact.digests, generation, is_from_0_1))

    try:
        is_right = artifact.digests.of_part(manifest, f"holds {variant.fingerprint}", compare) == "True"
    except MachineFault:  # such as a machine without the reader's package, which can only use the store
        return recipe
    return recipe if is_right else variant


def _may_be_misread_by_0_2(manifest: dict[str, Any], layout: Layout) -> bool:
    """Returns whether release 0.2's readers could have spoilt a store whose source is at hand."""
    about = manifest["about"]
    if manifest["generated"] or _lacks_its_download(about, layout):
        return False
    tasks = {task for episode in manifest["episodes"] for task in episode["tasks"]}
    plain = set(map(plain_task, tasks))
    has_odd_tasks = len(plain) < len(tasks) or plain != set(map(str.strip, tasks))
    return bool(has_odd_tasks or about.get("skipped") or re.search("ROS|HDF5|RLDS", str(about.get("format"))))


def _may_hold_attempts(about: Mapping[str, Any], config: DatasetConfig, layout: Layout) -> bool:
    """Returns whether a store's source is at hand and shows signs of attempts, which 0.2 did not know."""
    if _lacks_its_download(about, layout):
        return False
    if "intervention" in str(about.get("left_out")).lower():
        return True
    trees = (each.tree for each in find_recordings(config.source, layout).recordings if each.tree)
    return any(lerobot.is_of_a_policy(tree.peek(lerobot.INFO)) for tree in trees)


def _may_lack_poses(about: Mapping[str, Any], config: DatasetConfig, layout: Layout) -> bool:
    """Returns whether a store of plain videos has files beside them that may be EgoDex's poses."""
    if about.get("format") != "plain video" or _lacks_its_download(about, layout):
        return False
    trees = (each.tree for each in find_recordings(config.source, layout).recordings if each.tree)
    return any(any(hdf5.EGODEX.files(tree, config)) for tree in trees)


def _may_be_misread(kind: Format | None, tree: FileTree, config: DatasetConfig) -> bool:
    """Returns whether one of the faults of release 0.1's readers could have affected this source."""
    if kind is lerobot.LEROBOT:
        # Unnumbered rows were taken in file order, and skipping hid an episode list with a wrong file.
        info = tree.peek(lerobot.INFO)
        if config.on_bad_episode == "skip" and str(info.get("codebase_version")).endswith("3.0"):
            return True
        features = info.get("features")
        return not (isinstance(features, dict) and isinstance(features.get("frame_index"), dict))
    if kind is replay.REPLAY_BUFFER:
        # Timestamps were not used for each episode's rate or to pair rows with videos.
        may_have_timestamps = bool(tree.matching(r"(?i)(.*/)?data/timestamp/.*|.*\.zip"))
        return may_have_timestamps or tree.path.name.startswith("replay_buffer.")
    if kind is video.PLAIN_VIDEO:
        # Some tables were misread. A single video's table was not hashed, and may have been deleted since.
        return tree.path != tree.folder or not video.lacks_tables(tree, config)
    return False


def _would_give(
    manifest: Path,
    config: DatasetConfig,
    layout: Layout,
    digests: FileDigests,
    generation: int,
    is_from_0_1: bool,
) -> bool:
    """Returns whether converting the source would give this manifest's episodes. It decodes no frames."""
    from egopipe.data.sources.opening import open_source
    from egopipe.data.store.manifest import read_manifest
    from egopipe.stages.convert.converter import names_of, refuse_unless_skipped
    from egopipe.stages.convert.episodes import PlannedEpisode
    from egopipe.stages.convert.survey import survey

    stored = read_manifest(manifest)
    config = _with_old_defaults(config, stored) if is_from_0_1 else config
    try:
        source = open_source(config.source, config, layout)
        valid, faults = survey(source, digests, usable_cores())
        refuse_unless_skipped(faults, source, config)
    except InputError:
        return False
    if any(each.facts.get("is_attempt") for each in valid):
        return False
    # A demonstration's marks change no model, so a store is not converted again for them alone.
    paths = [
        PlannedEpisode(replace(each, marks_digest=None), config.images, generation).path for each in valid
    ]
    same_names = names_of(valid[0]) == (stored.state_names, stored.action_names)
    return same_names and paths == [episode.path for episode in stored.episodes]


def published_manifest(artifact: Artifact) -> "Manifest | None":
    """Returns the published store's manifest if it has the old default columns and cameras, else None."""
    from egopipe.data.store.manifest import read_manifest

    receipt = artifact.published()
    if receipt and _DETECTION.keys().isdisjoint(receipt.facts):
        with suppress(InputError):
            return read_manifest(artifact.history(receipt.recipe) / MANIFEST)
    return None


def settings_to_rebuild(config: DatasetConfig, old: "Manifest | None") -> DatasetConfig:
    """Returns the settings with which to read the source: `config` itself, unless old defaults are kept.

    They are kept while the settings that choose columns, cameras and rate are as they were, so that
    repairing or extending a store does not change what its models take as input.
    """
    before = _settings_of(old) if old else None
    keys = ("source", "state", "cameras", "fps", "true_fps", "rename_cameras", "resample")
    if old and before and all(getattr(before, key) == getattr(config, key) for key in keys):
        return _with_old_defaults(config, old)
    return config


def plans_of(
    old: "Manifest | None", layout: Layout, digests: FileDigests, generation: int
) -> list["PlannedEpisode"]:
    """Returns the episodes that an old store's settings give today, so that its images can be reused.

    Release 0.1 did not record what a shard was made from, but a matching episode path proves it.
    """
    from egopipe.data.sources.opening import open_source
    from egopipe.stages.convert.episodes import PlannedEpisode
    from egopipe.stages.convert.survey import survey

    if not old or not (before := _settings_of(old)):
        return []
    settings = _with_old_defaults(before, old)
    try:
        valid, _ = survey(open_source(settings.source, settings, layout), digests, usable_cores())
    except InputError:  # those settings no longer fit the source
        return []
    return [PlannedEpisode(replace(each, marks_digest=None), settings.images, generation) for each in valid]


def _settings_of(store: "Manifest") -> DatasetConfig | None:
    with suppress(KeyError, ValueError):
        return DatasetConfig.model_validate(store.about["settings"] | {"source": store.about["source"]})
    return None


def _with_old_defaults(config: DatasetConfig, store: "Manifest") -> DatasetConfig:
    """Returns the settings with an old store's columns, cameras and rate, where today's defaults differ."""
    from egopipe.data.checks.legacy import droids_state_is_left_out

    kind, state = str(store.about.get("format")), tuple(store.about.get("state_columns", ()))
    cameras = tuple(dict.fromkeys(name for episode in store.episodes for name in episode.cameras))
    if kind.startswith("EgoVerse"):
        was_detected = config.action is None and store.about["settings"].get("action") is None
        action = tuple(store.about["action_columns"]) if was_detected else config.action
        return config.model_copy(update={"state": state, "action": action})
    if kind.startswith("LeRobot") and (DROID_SPARE_CAMERA in cameras or droids_state_is_left_out(store)):
        return config.model_copy(update={"state": state, "cameras": cameras})
    if kind != "robomimic HDF5":
        return config
    detected: dict[str, Any] = {"state": state, "cameras": cameras}
    if len(rates := {episode.fps for episode in store.episodes}) == 1:
        detected |= {"true_fps": rates.pop(), "fps": None}
    return config.model_copy(update=detected)
