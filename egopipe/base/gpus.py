"""Give each of several jobs on one machine its own GPUs, without importing torch."""

import functools
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

from egopipe.base import console
from egopipe.base.text import counted

CLAIM_VARIABLE = "EGOPIPE_CLAIM_GPUS"
_HOLDER_VARIABLE = "EGOPIPE_GPU_HOLDER"
_SECONDS_BETWEEN_TRIES = 0.2


def visible_gpus() -> list[str]:
    """Return the visible GPUs, named as CUDA_VISIBLE_DEVICES would name them."""
    if (named := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for name in map(str.strip, named.split(",")) if name not in ("", "-1", "NoDevFiles")]
    return _installed_gpus()


@functools.cache
def _installed_gpus() -> list[str]:
    query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    try:
        return subprocess.run(query, capture_output=True, text=True, check=True, timeout=60).stdout.split()
    except (OSError, subprocess.SubprocessError):
        return []


@contextmanager
def claimed_gpus() -> Iterator[None]:
    """Lock as many free GPUs as a Snakemake rule asked for, and set CUDA_VISIBLE_DEVICES to them.

    It waits until enough are free.
    """
    count = int(os.environ.pop(CLAIM_VARIABLE, "0"))  # removed, so that child processes do not claim again
    if count == 0 or not (visible := visible_gpus()):
        yield
        return
    count = min(count, len(visible))  # the stage itself reports too few GPUs
    with ExitStack() as locks:
        if not (claimed := _try_to_claim(visible, count, locks)):
            console.notice(f"Waiting for {counted(count, 'free GPU')}.")
        while not claimed:
            time.sleep(_SECONDS_BETWEEN_TRIES)
            claimed = _try_to_claim(visible, count, locks)
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(claimed)
        os.environ[_HOLDER_VARIABLE] = f"process{os.getpid()}"
        yield


def _try_to_claim(visible: list[str], count: int, locks: ExitStack) -> list[str]:
    """Lock `count` GPUs and return them, or lock none. Two jobs that each held some could deadlock."""
    from filelock import FileLock, Timeout

    folder = _lock_folder()
    claimed = []
    for gpu in visible:
        with suppress(Timeout):
            locks.enter_context(FileLock(folder / f"{quote(gpu, safe='')}.lock", blocking=False))
            claimed.append(gpu)
        if len(claimed) == count:
            return claimed
    locks.close()
    return []


def _lock_folder() -> Path:
    """Return the folder of locks for the processes that choose from the same GPUs.

    Those are the children of a process that holds GPUs, or one Slurm job, or else the whole machine. Slurm
    numbers each job's GPUs from 0, so equal names in two jobs are different devices.
    """
    pool = os.environ.get(_HOLDER_VARIABLE) or os.environ.get("SLURM_JOB_ID") or "machine"
    return Path(tempfile.gettempdir()) / f"egopipe-gpus-{socket.gethostname()}-{os.getuid()}-{pool}"
