"""Start several ranks on this machine, through torchrun."""

import logging
import os

from egopipe.base.errors import EgopipeError
from egopipe.base.machine import usable_cores
from egopipe.base.processes import child_error
from egopipe.plan.dag import Dag
from egopipe.plan.steps import Step
from egopipe.training.feed import check_batch_divides
from egopipe.training.stopping import SIGNALS

_SECONDS_TO_SAVE = 300


def launch_ranks(dag: Dag, step: Step, ranks: int) -> None:
    """Run `egopipe train` once for each rank. torchrun passes signals on, and ends all if one dies."""
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    settings = dag.run(step.name)
    check_batch_divides(settings.shares, settings.train, ranks)
    dag.digests.save()
    threads_each = max(1, min(dag.threads or usable_cores(), usable_cores()) // ranks)
    arguments = ["train", step.name, f"--config={dag.loaded.snapshot()}", f"--threads={threads_each}"]
    arguments += ["--force"] if step.forced else []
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
        how = f"was killed by {failure.signal_name()}" if failure.exitcode < 0 else "failed, as it says above"
        message = f"Rank {rank} {how}. The same command resumes from the last checkpoint."
        raise child_error(failure.exitcode, message) from None
