"""Converts a source: writes the episodes that the store lacks, and builds the manifest."""

import errno
import shutil
import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

from egopipe.base import console
from egopipe.base.errors import EgopipeError, InputError, suggest
from egopipe.base.files import PARTIAL_SUFFIX, exclusive, size_text
from egopipe.base.hashes import FileDigests
from egopipe.base.machine import provenance
from egopipe.base.text import storable
from egopipe.base.threads import in_parallel
from egopipe.config.datasets import DatasetConfig, ImageSettings
from egopipe.data.sources.episode import Source
from egopipe.data.store.manifest import FACTS_KEY, INTRINSICS_KEY, EpisodeRecord, Manifest
from egopipe.data.store.verify import damage_in
from egopipe.data.store.writing import committed_record
from egopipe.images import Crop
from egopipe.layout import EPISODES, for_each_source
from egopipe.stages.convert.cropped_out import CROPPED_OUT, crops_to_check, cut_changes
from egopipe.stages.convert.crops import whole_frames
from egopipe.stages.convert.encoding import Target
from egopipe.stages.convert.episodes import PlannedEpisode, write_episodes
from egopipe.stages.convert.health import episode_warnings, survey_warnings
from egopipe.stages.convert.sharing import with_stored_images
from egopipe.stages.convert.survey import Fault, Surveyed, in_order, mark_counts, notes, refusal, survey


def convert(
    source: Source,
    config: DatasetConfig,
    folder: Path,
    digests: FileDigests,
    threads: int,
    generation: int = 0,
    earlier: Callable[[], Sequence[PlannedEpisode]] | None = tuple,
) -> Manifest:
    """Stores the source's episodes, and returns the manifest. The caller holds the lock and writes it.

    `earlier` returns other plans of this source whose stored images can be reused. With None, nothing is
    reused and every frame is decoded.
    """
    _wait_for_parts(folder)
    valid, faults = survey(source, digests, threads)
    refuse_unless_skipped(faults, source, config)
    _check_cropped_cameras(valid, config.images)
    for interrupted in (folder / EPISODES).glob(f".*{PARTIAL_SUFFIX}"):
        shutil.rmtree(interrupted, ignore_errors=True)
    checked = crops_to_check(valid, config.images)
    records, late_faults = store_episodes(
        valid, config.images, checked, folder, digests, threads, generation, earlier
    )
    faults += late_faults
    refuse_unless_skipped(faults, source, config)

    valid = [each for each in valid if each.episode.id in records]
    ordered = tuple(records[each.episode.id] for each in valid)
    state_names, action_names = names_of(valid[0])
    about = _about(source, config, valid, ordered, faults)
    if cut := cut_changes(valid, ordered, checked, threads):
        about[CROPPED_OUT] = cut
    return Manifest(
        generated=source.generated,
        state_names=state_names,
        action_names=action_names,
        about=storable(about),
        episodes=ordered,
    )


def store_episodes(
    valid: Sequence[Surveyed],
    settings: ImageSettings,
    checked: Collection[str],
    folder: Path,
    digests: FileDigests,
    threads: int,
    generation: int,
    earlier: Callable[[], Sequence[PlannedEpisode]] | None = tuple,
) -> tuple[dict[str, EpisodeRecord], list[Fault]]:
    """Writes the episodes that the store lacks, and watches the `checked` cameras outside their crops.

    Returns all records by id, and the faults found in decoding.
    """
    jobs = [PlannedEpisode(each, settings, generation, checked_crops=checked) for each in valid]
    intact = in_parallel(lambda job: _intact_record(folder, job, digests), jobs, threads)
    records = {record.id: record for record in intact if record}
    pending = [job for job in jobs if job.id not in records]
    if not pending:
        console.notice(f"All {len(records)} episodes are already in the store.")
        return records, []
    if earlier:
        pending = with_stored_images(pending, folder, digests, earlier())
    written, faults = _write(folder, pending, len(records), threads)
    return records | {record.id: record for record in written}, faults


