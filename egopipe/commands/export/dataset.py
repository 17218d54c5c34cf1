"""`egopipe export --dataset`: write a dataset's curated episodes as a LeRobot v3.0 dataset.

It reads the recordings and not the store, whose frames are cropped and shrunk.
"""

import shutil
import statistics
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from egopipe.base import console
from egopipe.base.addresses import bucket_address
from egopipe.base.errors import InputError
from egopipe.base.files import write_text
from egopipe.base.hashes import FileDigests, fingerprint, signature_of
from egopipe.base.hub import model_name
from egopipe.base.machine import usable_cores
from egopipe.base.uploads import address_of
from egopipe.commands.export.card import CARD, dataset_card
from egopipe.commands.export.dataset_checks import earlier_crops, examine, frame_sizes
from egopipe.commands.export.dataset_videos import write_videos
from egopipe.commands.export.destination import earlier_export, publish
from egopipe.config.datasets import DatasetConfig
from egopipe.data.checks.examine import announce
from egopipe.data.checks.finding import unaccepted
from egopipe.data.lerobot_files.layout import CAMERA, WORK
from egopipe.data.lerobot_files.videos import Video
from egopipe.data.lerobot_files.writer import DatasetWriter, Episode
from egopipe.data.marks import MARK_TYPES, failed_among
from egopipe.data.sources.episode import Source, Table
from egopipe.data.sources.io.timeline import is_rate_guessed
from egopipe.data.sources.opening import checked_table
from egopipe.data.sources.recordings import matches_of
from egopipe.layout import listed_sources
from egopipe.plan.dag import Dag
from egopipe.stages.convert.converter import names_of, refuse_unless_skipped
from egopipe.stages.convert.run import open_in_published_order
from egopipe.stages.convert.survey import Fault, Surveyed, in_order, notes, survey

_STATE, _ACTION = "observation.state", "action"
_MARK_KEYS = {name: name for name in MARK_TYPES} | {"reward": "next.reward", "success": "next.success"}


class _NoDigests(FileDigests):
    """Skips the hashing of frames, which only a store needs."""

    def of_part(self, path: Path, part: str, compute: Callable[[], str]) -> str:
        return ""


def export_dataset(dag: Dag, dataset: str, out: Path, public: bool) -> None:
    """Export a dataset to a folder, or upload it to the hub. The destination is checked first."""
    config, name = dag.config.dataset(dataset), _repository_name(out)
    if not name:
        if public:
            raise InputError("--public applies to an upload, as with --out hf://datasets/owner/name.")
        _refuse_a_folder_among_recordings(config, out)
        earlier_export(out)
    source = open_in_published_order(dag, dataset, config)
    export = _Export(dataset, source, config, dag.threads or usable_cores())
    origin = {"format": "lerobot", "episodes": export.digest(), "generated_data": source.generated}
    if name:  # a repository is made only for a dataset that fits
        from egopipe.commands.export.upload import Repository

        facts, place = Repository(name, public, is_dataset=True).publish(origin, export.write)
    else:
        facts, place = publish(out, origin, export.write), str(out)
    for fact in facts:
        console.notice(fact)
    print(f"{place} is ready, as a LeRobot v3.0 dataset.")


def _repository_name(out: Path) -> str | None:
    """Return the `owner/name` of an address on the hub, with or without `datasets/`, or None for a folder."""
    if out.parts[:1] != ("hf:",):
        return None
    parts = out.parts[2:] if out.parts[1:2] == ("datasets",) else out.parts[1:]
    address = model_name("/".join(parts))
    if not address or address.revision:
        raise InputError(f"Cannot export to hf://{'/'.join(out.parts[1:])}. Write hf://datasets/owner/name.")
    return address.repository


