"""`convert --part N`: a share of the episodes, so that the nodes of a cluster can convert side by side."""

from contextlib import ExitStack
from dataclasses import replace

from egopipe import console
from egopipe.conversion.converter import part_lock, store_episodes
from egopipe.conversion.survey import survey
from egopipe.errors import InputError
from egopipe.files import exclusive
from egopipe.machine import usable_cores
from egopipe.plan import Plan
from egopipe.sources import open_source


def convert_part(plan: Plan, dataset: str, part: int, *, threads: int | None = None) -> None:
    """Commit this part's episodes. A plain `convert` afterwards reports faults and writes the manifest."""
    config, folder = plan.config.dataset(dataset), plan.layout.dataset(dataset)
    if not 0 <= part < config.conversion_jobs:
        raise InputError(
            f"--part must be from 0 to {config.conversion_jobs - 1}, since "
            f"datasets.{dataset}.conversion_jobs is {config.conversion_jobs}."
        )
    threads = threads or usable_cores()
    source = open_source(config.source, config, plan.layout)
    source = replace(source, episodes=source.episodes[part :: config.conversion_jobs])

    def announce_wait() -> None:
        console.notice(f"Waiting for another process that is converting in {folder}.")

    with ExitStack() as running:
        # A whole conversion clears away unfinished episodes, so no part may start during one.
        with exclusive(plan.conversion(dataset).artifact.lock_file, announce_wait):
            running.enter_context(exclusive(part_lock(folder, part), announce_wait))
        sound, _ = survey(source, plan.digests, threads)
        records, _ = store_episodes(sound, config.images, folder, plan.digests, threads)
    console.notice(
        f"{dataset}, part {part}: {len(records)} of its {len(source.episodes)} episodes are stored."
    )
