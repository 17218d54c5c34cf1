"""`egopipe verify`: check every file of a store against its checksum."""

from contextlib import suppress

from egopipe.base import console
from egopipe.base.errors import InputError, suggest
from egopipe.base.files import size_text
from egopipe.base.hashes import FileDigests
from egopipe.base.machine import usable_cores
from egopipe.base.threads import in_parallel
from egopipe.data.store import open_store
from egopipe.data.store.manifest import REPAIR, EpisodeRecord
from egopipe.data.store.summary import size_on_disk
from egopipe.data.store.verify import damage_in
from egopipe.layout import MANIFEST, Layout


def verify(layout: Layout, dataset: str) -> None:
    folder = layout.dataset(dataset)
    if not folder.is_dir():
        converted = [path.parent.name for path in layout.datasets.glob(f"*/{MANIFEST}")]
        raise InputError(
            f"{dataset!r} has not been converted into {layout.datasets}. {suggest(dataset, converted)}"
        )
    episodes = open_store(folder).manifest.episodes
    with console.progress("Verifying", len(episodes), "episodes") as advance:

        def check(episode: EpisodeRecord) -> list[str]:
            # Hash anew: cached hashes would miss corruption that leaves a file's times unchanged.
            faults = damage_in(folder, episode, FileDigests())
            advance()
            return [f"  Episode {episode.id}: {fault}." for fault in faults]

        faults = [fault for found in in_parallel(check, episodes, usable_cores()) for fault in found]
    if faults:
        # Otherwise `convert` could trust a cached hash of a corrupt file, and find nothing to repair.
        with suppress(OSError):
            layout.digests.unlink()
        raise InputError("\n".join([f"The store {folder} is damaged:", *faults, REPAIR]))
    print(f"{dataset}: all {len(episodes)} episodes ({size_text(size_on_disk(episodes))}) are intact.")
