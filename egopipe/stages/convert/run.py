"""Builds a store and its report. The readers are imported only on use, since `train` imports this module."""

import json
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cache, lru_cache, partial
from itertools import chain
from typing import TYPE_CHECKING, Any

from egopipe.base import console
from egopipe.base.errors import InputError
from egopipe.base.files import exclusive, size_text
from egopipe.base.machine import usable_cores
from egopipe.base.text import some
from egopipe.config.datasets import DatasetConfig
from egopipe.data.checks.examine import announce, examine_store
from egopipe.data.checks.finding import Finding, keeping_settings, refuse, way_out
from egopipe.data.sources.episode import dimensions_text
from egopipe.data.sources.recordings import find_recordings
from egopipe.data.store import Store
from egopipe.data.store.manifest import Manifest, read_manifest, write_manifest
from egopipe.data.store.summary import camera_summaries, size_on_disk
from egopipe.data.store.verify import damage_in
from egopipe.layout import HISTORY, MANIFEST, REPORT, SIM_SOURCE
from egopipe.plan.artifacts import RECEIPT, read_receipt
from egopipe.plan.dag import Dag
from egopipe.plan.steps import Build, Step, ensure
from egopipe.stages.convert import legacy
from egopipe.stages.convert.split import SPLIT, remember_published_split, split_of

if TYPE_CHECKING:
    import numpy as np

    from egopipe.data.sources.episode import Source


def convert_dataset(dag: Dag, dataset: str) -> Store:
    """Runs `egopipe convert`, which unlike the later stages also checks every stored file."""
    step = dag.step("convert", dataset)
    step.damage = cache(partial(_damaged_files, step))
    ensure(dag.step("report", dataset))  # which needs the conversion
    announce_findings(dag, dataset, "convert")
    return converted_store(dag, dataset)


@lru_cache(4)
def findings_of(dag: Dag, dataset: str) -> tuple[list[Finding], list[Finding]]:
    """Returns the findings on a dataset's recordings, and those on its action settings.

    They are cached, since the report, the warnings and the training all use them.
    """
    from egopipe.data.checks.videos import video_findings, wrong_videos
    from egopipe.data.checks.views import other_views
    from egopipe.stages.convert.cropped_out import crop_findings
    from egopipe.stages.convert.health import camera_findings

    store, settings = converted_store(dag, dataset), dag.config.dataset(dataset)
    episodes = {each.id: each for each in store.episodes}

    def motion_of(episode: str) -> "np.ndarray | None":
        return episodes[episode].state if store.state_dim else episodes[episode].action

    on_tables, on_actions = examine_store(store, settings)
    counts = {each.id: each.findings for each in store.manifest.episodes}
    warnings = legacy.reader_warnings(store.manifest, settings, dag.layout, dag.step("convert", dataset))
    by_readers = map(Finding.of_warning, warnings)
    on_crops = crop_findings(store.manifest.about, settings.images)
    on_cameras = chain(camera_findings(counts, motion_of, settings.source), other_views(store), on_crops)
    wrong = "{}"
    if not str(settings.source).startswith(SIM_SOURCE):  # which draws each frame from its own episode
        listing = dag.step("convert", dataset).output(MANIFEST)
        wrong = dag.digests.of_part(listing, "wrong videos", lambda: json.dumps(wrong_videos(store)))
    on_recordings = chain(by_readers, on_cameras, video_findings(json.loads(wrong)), on_tables)
    return keeping_settings(on_recordings, settings), keeping_settings(on_actions, settings)


def refuse_wrong_data(dag: Dag, dataset: str) -> None:
    """Raises if a dataset has findings that stop training, and that its `accept` does not name."""
    findings, accept = chain(*findings_of(dag, dataset)), dag.config.dataset(dataset).accept
    refuse(findings, accept, dataset, f"{dataset} holds data that would spoil the model:")


def announce_findings(dag: Dag, dataset: str, stage: str) -> None:
    """Prints the findings that will stop training.

    It runs on every call, since the settings that change them leave the store current.
    """
    accept = dag.config.dataset(dataset).accept
    with console.logged_to(dag.step(stage, dataset).artifact.log):
        stops = announce(chain(*findings_of(dag, dataset)), accept)
        if stops and converted_store(dag, dataset).action_dim:
            console.notice(f"`train` refuses {dataset} for now. {way_out(stops, accept, dataset)}")


