"""Compute the statistics of a dataset's training episodes, or of all episodes of an unconverted source."""

import atexit
import gc
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from egopipe.actions import ActionSpace
from egopipe.actions.joints import Names
from egopipe.actions.norm_stats import NormStats, read_for_comparison, read_norm_stats
from egopipe.base import console
from egopipe.base.errors import InputError
from egopipe.base.files import write_json
from egopipe.base.machine import provenance
from egopipe.config.datasets import DatasetConfig
from egopipe.data.checks.examine import Checker, announce
from egopipe.data.checks.finding import Finding
from egopipe.data.pairing import pairing_findings, space_for
from egopipe.data.sources.episode import Episode, Source, Table
from egopipe.data.sources.opening import checked_table, open_source
from egopipe.data.sources.recordings import matches_of
from egopipe.data.stats.samples import Samples
from egopipe.layout import NORM_STATS, Layout, for_each_source, listed_sources, local_source
from egopipe.plan.dag import Dag
from egopipe.plan.steps import Build, ensure, nothing
from egopipe.stages.convert.split import split_of
from egopipe.stages.convert.step import ensure_store
from egopipe.stages.normstats.report import print_statistics


def normstats_of_dataset(dag: Dag, dataset: str, compare: Path | None = None) -> None:
    """Bring a dataset's statistics up to date, and print them with the dataset's findings."""
    from egopipe.stages.convert.run import announce_findings  # here, so that a bare source skips it

    other = read_for_comparison(compare) if compare else None
    store = ensure_store(dag, dataset)
    step = dag.step("normstats", dataset)
    step.prepare = nothing  # this is the process that may load JAX
    ensure(step)
    stats = read_norm_stats(step.output(NORM_STATS))
    print_statistics(stats, step.artifact.paths[0], other, compare)
    announce_findings(dag, dataset, "normstats")
    settings = dag.config.dataset(dataset)
    announce(pairing_findings(settings, store, stats, step.artifact.paths[0]), settings.accept)


def build_statistics(dag: Dag, dataset: str, build: Build) -> None:
    """Compute the statistics of the store's training episodes, and write them to the work folder."""
    from egopipe.stages.convert.run import converted_store

    settings, store = dag.config.dataset(dataset), converted_store(dag, dataset)
    held_out = split_of(dag, dataset).held_out
    with Samples(space_for(settings, store)) as samples:
        for episode in store.episodes:
            if episode.id not in held_out:
                samples.add(
                    episode.id, _rows(episode.state, len(episode)), _rows(episode.action, len(episode))
                )
        manifest = store.manifest
        origin = {
            "generated": manifest.generated,
            "holdout": settings.holdout if settings.episodes.holdout is None else sorted(held_out),
            "episodes_held_out": len(held_out),
        }
        names = samples.space.names(manifest.state_names, manifest.action_names)
        stats = _statistics(samples, settings, names, origin, dag.threads)
    write_json(build.work / NORM_STATS, stats.to_dict())


def normstats_of_source(
    dataset: DatasetConfig,
    layout: Layout,
    out: Path,
    *,
    threads: int | None = None,
    compare: Path | None = None,
) -> None:
    """Compute the statistics of all episodes of a source without converting it, and write them to `out`."""
    for entry in listed_sources(dataset.source):
        for path in matches_of(entry) if local_source(entry) else [layout.sources]:
            _check_destination(out, path)
    other = read_for_comparison(compare) if compare else None
    with ExitStack() as stack:
        samples, names, origin, examine = _read_source(dataset, layout, stack, threads)
        gc.collect()  # free the source's files before the checks run, as `del` frees those before JAX
        findings = examine()
        del examine
        stats = _statistics(samples, dataset, names, origin, threads)
    write_json(out, stats.to_dict())
    print_statistics(stats, out, other, compare)
    announce(findings, dataset.accept)


