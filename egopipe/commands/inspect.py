"""`egopipe inspect`: report what a source holds, what would be chosen, and what is wrong with it."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from egopipe.base.errors import InputError
from egopipe.base.hashes import FileDigests
from egopipe.base.machine import usable_cores
from egopipe.base.text import some, storable
from egopipe.base.threads import in_parallel
from egopipe.config.datasets import DatasetConfig, ImageSettings, ReadSettings
from egopipe.data.checks.examine import Checker, announce
from egopipe.data.checks.finding import Finding, keeping_settings, stop_texts
from egopipe.data.sources.episode import Source, dimensions_text
from egopipe.data.sources.opening import checked_table, open_source
from egopipe.layout import Layout, listed_sources
from egopipe.stages.convert.cropped_out import proposal_line
from egopipe.stages.convert.crops import QUICK_FRAMES, propose_for_source
from egopipe.stages.convert.episodes import PlannedEpisode
from egopipe.stages.convert.health import CameraWatch, camera_findings, survey_warnings
from egopipe.stages.convert.survey import Fault, Surveyed, mark_counts, notes, refusal, survey

_HASHED_BYTES = 500_000_000
_DECODED_PIXELS = 250_000_000
_DECODED_EPISODES, _DECODED_FRAMES_AT_LEAST = 24, 100
_PREVIEW = ImageSettings(size=64, codec="raw")
_PLACE_IN_A_COLUMN = re.compile(r"\.[0-9]+$")
_TASKS_SHOWN, _JOINTS_SHOWN = 5, 32


class _BriefDigests(FileDigests):
    """Digests that stop hashing after a budget of bytes.

    Inspecting needs only the faults that reading finds, and not the hashes.
    """

    def __init__(self) -> None:
        super().__init__()
        self._seen: set[Path] = set()
        self._bytes = 0

    def of_part(self, path: Path, part: str, compute: Callable[[], str]) -> str:
        if path not in self._seen:
            self._seen.add(path)
            self._bytes += path.stat().st_size
        return compute() if self._bytes <= _HASHED_BYTES else ""


def inspect_source(source: str | Sequence[str], settings: ReadSettings, layout: Layout) -> None:
    opened = open_source(source, settings, layout)
    sound, faults = survey(opened, _BriefDigests(), usable_cores())
    counts, decoding_faults = _decode_some(sound)
    dataset = DatasetConfig.model_construct(**{**dict(settings), "source": source})
    findings = [
        *map(Finding.of_warning, survey_warnings(opened, sound)),
        *camera_findings(counts, partial(_motion_of, sound), source),
        *table_findings(opened, sound, dataset, not faults),
    ]
    findings = keeping_settings(findings, dataset)
    harmless = [("Note", each.text) for each in findings if each.is_note and each.text]
    facts = [*_facts(opened, sound), *_crop_facts(sound, dataset)]

    print(storable(", ".join(listed_sources(source))))
    for label, text in (*facts, *harmless):
        print(f"  {label:<11}{storable(text)}")
    if counts:
        frames = sum(found["frames"] for cameras in counts.values() for found in cameras.values())
        print(
            f"  {'Decoded':<11}{frames:,} frames of {len(counts)} episodes; convert checks them all",
            flush=True,
        )
    stops = stop_texts(announce(findings, dataset.accept))
    if faults or decoding_faults:
        raise refusal(faults + decoding_faults, len(opened.episodes))
    if stops:
        counted = f"{len(stops)} warnings" if stops[1:] else "warning"
        print(f"It can be converted, but the {counted} above will stop training.")
    else:
        print("No faults found.")


def _motion_of(sound: Sequence[Surveyed], episode: str) -> np.ndarray | None:
    table = checked_table(next(each.episode for each in sound if each.episode.id == episode))
    return table.action if table.state is None else table.state


def table_findings(
    source: Source, sound: Sequence[Surveyed], settings: DatasetConfig, is_whole: bool
) -> list[Finding]:
    """Run the data checks on the sound episodes.

    If some are damaged (not `is_whole`), a holdout list may name absent episodes, so the split is not
    checked.
    """
    checker = Checker(settings, source.left_out)
    for each in sound:
        digests = (footage.digest for footage in each.footage.values())
        checker.add(each.episode.id, checked_table(each.episode), digests)
    cameras = list(dict.fromkeys(name for each in sound for name in each.footage))
    is_split = is_whole or settings.episodes.holdout is None
    return checker.recording_findings(cameras, bool(cameras), is_split) + checker.action_findings()


def _facts(source: Source, sound: Sequence[Surveyed]) -> Iterator[tuple[str, str]]:
    revision = f", revision {source.revision}" if source.revision else ""
    yield "Format", f"{source.format}{revision}{', generated' if source.generated else ''}"
    ids = [episode.id for episode in source.episodes]
    usable = f", {len(sound)} of them usable" if len(sound) < len(ids) else ""
    yield "Episodes", f"{len(ids)}{usable} ({ids[0]}{f' to {ids[-1]}' if len(ids) > 1 else ''})"
    if sound:
        lengths = [each.length for each in sound]
        rates = _span([each.fps for each in sound])
        yield "Frames", f"{sum(lengths):,} at {rates} fps; {_span(lengths)} in an episode"
        for label, width, columns in zip(
            ("State", "Action"), sound[0].widths, (source.state_columns, source.action_columns), strict=True
        ):
            yield label, dimensions_text(width, columns) if width else "none"
            extent = getattr(sound[0], label.lower())
            if extent and extent.names and not all(map(_PLACE_IN_A_COLUMN.search, extent.names)):
                yield "", some(extent.names, _JOINTS_SHOWN)
    yield from _camera_facts(sound)
    tasks = Counter(task for each in sound for task in each.tasks)
    yield from (
        ("Task", f"{task if task.strip() else repr(task)} ({count} of {len(sound)} episodes)")
        for task, count in tasks.most_common(_TASKS_SHOWN)
    )
    if len(tasks) > _TASKS_SHOWN:
        yield "", f"and {len(tasks) - _TASKS_SHOWN} more tasks"
    yield from mark_counts(sound).items()
    yield from (("Left out", entry) for entry in source.left_out)
    yield from (("Note", note) for note in notes(source, sound))


def _camera_facts(sound: Sequence[Surveyed]) -> Iterator[tuple[str, str]]:
    for name in dict.fromkeys(name for each in sound for name in each.footage):
        footage = [each.footage[name] for each in sound if name in each.footage]
        kinds = Counter(f"{found.height}x{found.width} {found.codec}" for found in footage)
        others = f" and {len(kinds) - 1} other kinds" if len(kinds) > 1 else ""
        skew = max(found.worst_skew_s for found in footage)
        timing = f"frame times within {skew * 1000:.1f} ms of the rows' times"
        yield "Camera", f"{name}: {kinds.most_common(1)[0][0]}{others}, {timing}"


def _crop_facts(sound: Sequence[Surveyed], settings: DatasetConfig) -> Iterator[tuple[str, str]]:
    if sum(each.length for each in sound) > QUICK_FRAMES:
        if any(each.footage for each in sound):
            yield "Crop", "`egopipe init` proposes one, which takes a look at every frame"
    elif crops := propose_for_source(sound, settings, usable_cores()):
        cameras = dict.fromkeys(name for each in sound for name in each.footage)
        yield "Crop", f"all that changes is within `{proposal_line(settings.images, cameras, crops, sound)}`"


def _span(values: Sequence[float]) -> str:
    return " to ".join(dict.fromkeys(f"{value:g}" for value in (min(values), max(values))))


def _decode_some(sound: Sequence[Surveyed]) -> tuple[dict[str, dict[str, Any]], list[Fault]]:
    """Watches the cameras of evenly spread episodes, within a budget of pixels."""
    with_cameras = [each for each in sound if each.footage]
    if not with_cameras:
        return {}, []
    pixels = max(sum(found.height * found.width for found in each.footage.values()) for each in with_cameras)
    frames = max(_DECODED_PIXELS // pixels, _DECODED_FRAMES_AT_LEAST)
    episodes = min(_DECODED_EPISODES, 1 + frames // max(each.length for each in with_cameras))
    jobs = [PlannedEpisode(each, _PREVIEW) for each in with_cameras[:: -(-len(with_cameras) // episodes)]]
    findings: dict[str, dict[str, Any]] = {job.id: {} for job in jobs}
    faults = []

    def watch(task: tuple[PlannedEpisode, str]) -> None:
        job, camera = task
        watched = CameraWatch()
        try:
            for frame in islice(job.encoded(camera), frames):
                watched.see(frame)
            findings[job.id][camera] = watched.findings()
        except InputError as error:
            faults.append(Fault(job.id, str(error)))

    in_parallel(watch, [(job, camera) for job in jobs for camera in job.targets], usable_cores())
    return findings, faults