def build_store(dag: Dag, dataset: str, build: Build) -> dict[str, Any]:
    """Converts the source, writes the manifest, and returns the facts for the receipt."""
    from egopipe.stages.convert.converter import convert

    config, folder = dag.config.dataset(dataset), dag.layout.dataset(dataset)
    generation = _new_generation(dag, dataset) if build.forced else _generation(dag, dataset)
    old = None if build.forced else legacy.published_manifest(dag.step("convert", dataset).artifact)
    reading = legacy.settings_to_rebuild(config, old)
    remember_published_split(dag, dataset)
    source = open_in_published_order(dag, dataset, reading)
    earlier = None if build.forced else partial(legacy.plans_of, old, dag.layout, dag.digests, generation)
    manifest = convert(
        source, config, folder, dag.digests, dag.threads or usable_cores(), generation, earlier
    )
    build.inputs_read()
    write_manifest(build.work / MANIFEST, manifest)
    _summarize(dataset, manifest)
    _warn_of_another_order(dataset, dag.step("convert", dataset), manifest)
    facts = {"tables": manifest.tables_fingerprint, "frames": manifest.frames_fingerprint, **SPLIT}
    return {**facts, **legacy.version_facts(has_current_defaults=reading is config), "generation": generation}


def _published_manifest(conversion: Step) -> Manifest | None:
    with suppress(InputError):
        return read_manifest(conversion.artifact.paths[0])
    return None


def open_in_published_order(dag: Dag, dataset: str, settings: DatasetConfig) -> "Source":
    """Opens a dataset's source with its joints in the published store's order, which robots rely on.

    Only a change to the setting `state` or `action` gives merged recordings another order.
    """
    from egopipe.data.sources.opening import open_source

    if not (before := _published_manifest(dag.step("convert", dataset))):
        return open_source(settings.source, settings, dag.layout, threads=dag.threads)
    old, new = before.about.get("settings", {}), dag.config.dataset(dataset).conversion_settings()
    names = {"state": before.state_names, "action": before.action_names}
    kept = {what: own for what, own in names.items() if own and old.get(what) == new.get(what)}
    source = open_source(settings.source, settings, dag.layout, joint_order=kept, threads=dag.threads)
    # A policy cuts the robot's whole state in this way, whichever recording now comes first.
    cut, is_merged = before.about.get("state_cut"), find_recordings(settings.source, dag.layout).is_merged
    if is_merged and "state" in kept and cut and source.state_cut and cut[0] == source.state_cut[0]:
        return replace(source, state_cut=tuple(cut)) if len(cut[1]) == len(source.state_cut[1]) else source
    return source


def _warn_of_another_order(dataset: str, conversion: Step, manifest: Manifest) -> None:
    """Warns if the joints' order differs from the last conversion's, as a new setting or source can cause."""
    before = _published_manifest(conversion)
    for what in ("state", "action") if before else ():
        old, new = (getattr(each, f"{what}_names") or () for each in (before, manifest))
        if old != new and sorted(old) == sorted(new):
            console.warn(
                f"The {what} of {dataset} now has its joints in another order: {some(new)}. A model that "
                f"trains on it takes them so. To keep the earlier one, list them in `{what}`."
            )


def build_report(dag: Dag, dataset: str, build: Build) -> None:
    from egopipe.stages.convert.report import write_dataset_report

    store, settings = converted_store(dag, dataset), dag.config.dataset(dataset)
    findings, threads = findings_of(dag, dataset)[0], dag.threads or usable_cores()
    write_dataset_report(
        build.work / REPORT, dataset, store, settings, findings, threads, split_of(dag, dataset).held_out
    )


def converted_store(dag: Dag, dataset: str) -> Store:
    """Opens the store of a conversion that the step being built depends on."""
    manifest = read_manifest(dag.step("convert", dataset).output(MANIFEST))
    return Store(dag.layout.dataset(dataset).absolute(), manifest)


