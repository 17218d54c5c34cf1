"""Starting several ranks on this machine, through torchrun."""

import logging
import os
from collections.abc import Sequence

from egopipe.base.errors import EgopipeError, InputError
from egopipe.training.stopping import SIGNALS

_SECONDS_TO_SAVE = 300


def launch_ranks(ranks: int, threads_each: int, arguments: Sequence[str]) -> None:
    """Run `egopipe ARGUMENTS` once for each rank. torchrun passes signals on, and ends all if one dies."""
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    os.environ["OMP_NUM_THREADS"] = str(threads_each)
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(_SECONDS_TO_SAVE))
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    options = [
        f"--nproc-per-node={ranks}",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=localhost:0",
        "--local-addr=localhost",
        f"--signals-to-handle={','.join(number.name for number in SIGNALS)},SIGHUP",
    ]
    try:
        torchrun.run(torchrun.parse_args([*options, "-m", "egopipe", *arguments]))
    except SignalException:
        raise EgopipeError("Training was stopped. The same command resumes it.") from None
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        kind = InputError if failure.exitcode == InputError.exit_status else EgopipeError
        how = f"was killed by {failure.signal_name()}" if failure.exitcode < 0 else "failed, as it says above"
        raise kind(f"Rank {rank} {how}. The same command resumes from the last checkpoint.") from None
