"""LeRobot datasets, v2.0 to v3.0 and GR00T's variant, read without LeRobot."""

from pathlib import Path

from egopipe.base.errors import InputError
from egopipe.config.datasets import ReadSettings
from egopipe.data.sources.episode import Source


def detect(path: Path) -> bool:
    """Also true of what is nearly a dataset, which `read` explains and plain video would misread."""
    signs = ("meta/info.json", "meta_data/info.json", "data/chunk-000", "*/meta/info.json")
    return path.is_dir() and any(next(path.glob(sign), None) for sign in signs)


def read(path: Path, settings: ReadSettings) -> Source:
    from egopipe.data.sources.lerobot.dataset import Dataset  # the other formats need no pyarrow
    from egopipe.data.sources.lerobot.metadata import read_object, unsupported_version

    if not (path / "meta/info.json").exists():
        if (old_info := path / "meta_data/info.json").exists():
            raise unsupported_version(old_info, read_object(old_info).get("codebase_version", "v1"))
        if inner := sorted(path.glob("*/meta/info.json")):
            raise InputError(
                f"{path} is not a dataset itself, but holds {len(inner)} in LeRobot's format. "
                f"Give one of them, such as {inner[0].parents[1]}."
            )
    return Dataset(path, settings).source()
