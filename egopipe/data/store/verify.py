"""Check stored files against their checksums."""

from pathlib import Path

from egopipe.base.hashes import FileDigests
from egopipe.data.store.manifest import EpisodeRecord
from egopipe.data.store.writing import committed_record
from egopipe.data.store.zarr_layout import METADATA


def damage_in(store_folder: Path, episode: EpisodeRecord, digests: FileDigests) -> list[str]:
    """Return a message for each file of the episode that is missing or has changed."""
    folder = store_folder / episode.path
    faults = []
    for name, written in episode.files.items():
        path = folder / name
        if not path.is_file():
            faults.append(f"{path} is missing")
        elif (size := path.stat().st_size) != written.size:
            faults.append(f"{path} has {size} bytes where {written.size} were written")
        elif digests.of_file(path) != written.sha256:
            faults.append(f"{path} fails its checksum")
    if committed_record(store_folder, episode.path) != episode:
        faults.append(f"{folder / METADATA} is missing or altered")
    return faults
