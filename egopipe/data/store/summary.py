"""A store's sizes and image quality, for the terminal and the report."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from egopipe.base.files import size_text
from egopipe.data.store.manifest import EpisodeRecord, Manifest


@dataclass(frozen=True)
class CameraSummary:
    """One camera's row in a store's summary, as text."""

    name: str
    sizes: str
    codecs: str
    size_on_disk: str
    psnr: str  # against the source at the stored size


def size_on_disk(episodes: Iterable[EpisodeRecord]) -> int:
    """Return the total bytes of the episodes' files."""
    return sum(file.size for episode in episodes for file in episode.files.values())


def camera_summaries(manifest: Manifest) -> list[CameraSummary]:
    """Summarize each camera over all episodes."""
    summaries = []
    for name in sorted({name for episode in manifest.episodes for name in episode.cameras}):
        episodes = [episode for episode in manifest.episodes if name in episode.cameras]
        cameras = [episode.cameras[name] for episode in episodes]
        sizes = dict.fromkeys(f"{camera.height}x{camera.width}" for camera in cameras)
        summaries.append(
            CameraSummary(
                name,
                ", ".join(sizes) if len(sizes) <= 3 else f"{len(sizes)} sizes",
                ", ".join(sorted({camera.codec for camera in cameras})),
                size_text(sum(episode.files[episode.cameras[name].shard].size for episode in episodes)),
                _psnr_text([episode.findings.get(name, {}).get("squared_error") for episode in episodes]),
            )
        )
    return summaries


def _psnr_text(squared_errors: list[float | None]) -> str:
    measured = [error for error in squared_errors if error is not None]
    if not measured:
        return "not measured"
    mean = sum(measured) / len(measured)
    return f"{10 * math.log10(255**2 / mean):.1f} dB" if mean else "exact"
