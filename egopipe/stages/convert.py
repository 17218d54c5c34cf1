"""The `convert` stage. `train` calls it too, so nothing that reads sources is imported until it is needed."""

from pathlib import Path

from egopipe import console
from egopipe.layout import MANIFEST, REPORT
from egopipe.machine import usable_cores
from egopipe.plan import Plan
from egopipe.plan.steps import Step
from egopipe.store import Store
from egopipe.store.manifest import Manifest, read_manifest, write_manifest
from egopipe.store.summary import camera_summaries, size_on_disk, size_text
from egopipe.store.verify import damage_in


def ensure_store(plan: Plan, dataset: str, *, threads: int | None = None, repair: bool = False) -> Store:
    """The dataset's store and its report, made current. `repair` also checks every stored file."""
    config, folder = plan.config.dataset(dataset), plan.layout.dataset(dataset)

    def build_store(work: Path) -> dict[str, str]:
        from egopipe.conversion.converter import convert
        from egopipe.sources import open_source

        source = open_source(config.source, config, plan.layout)
        manifest = convert(source, config, folder, plan.digests, threads or usable_cores())
        write_manifest(work / MANIFEST, manifest)
        _summarize(dataset, manifest)
        return {"tables": manifest.tables_fingerprint, "frames": manifest.frames_fingerprint}

    def build_report(work: Path) -> None:
        from egopipe.report.dataset import write_dataset_report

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