def _check_cropped_cameras(valid: Sequence[Surveyed], settings: ImageSettings) -> None:
    cameras = sorted({name for each in valid for name in each.footage})
    for name in settings.crop if isinstance(settings.crop, dict) else ():
        if name not in cameras:
            raise InputError(f"images.crop names {name!r}, which is no camera here. {suggest(name, cameras)}")
    # Frames that come cropped cannot be cropped otherwise, so all others must get their crop.
    earlier = {
        name: (found.crop, each) for each in valid for name, found in each.footage.items() if found.crop
    }
    for name, (crop, first) in earlier.items():
        stated = settings.crop_of(name)
        own = [each.footage[name].crop for each in valid if name in each.footage]
        edges = [other["edges"] if other else stated or () for other in own] + [stated or crop["edges"]]
        if any(list(other) != crop["edges"] for other in edges):
            raise InputError(
                f"{first.episode.file} holds only the crop {crop['edges']} of the camera {name}. Set "
                "images.crop to that, and leave out any recording that has another."
            )


def _crops(valid: Sequence[Surveyed], settings: ImageSettings) -> dict[str, Crop]:
    """Returns each cropped camera's crop, with the size of its largest whole frames."""
    footage = [(name, found) for each in valid for name, found in each.footage.items()]
    sizes = sorted((found.height, found.width, name) for name, found in footage)
    return {
        name: Crop(edges=list(edges), whole=[height, width])
        for height, width, name in sizes
        if (edges := settings.crop_of(name))
    } | {name: found.crop for name, found in footage if found.crop}


def _intrinsics(episode: Surveyed, record: EpisodeRecord, settings: ImageSettings) -> dict[str, Any]:
    """Returns the matrix for the stored frames of each camera that has intrinsics."""
    matrices = {}
    for name in sorted(episode.intrinsics.keys() & record.cameras.keys()):
        found, stored = episode.footage[name], record.cameras[name]
        height, width = found.crop["whole"] if found.crop else (found.height, found.width)
        edges = found.crop["edges"] if found.crop else settings.crop_of(name)
        matrix = episode.intrinsics[name].as_stored((height, width), edges, (stored.height, stored.width))
        matrices[name] = matrix.round(6).tolist()
    return matrices


def names_of(episode: Surveyed) -> tuple[tuple[str, ...] | None, ...]:
    """Returns the names of the state's and the action's dimensions."""
    return tuple(extent.names if extent else None for extent in (episode.state, episode.action))


def part_lock(folder: Path, part: int | str) -> Path:
    """Returns the lock file that `convert --part` holds. It is taken only under the dataset's lock."""
    return folder / f".convert-part-{part}.lock"


def _wait_for_parts(folder: Path) -> None:
    for lock in folder.glob(part_lock(folder, "*").name):
        with exclusive(lock, lambda: console.notice(f"Waiting for a part of the conversion in {folder}.")):
            pass


def refuse_unless_skipped(faults: Sequence[Fault], source: Source, config: DatasetConfig) -> None:
    """Raises an error that lists the faults, unless `on_bad_episode` skips them and some episode is left."""
    none_left = len({fault.episode for fault in faults}) == len(source.episodes)
    if faults and (config.on_bad_episode == "error" or none_left):
        raise refusal(faults, len(source.episodes))


def _intact_record(folder: Path, job: PlannedEpisode, digests: FileDigests) -> EpisodeRecord | None:
    """Returns the episode's record if it is already stored and undamaged."""
    record = committed_record(folder, job.path)
    if record is None or (record.id, record.path) != (job.id, job.path):
        return None
    return None if damage_in(folder, record, digests) else record


def _write(
    folder: Path, jobs: Sequence[PlannedEpisode], kept: int, threads: int
) -> tuple[list[EpisodeRecord], list[Fault]]:
    """Checks the disk space, writes the episodes and reports the speed.

    `kept` counts those already stored.
    """
    needed = estimate_bytes(jobs)
    already = f"; {kept} more are already in the store" if kept else ""
    console.notice(
        f"Converting {len(jobs)} of {len(jobs) + kept} episodes, about {size_text(needed)} on disk{already}."
    )
    if shared := sum(len(job.stored) for job in jobs):
        console.notice(
            f"{shared:,} of their {sum(len(job.targets) for job in jobs):,} camera streams are stored "
            "already, and are shared without decoding."
        )
    require_space(folder, needed)
    started = time.monotonic()
    try:
        records, faults = write_episodes(folder, jobs, threads)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise EgopipeError(
            f"Cannot write to {folder}: {error.strerror}. The finished episodes are kept: "
            "free some disk space and run the command again to resume."
        ) from error
    seconds = time.monotonic() - started
    decoded = {job.id: len(job.to_decode) for job in jobs}
    if frames := sum(record.length * decoded[record.id] for record in records):
        console.notice(
            f"Converted {frames:,} camera frames in {seconds:.1f} s ({frames / seconds:,.0f} a second)."
        )
    return records, faults


