"""`sample:aloha_pen`: a generated LeRobot v3.0 dataset, which is then read like any other."""

import shutil
from pathlib import Path

from egopipe.base import console
from egopipe.base.errors import InputError, suggest
from egopipe.base.files import PARTIAL_SUFFIX, exclusive, partial_name
from egopipe.layout import SAMPLE_VERSION

_NAMES = ("aloha_pen",)


def ensure_sample(name: str, sources: Path) -> Path:
    """Returns the sample's folder under `sources`, generated on first use."""
    if name not in _NAMES:
        raise InputError(f"There is no sample {name!r}. {suggest(name, _NAMES)}")
    folder = sources / f"{name}-v{SAMPLE_VERSION}"
    if folder.exists():
        return folder
    with exclusive(sources / f".{name}.lock", lambda: console.notice(f"Waiting for the sample {name}.")):
        if not folder.exists():
            from egopipe.data.sources.formats.sample.recorder import record

            for interrupted in sources.glob(f".{folder.name}.*{PARTIAL_SUFFIX}"):
                shutil.rmtree(interrupted)
            console.notice(f"Generating the sample {name}, a drawn scene, in {folder}.")
            scratch = partial_name(folder)
            record(scratch)
            scratch.rename(folder)
    return folder