def _read_source(
    dataset: DatasetConfig, layout: Layout, stack: ExitStack, threads: int | None
) -> tuple[Samples, tuple[Names, Names], dict[str, Any], Callable[[], list[Finding]]]:
    """Read a source's tables.

    Returns the samples, the names of their dimensions, a record of their origin, and a function that runs the
    data checks.
    """
    source = open_source(dataset.source, dataset, layout, tables_only=True, threads=threads)
    skipped: list[str] = []
    tables = _readable_tables(source, dataset, skipped)
    first_episode, first = next(tables)
    checker = Checker(dataset, source.left_out)
    space = ActionSpace(dataset.actions, *_widths(first), first.state_names, first.action_names)
    samples = stack.enter_context(Samples(space))
    for episode, table in chain([(first_episode, first)], tables):
        if _widths(table) != _widths(first):
            raise InputError(
                f"{episode.file}: episode {episode.id} has state and action widths of {_widths(table)}, "
                f"but episode {first_episode.id} has {_widths(first)}. "
                "Leave one kind out with episodes.exclude."
            )
        samples.add(episode.id, _rows(table.state, table.length), _rows(table.action, table.length))
        checker.add(episode.id, table)
    origin = {
        "source": for_each_source(dataset.source, str),
        "format": source.format,
        "revision": source.revision,
        "generated": source.generated,
        "state_columns": source.state_columns,
        "action_columns": source.action_columns,
        "trim_idle": dataset.trim_idle,
        "episodes_skipped": skipped,
    }
    has_cameras = any(entry.endswith("(camera)") for entry in source.left_out)
    warnings = list(map(Finding.of_warning, source.warnings))

    def examine() -> list[Finding]:
        return (
            warnings + checker.recording_findings((), has_cameras, is_split=False) + checker.action_findings()
        )

    return samples, space.names(first.state_names, first.action_names), origin, examine


def _statistics(
    samples: Samples,
    dataset: DatasetConfig,
    names: tuple[Names, Names],
    origin: Mapping[str, Any],
    threads: int | None,
) -> NormStats:
    """Summarize the samples, and attach the dimensions' names and a record of what was computed."""
    if not len(samples):
        raise InputError(
            f"Each of the {samples.frames} frames from {_named(dataset)} has lost tracking of the head or "
            "of a hand, in itself or in its window. Shorten actions.window, or use other recordings."
        )
    if dataset.stats.max_frames:
        samples.draw(dataset.stats.max_frames, dataset.stats.seed)

    # JAX takes seconds to import, so it waits until the input is known to be good.
    from egopipe.data.stats.summarize import summarize_on_best_devices

    atexit.register(gc.freeze)  # or Python spends half a second on collecting JAX's objects as it exits
    stats, device = summarize_on_best_devices(samples, dataset.stats, threads)
    record = {
        **origin,
        "tables_sha256": samples.digest.hexdigest(),
        "episodes": samples.episodes,
        "frames": samples.frames,
        "frames_with_lost_tracking": samples.frames_left_out,
        "samples": len(samples),
        "actions": samples.space.settings.model_dump(mode="json"),
        "stats": dataset.stats.model_dump(mode="json"),
        "device": device.device_kind,
        "packages": provenance(["jax", "jaxlib", "numpy"])["packages"],
    }
    state_names, action_names = names
    state = stats.state and replace(stats.state, names=state_names)
    return NormStats(state, replace(stats.actions, names=action_names), record)


def _readable_tables(
    source: Source, dataset: DatasetConfig, skipped: list[str]
) -> Iterator[tuple[Episode, Table]]:
    """Yield each episode's table, or raise if there is none. Skipped episodes' ids go into `skipped`."""
    with console.progress("Reading tables", len(source.episodes), "episodes") as advance:
        for episode in source.episodes:
            try:
                yield episode, checked_table(episode)
            except InputError as error:
                if dataset.on_bad_episode == "error":
                    raise
                console.warn(f"Episode {episode.id} is left out. {error}")
                skipped.append(episode.id)
            advance()
    if len(skipped) == len(source.episodes):
        raise InputError(f"No episode of {_named(dataset)} has a readable table. See the warnings above.")


def _check_destination(out: Path, source: Path) -> None:
    """Raise if `out` is a folder, or an existing file of the source."""
    if out.is_dir():
        raise InputError(f"--out {out} is a folder. Name a file, such as {out / NORM_STATS}.")
    places = (out.resolve(), out.parent.resolve() / out.name)
    if out.exists() and any(place.is_relative_to(source.resolve()) for place in places):
        raise InputError(
            f"--out {out} is a file of the source, which is never written over. Name another file."
        )


def _named(dataset: DatasetConfig) -> str:
    return ", ".join(listed_sources(dataset.source))


def _widths(table: Table) -> tuple[int, int]:
    return _rows(table.state, table.length).shape[1], _rows(table.action, table.length).shape[1]


def _rows(column: np.ndarray | None, length: int) -> np.ndarray:
    """Return the column, or an array of zero width if it is absent."""
    return np.zeros((length, 0), np.float32) if column is None else column