def _about(
    source: Source,
    config: DatasetConfig,
    valid: Sequence[Surveyed],
    records: Sequence[EpisodeRecord],
    faults: Sequence[Fault],
) -> dict[str, Any]:
    """Returns the manifest's `about`: where the store came from, and the notes and warnings about it."""
    footage = [found for each in valid for found in each.footage.values()]
    crops = _crops(valid, config.images)
    intrinsics = {
        record.id: own
        for each, record in zip(valid, records, strict=True)
        if (own := _intrinsics(each, record, config.images))
    }
    return {
        "source": for_each_source(config.source, str),
        "revision": source.revision,
        "format": source.format,
        "settings": config.conversion_settings(),
        "state_columns": source.state_columns,
        "action_columns": source.action_columns,
        "state_cut": source.state_cut,
        "crops": crops,
        "whole_frames": whole_frames(valid, crops),
        FACTS_KEY: {each.episode.id: each.facts for each in valid if each.facts},
        **({INTRINSICS_KEY: intrinsics} if intrinsics else {}),
        **({"attempted_seeds": [*map(list, source.attempted_seeds)]} if source.attempted_seeds else {}),
        "warned_of": [each.episode.id for each in valid if any(episode_warnings(each))],
        "worst_skew_s": max((found.worst_skew_s for found in footage), default=0.0),
        "left_out": source.left_out,
        "notes": [
            *(f"{label}: {text}." for label, text in mark_counts(valid).items()),
            *notes(source, valid),
        ],
        "warnings": survey_warnings(source, valid),
        "skipped": [{"episode": fault.episode, "fault": fault.message} for fault in in_order(faults)],
        "provenance": provenance(["av", "numpy", "simplejpeg"]),
    }


_BLOCK = 4096
_BLOCKS_PER_EPISODE, _BLOCKS_PER_CAMERA = 9, 3  # folders, metadata and half-filled blocks
_TRIALS = 3


def estimate_bytes(jobs: Sequence[PlannedEpisode]) -> int:
    """Estimates the size on disk by encoding the first frames of a few episodes."""
    bytes_per_pixel = _jpeg_bytes_per_pixel(jobs)
    total = 0.0
    for job in jobs:
        images = sum(_frame_bytes(target, bytes_per_pixel) for target in job.to_decode.values())
        total += job.surveyed.length * (images + 4 * sum(job.surveyed.widths))
        total += _BLOCK * (_BLOCKS_PER_EPISODE + _BLOCKS_PER_CAMERA * len(job.targets))
    return round(total)


def _frame_bytes(target: Target, jpeg_bytes_per_pixel: float) -> float:
    return target.height * target.width * (3 if target.codec == "raw" else jpeg_bytes_per_pixel)


def _jpeg_bytes_per_pixel(jobs: Sequence[PlannedEpisode]) -> float:
    size = pixels = 0
    jobs = [job for job in jobs if job.to_decode]
    for job in jobs[:: max(1, -(-len(jobs) // _TRIALS))]:
        for camera, target in job.to_decode.items():
            if target.codec == "jpeg":
                try:
                    size += len(next(job.encoded(camera)).data)
                except InputError:
                    continue  # conversion meets the fault again, and reports it with the others
                pixels += target.height * target.width
    return size / pixels if pixels else 1.0


def require_space(folder: Path, needed: int) -> None:
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise EgopipeError(
            f"The conversion needs about {size_text(needed)} of disk space, and {folder} has "
            f"{size_text(free)} free. Free some, choose another results folder, or lower images.size."
        )
