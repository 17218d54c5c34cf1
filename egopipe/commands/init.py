"""`egopipe init`: a new project."""

import json
import re
from pathlib import Path

from egopipe.base import console
from egopipe.base.errors import InputError
from egopipe.base.files import write_text
from egopipe.config.datasets import ReadSettings
from egopipe.config.layers import PROJECT_CONFIG
from egopipe.layout import Layout, local_source, packaged_project, portable_source

_SNAKEFILE = """\
# snakemake --cores 8 results/pi05/model.ckpt
from egopipe.layout import packaged_project


include: packaged_project() / "workflow/pipeline.smk"


rule all:
    input:
        expand(pipeline.path("{run}/model.ckpt"), run=pipeline.config.runs),
"""

_CONFIG = """\
# {found}
# `egopipe reference` lists every key. config/full.yaml shows the full-size models.
datasets:
  {name}:
    source: {source}
    images: {{size: 224}}
    # For ALOHA joints, add `delta: "0-5,7-12", convention: aloha`.
    # For EgoVerse hand poses, add `convention: egocentric`.
    # For UMI, set `horizon: 16, convention: relative_pose, stride: 3`.
    actions: {{horizon: 50}}
    holdout: 0.1
    on_bad_episode: error  # or skip
"""

_RUNS = """
# The tiny models train on a CPU in minutes, which shows that the data is sound.
runs:
  pi05:
    datasets: {{{name}: 1.0}}
    model: {{name: pi05, size: tiny}}
    train: {{steps: 300, batch_size: 16, lr: 1e-3, save_every: 100}}
  hpt:
    datasets: {{{name}: 1.0}}
    model: {{name: hpt, size: tiny}}
    train: {{steps: 400, batch_size: 16, lr: 1e-3, save_every: 100}}
  compact:  # it learns the most in that time, and more with more steps
    datasets: {{{name}: 1.0}}
    model: {{name: compact}}
    train: {{steps: 1000, batch_size: 32}}
"""


def init_project(folder: Path, source: str | None) -> None:
    """Never writes over a file. The Snakefile includes the installed rules, so upgrades reach it."""
    shipped = packaged_project()
    copied = [*shipped.glob("config/*.yaml"), *shipped.glob("profiles/*/*.yaml")]
    files = {path.relative_to(shipped): path.read_text(encoding="utf-8") for path in copied}
    files |= {Path("Snakefile"): _SNAKEFILE, Path(".gitignore"): "/results/\n/.snakemake/\n"}
    target = "results/pi05/model.ckpt"
    if source is not None:
        if (folder / PROJECT_CONFIG).exists():
            raise InputError(
                f"{folder / PROJECT_CONFIG} exists, and init never writes over a file. Name a new folder, "
                "or add the recordings to this project with `egopipe convert --dataset NAME --source PATH`."
            )
        files[PROJECT_CONFIG], target = _config_for(source, folder)
    for name, text in sorted(files.items()):
        if (folder / name).exists():
            print(f"kept   {folder / name}")
        else:
            write_text(folder / name, text)
            print(f"wrote  {folder / name}")
    print(f"Next, in {folder.resolve()}: snakemake --cores 8 {target}")


def _config_for(source: str, folder: Path) -> tuple[str, str]:
    """The config's text, and the first target to make with it."""
    from egopipe.base.hashes import FileDigests
    from egopipe.base.machine import usable_cores
    from egopipe.data.sources.opening import open_source
    from egopipe.stages.convert.survey import refusal, survey

    opened = open_source(source, ReadSettings(), Layout(folder / "results"))
    sound, faults = survey(opened, FileDigests(), usable_cores())
    if not sound:
        raise refusal(faults, len(opened.episodes))
    name = _dataset_name(source)
    state_dim, action_dim = sound[0].widths
    cameras = {camera for episode in sound for camera in episode.footage}
    found = (
        f"{opened.format}: {len(opened.episodes)} episodes, {len(cameras)} camera(s), {state_dim} state and "
        f"{action_dim} action dimensions."
    )
    console.notice(found)
    quoted = json.dumps(portable_source(source, folder), ensure_ascii=False)
    text = _CONFIG.format(found=" ".join(found.split()), name=name, source=quoted)
    if faults:
        console.warn(f"{refusal(faults, len(opened.episodes))}\nThe config excludes these episodes.")
        damaged = json.dumps(sorted({fault.episode for fault in faults}), ensure_ascii=False)
        text += f"    episodes: {{exclude: {damaged}}}  # damaged: `egopipe inspect` says how\n"
    if not action_dim:
        console.warn("The recordings have no actions, so the config has no runs. They can feed ClipLoader.")
        return text, f"results/data/{name}/manifest.json"
    return text + _RUNS.format(name=name), "results/pi05/model.ckpt"


def _dataset_name(source: str) -> str:
    path = local_source(source)
    last_part = path.resolve().stem if path else re.split(r"[/:]", source.partition("@")[0].rstrip("/"))[-1]
    return re.sub(r"[^\w-]+", "_", last_part).strip("_-")[:60] or "recordings"
