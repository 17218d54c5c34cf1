"""`egopipe init`: create a new project."""

from collections.abc import Sequence
from pathlib import Path

from egopipe.base.addresses import checked_place
from egopipe.base.errors import InputError
from egopipe.base.files import write_text
from egopipe.config.layers import PROJECT_CONFIG
from egopipe.config.urdf import UrdfSettings
from egopipe.layout import packaged_project

_SNAKEFILE = """\
# snakemake --cores 8 {target}
from egopipe.layout import packaged_project


include: packaged_project() / "workflow/pipeline.smk"


rule all:
    input:
        expand(pipeline.path("{{run}}/model.ckpt"), run=pipeline.config.runs),
"""


def init_project(
    folder: Path, sources: Sequence[str] | None, urdf: Path | None = None, joints: str | None = None
) -> None:
    """Write a project for these recordings, or else one with all the examples. It never writes over a file.

    The Snakefile includes the installed rules, so upgrades reach it.
    """
    if (urdf and not sources) or (joints and not urdf):
        raise InputError("--urdf needs the robot's recordings as --source, and --joints needs --urdf.")
    if not sources:
        files, target = _shipped("config/*.yaml") | _shipped("profiles/*/*.yaml"), "results/pi05/model.ckpt"
    elif (folder / PROJECT_CONFIG).exists():
        raise InputError(
            f"{folder / PROJECT_CONFIG} exists, and init never writes over a file. Name a new folder, "
            "or add the recordings to this project with `egopipe convert --dataset NAME --source PATH`."
        )
    else:
        from egopipe.commands.first_config import first_config

        files = _shipped("profiles/default/*.yaml")
        names = tuple(each.strip() for each in joints.split(",")) if joints else None
        arms = UrdfSettings(file=str(urdf), joints=names) if urdf else None
        files[PROJECT_CONFIG], target = first_config([*map(checked_place, sources)], folder, arms)
    files[Path("Snakefile")] = _SNAKEFILE.format(target=target)
    files[Path(".gitignore")] = "/results/\n/.snakemake/\n"
    for name, text in sorted(files.items()):
        if (folder / name).exists():
            print(f"kept   {folder / name}")
        else:
            write_text(folder / name, text)
            print(f"wrote  {folder / name}")
    print(f"Next, in {folder.resolve()}: snakemake --cores 8 {target}")


def _shipped(pattern: str) -> dict[Path, str]:
    root = packaged_project()
    return {path.relative_to(root): path.read_text(encoding="utf-8") for path in root.glob(pattern)}
