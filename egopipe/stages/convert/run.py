"""The `convert` stage. `train` calls it too, so nothing that reads sources is imported until it is needed."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from egopipe.base import console
from egopipe.base.errors import InputError
from egopipe.base.files import exclusive
from egopipe.base.machine import usable_cores
from egopipe.data.store import Store
from egopipe.data.store.manifest import Manifest, read_manifest, write_manifest
from egopipe.data.store.summary import camera_summaries, size_on_disk, size_text
from egopipe.data.store.verify import damage_in
from egopipe.layout import MANIFEST, REPORT
from egopipe.plan.steps import Step
from egopipe.stages.project import Plan


def ensure_store(plan: Plan, dataset: str, *, threads: int | None = None, repair: bool = False) -> Store:
    """The dataset's store and its report, made current. `repair` also checks every stored file."""
    config, folder = plan.config.dataset(dataset), plan.layout.dataset(dataset)

    def build_store(work: Path) -> dict[str, str]:
        from egopipe.data.sources import open_source
        from egopipe.stages.convert.converter import convert

        source = open_source(config.source, config, plan.layout)
        manifest = convert(source, config, folder, plan.digests, threads or usable_cores())
        write_manifest(work / MANIFEST, manifest)
        _summarize(dataset, manifest)
        return {"tables": manifest.tables_fingerprint, "frames": manifest.frames_fingerprint}

    def build_report(work: Path) -> None:
        from egopipe.stages.convert.report import write_dataset_report

        write_dataset_report(work / REPORT, dataset, store, config.holdout)

    conversion = plan.conversion(dataset)
    conversion.ensure(build_store, rebuild=_is_damaged(conversion, repair))
    store = converted_store(plan, dataset)
    plan.dataset_report(dataset).ensure(build_report)
    return store


def converted_store(plan: Plan, dataset: str) -> Store:
    """The store that `ensure_store` has made for these settings."""
    manifest = read_manifest(plan.conversion(dataset).output(MANIFEST))
    return Store(plan.layout.dataset(dataset).absolute(), manifest)


def _is_damaged(conversion: Step, thorough: bool) -> bool:
    """Whether a conversion that counts as finished has lost episodes, or with `thorough` any byte."""
    artifact = conversion.artifact
    if not (artifact.current(conversion.recipe) or artifact.finished(conversion.recipe)):
        return False
    episodes = read_manifest(conversion.output(MANIFEST)).episodes
    if thorough:
        faults = [fault for each in episodes for fault in damage_in(artifact.folder, each, artifact.digests)]
    else:
        folders = (artifact.folder / each.path for each in episodes)
        faults = [f"{folder} is missing" for folder in folders if not folder.is_dir()]
    if faults:
        more = f", and {len(faults) - 1} more files are damaged" if len(faults) > 1 else ""
        console.notice(f"{conversion.label}: {faults[0]}{more}. Repairing the store from its source.")
    return bool(faults)


def _summarize(dataset: str, manifest: Manifest) -> None:
    about, episodes = manifest.about, manifest.episodes
    origin = "generated data, not a real robot" if manifest.generated else about["format"]
    lines = [
        f"{dataset}: {len(episodes)} episodes, {sum(each.length for each in episodes):,} frames, "
        f"{size_text(size_on_disk(episodes))} ({origin})"
    ]
    for what, width in (("state", episodes[0].state_dim), ("action", episodes[0].action_dim)):
        if width:
            lines.append(f"{what}: {width} dimensions from {', '.join(about[f'{what}_columns'])}")
    for camera in camera_summaries(manifest):
        lines.append(f"camera {camera.name}: {camera.sizes} {camera.codecs}, PSNR {camera.psnr}")
    if about["worst_skew_s"] >= 5e-4:
        lines.append(f"worst skew between a row and its frame: {about['worst_skew_s'] * 1000:.1f} ms")
    if about["left_out"]:
        lines.append(f"left out: {', '.join(about['left_out'])}")
    console.notice("\n  ".join([*lines, *about["notes"]]))
    for warning in about["warnings"]:
        console.warn(warning)
    for skipped in about["skipped"]:
        console.warn(f"Episode {skipped['episode']} is skipped: {skipped['fault']}")


def convert_part(plan: Plan, dataset: str, part: int, *, threads: int | None = None) -> None:
    """Commit this part's episodes. A plain `convert` afterwards reports faults and writes the manifest."""
    from egopipe.data.sources import open_source
    from egopipe.stages.convert.converter import part_lock, store_episodes
    from egopipe.stages.convert.survey import survey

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