class _Export:
    """A source that is checked, and fits LeRobot's format."""

    def __init__(self, name: str, source: Source, config: DatasetConfig, threads: int) -> None:
        self._name, self._source, self._config, self._threads = name, source, config, threads
        self._valid, self._faults = survey(source, _NoDigests(), threads)
        refuse_unless_skipped(self._faults, source, config)
        self._tables = {each.episode.id: checked_table(each.episode) for each in self._valid}
        self._findings = examine(name, source, config, self._valid, self._tables)
        self._sizes, self._crops = frame_sizes(self._valid), earlier_crops(self._valid)
        # The episodes' rates are all but equal, and a video's rate is a fraction.
        self._fps = float(Fraction(statistics.median(e.fps for e in self._valid)).limit_denominator(1001))

    def digest(self) -> str:
        """Return a hash that changes with the episodes. For their frames it goes by the files' times."""
        episodes = [
            [each.episode.id, each.table_digest, each.marks_digest, each.facts] for each in self._valid
        ]
        cameras = (camera for each in self._valid for camera in each.episode.cameras().values())
        files = dict.fromkeys(file for camera in cameras for file in camera.files())
        signatures = [signature_of(file.stat()) for file in files]
        return fingerprint([self._config.conversion_settings(), episodes, signatures])

    def write(self, folder: Path) -> list[str]:
        """Write the dataset into an empty folder. Returns facts about it, which hold no local path."""
        names = dict(zip((_STATE, _ACTION), names_of(self._valid[0]), strict=True))
        kinds = [str(own[0].kind) for own in unaccepted(self._findings, self._config.accept).values()]
        is_guessed = is_rate_guessed(self._source.notes)
        edits = {CAMERA + camera: {"crop": crop} for camera, crop in self._crops.items()}
        about: dict[str, object] = {"fps_is_guessed": is_guessed}
        about["frame_edits"] = edits  # so that `convert` does not crop twice
        if seeds := self._source.attempted_seeds:
            about["attempted_seeds"] = [*map(list, seeds)]
        with DatasetWriter(folder, self._fps, names, about, error=InputError) as writer:
            writer.check({CAMERA + camera: (*size, 3) for camera, size in self._sizes.items()})
            videos = write_videos(writer, self._valid, self._sizes, self._fps, self._threads, self._refuse)
            valid = [each for each in self._valid if each.episode.id in videos.by_episode]
            for each in valid:
                files = (file for camera in each.episode.cameras().values() for file in camera.files())
                each.file_times.check([each.episode.file, *files])
            tables = {each.episode.id: self._tables[each.episode.id] for each in valid}
            writer.add(_episodes(tables, videos.by_episode))
        shutil.rmtree(folder / WORK)

        self._announce(valid)
        frames = sum(each.length for each in valid)
        episodes = f"{len(valid):,} episodes" if valid[1:] else "one episode"
        origin = "generated data, not a real robot" if self._source.generated else self._source.format
        facts = [
            f"It has {episodes} and {frames:,} frames at {self._fps:.5g} Hz, from {origin}.",
            *(["That rate is assumed, and may be wrong."] if is_guessed else []),
            *videos.notes,
            *(f"Camera {name} shows only the crop {crop['edges']}." for name, crop in self._crops.items()),
        ]
        if kinds:
            facts.append(f"egopipe would not train on it as it is, for these findings: {', '.join(kinds)}.")
        write_text(folder / CARD, dataset_card(self._name, facts))
        return facts

    def _refuse(self, late_faults: Sequence[Fault]) -> None:
        self._faults += late_faults
        refuse_unless_skipped(self._faults, self._source, self._config)

    def _announce(self, valid: Sequence[Surveyed]) -> None:
        """Print what the reader assumed or left out. These texts may name local files."""
        left_out = self._source.left_out
        for note in [
            *([f"Left out: {', '.join(left_out)}."] if left_out else []),
            *notes(self._source, valid),
        ]:
            console.notice(note)
        if self._config.images.crop and not self._crops:
            console.notice(
                "The frames are whole, as a robot sends them. images.crop applies only in egopipe."
            )
        for fault in in_order(self._faults):
            console.warn(f"Episode {fault.episode} is skipped: {fault.message}")
        announce(self._findings, self._config.accept)


def _refuse_a_folder_among_recordings(config: DatasetConfig, out: Path) -> None:
    entries = listed_sources(config.source)
    holders: list[object]
    if address := address_of(out):
        holders = [each for each in map(bucket_address, entries) if f"{address}/".startswith(f"{each}/")]
    else:
        folders = (path for entry in entries for path in matches_of(entry) if path.is_dir())
        holders = [each for each in folders if out.resolve().is_relative_to(each.resolve())]
    if holders:
        raise InputError(
            f"{out} lies in the source {holders[0]}, and egopipe never writes among recordings. Name another "
            "folder with --out."
        )


def _episodes(tables: Mapping[str, Table], videos: Mapping[str, Mapping[str, Video]]) -> list[Episode]:
    """Return the episodes for the writer. A mark that some of them have becomes a column of all."""
    outcomes = {episode: table.outcome for episode, table in tables.items()}
    successes = {episode: True for episode, outcome in outcomes.items() if outcome == "succeeded"}
    successes |= dict.fromkeys(failed_among(outcomes), False)
    marks = {mark for table in tables.values() for mark in table.marks}
    if any(table.is_attempt for table in tables.values()):
        marks.add("intervention")
    episodes = []
    for episode, table in tables.items():
        vectors = {_STATE: table.state, _ACTION: table.action}
        columns = {key: rows for key, rows in vectors.items() if rows is not None}
        listed: dict[str, Any] = {"source_episode": episode}
        for mark in sorted(marks):
            columns[_MARK_KEYS[mark]] = table.marks.get(mark, np.zeros(table.length, MARK_TYPES[mark]))
        if "success" in marks - table.marks.keys():
            columns[_MARK_KEYS["success"]][-1] = successes.get(episode, False)
        if successes:
            listed["success"] = successes.get(episode)
        if "intervention" in marks:
            listed["is_attempt"] = bool(table.is_attempt)
        episodes.append(Episode(columns, _tasks(table), videos[episode], listed))
    return episodes


def _tasks(table: Table) -> list[str]:
    """Return each frame's instruction."""
    texts = table.tasks or (table.label or "",)
    if table.task_index is None:
        return [texts[0]] * table.length
    return [texts[number] for number in table.task_index.tolist()]
