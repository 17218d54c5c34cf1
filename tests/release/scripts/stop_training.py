"""Trains each named run until a SIGTERM, which comes during the given step, and prints the exit statuses.

Only released code runs this file, so its imports must stay as they are when modules move.
"""

import json
import os
import signal
import sys

from egopipe.cli import main
from egopipe.training.trainer import Trainer

last_step, config, *runs = sys.argv[1:]
take_step = Trainer.step


def step_and_stop(trainer, steps_done, passes):
    if steps_done + 1 == int(last_step):
        os.kill(os.getpid(), signal.SIGTERM)
    return take_step(trainer, steps_done, passes)


Trainer.step = step_and_stop
statuses = []
for run in runs:
    try:
        main(["train", "--run", run, "--config", config, "--threads", "1"])
    except SystemExit as stopped:
        statuses.append(stopped.code)
print(json.dumps(statuses))
