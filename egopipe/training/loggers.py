"""TensorBoard and Weights & Biases, each an optional extra."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from egopipe.base.errors import InputError

Logger = Callable[[int, Mapping[str, float]], None]


def require_loggers(names: Sequence[str]) -> None:
    for name in names:
        if find_spec(name) is None:
            raise InputError(f"train.loggers has {name}, which is not installed. Run `pip install {name}`.")


@contextmanager
def open_loggers(
    names: Sequence[str], work: Path, settings: Mapping[str, Any], first_step: int
) -> Iterator[list[Logger]]:
    with ExitStack() as stack:
        loggers = []
        if "tensorboard" in names:
            loggers.append(stack.enter_context(_tensorboard(work, first_step)))
        if "wandb" in names:
            loggers.append(stack.enter_context(_wandb(work, settings)))
        yield loggers


@contextmanager
def _tensorboard(work: Path, first_step: int) -> Iterator[Logger]:
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(str(work / "tensorboard"), purge_step=first_step) as writer:

        def log(step: int, values: Mapping[str, float]) -> None:
            for name, value in values.items():
                writer.add_scalar(name, value, step)

        yield log


@contextmanager
def _wandb(work: Path, settings: Mapping[str, Any]) -> Iterator[Logger]:
    import wandb

    # The work folder is R/history/<fingerprint>, so a resumed run continues the same W&B run.
    name, fingerprint = work.parent.parent.name, work.name
    with wandb.init(dir=work, name=name, id=fingerprint, resume="allow", config=dict(settings)) as run:
        yield lambda step, values: run.log(dict(values), step=step)