def _damaged_files(conversion: Step) -> str | None:
    """Verifies every byte of a finished conversion, and returns a description of any damage."""
    artifact, recipe = conversion.artifact, conversion.recipe
    if not conversion.finished():
        return None
    manifest = (artifact.folder if artifact.current(recipe) else artifact.history(recipe)) / MANIFEST
    episodes = read_manifest(manifest).episodes
    faults = [fault for each in episodes for fault in damage_in(artifact.folder, each, artifact.digests)]
    more = f", and {len(faults) - 1} more files are damaged" if len(faults) > 1 else ""
    return f"{faults[0]}{more}" if faults else None


def _generation(dag: Dag, dataset: str) -> int:
    """Returns how often the conversion was forced. Each forced conversion gives the episodes new paths."""
    published = dag.step("convert", dataset).artifact.published()
    return published.facts.get("generation", 0) if published else 0


def _new_generation(dag: Dag, dataset: str) -> int:
    receipts = map(read_receipt, dag.layout.dataset(dataset).glob(f"{HISTORY}/*/{RECEIPT}"))
    return 1 + max(
        [_generation(dag, dataset), *(each.facts.get("generation", 0) for each in receipts if each)]
    )


def _summarize(dataset: str, manifest: Manifest) -> None:
    """Prints what was stored, with what the reader assumed."""
    about, episodes = manifest.about, manifest.episodes
    origin = "generated data, not a real robot" if manifest.generated else about["format"]
    lines = [
        f"{dataset}: {len(episodes)} episodes, {sum(each.length for each in episodes):,} frames, "
        f"{size_text(size_on_disk(episodes))} ({origin})"
    ]
    for what, width in (("state", episodes[0].state_dim), ("action", episodes[0].action_dim)):
        if width:
            lines.append(f"{what}: {dimensions_text(width, about[f'{what}_columns'])}")
    for camera in camera_summaries(manifest):
        lines.append(f"camera {camera.name}: {camera.sizes} {camera.codecs}, PSNR {camera.psnr}")
    if about["worst_skew_s"] >= 5e-4:
        lines.append(f"a row's time and its frame's differ by up to {about['worst_skew_s'] * 1000:.1f} ms")
    if about["left_out"]:
        lines.append(f"left out: {', '.join(about['left_out'])}")
    console.notice("\n  ".join([*lines, *about["notes"]]))
    for skipped in about["skipped"]:
        console.warn(f"Episode {skipped['episode']} is skipped: {skipped['fault']}")


def convert_part(dag: Dag, dataset: str, part: int) -> None:
    """Stores one part's episodes, for a cluster job.

    A later `convert` reports faults and writes the manifest.
    """
    from egopipe.stages.convert.converter import part_lock, store_episodes
    from egopipe.stages.convert.cropped_out import crops_to_check
    from egopipe.stages.convert.survey import survey

    config, folder = dag.config.dataset(dataset), dag.layout.dataset(dataset)
    if not 0 <= part < config.conversion_jobs:
        raise InputError(
            f"--part must be from 0 to {config.conversion_jobs - 1}, since "
            f"datasets.{dataset}.conversion_jobs is {config.conversion_jobs}."
        )
    threads = dag.threads or usable_cores()
    source = open_in_published_order(dag, dataset, config)
    source = replace(source, episodes=source.episodes[part :: config.conversion_jobs])

    def announce_wait() -> None:
        console.notice(f"Waiting for another process that is converting in {folder}.")

    with ExitStack() as running:
        # A whole conversion deletes unfinished episodes, so no part may start during one.
        with exclusive(dag.step("convert", dataset).artifact.lock_file, announce_wait):
            running.enter_context(exclusive(part_lock(folder, part), announce_wait))
        valid, _ = survey(source, dag.digests, threads)
        checked, generation = crops_to_check(valid, config.images), _generation(dag, dataset)
        records, _ = store_episodes(valid, config.images, checked, folder, dag.digests, threads, generation)
    console.notice(
        f"{dataset}, part {part}: {len(records)} of its {len(source.episodes)} episodes are stored."
    )
