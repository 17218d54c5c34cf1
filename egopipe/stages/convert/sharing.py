"""Finds images that a store of the project already holds, so that they are not decoded again."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from egopipe.base.errors import InputError
from egopipe.base.hashes import FileDigests
from egopipe.data.store.manifest import EpisodeRecord, read_manifest
from egopipe.layout import HISTORY, MANIFEST
from egopipe.stages.convert.episodes import IMAGES_KEY, PlannedEpisode, StoredImages


def with_stored_images(
    jobs: Sequence[PlannedEpisode], folder: Path, digests: FileDigests, earlier: Sequence[PlannedEpisode] = ()
) -> list[PlannedEpisode]:
    """Returns the jobs with the stored shards that they can reuse.

    `earlier` are other plans of the same source.
    """
    wanted = {job.images_digest(camera) for job in jobs for camera in job.targets}
    # A shard's findings may lack the hash of its source. An episode's path then identifies it.
    plans = {job.path: job for job in (*earlier, *jobs)}
    found: dict[str, StoredImages] = {}
    for store, record in _stored_episodes(folder) if wanted else ():
        for name, camera in record.cameras.items():
            plan, findings = plans.get(record.path), record.findings.get(name, {})
            key = plan.images_digest(name) if plan and name in plan.targets else findings.get(IMAGES_KEY)
            if key in wanted and key not in found and findings:
                images = StoredImages(
                    store / record.path / camera.shard, camera, record.files[camera.shard], findings
                )
                with suppress(OSError):
                    if digests.of_file(images.shard) == images.written.sha256:
                        found[key] = images
        if len(found) == len(wanted):
            break
    return [replace(job, stored=_of(job, found)) for job in jobs]


def _of(job: PlannedEpisode, found: Mapping[str, StoredImages]) -> dict[str, StoredImages]:
    return {camera: found[key] for camera in job.targets if (key := job.images_digest(camera)) in found}


def _stored_episodes(folder: Path) -> Iterator[tuple[Path, EpisodeRecord]]:
    """Yields the episodes of this dataset and then of the others, published ones first."""
    stores = [folder, *sorted(other for other in folder.parent.iterdir() if other != folder)]
    for pattern in (MANIFEST, f"{HISTORY}/*/{MANIFEST}"):
        for store in stores:
            for manifest in sorted(store.glob(pattern)):
                with suppress(InputError):  # that store is repaired when it is next converted
                    yield from ((store, record) for record in read_manifest(manifest).episodes)
