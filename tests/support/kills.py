"""Running a stage in a process that sends itself SIGKILL at a chosen file operation.

Counting operations, where a timer would count seconds, hits the same phase on any machine.
"""

import json
import multiprocessing
import os
import signal
import sys
from collections import Counter

from egopipe.cli import main

PHASES = ("startup", "work", "publishing")
_FILE_EVENTS = {"open", "os.mkdir", "os.rename", "os.link", "os.remove", "os.rmdir"}

# Each stage is forked from a process that has done the imports, which take longer than the stages do.
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    [
        "egopipe.cli",
        "egopipe.stages.convert.converter",
        "egopipe.stages.normstats.run",
        "egopipe.data.stats.summarize",
        "egopipe.stages.train.run",
        "torch._dynamo",
    ]
)


def run_stage(project, arguments, kill_at=None):
    """Run a stage, and return its exit status, its count of operations in each phase, and its output.

    `kill_at` is a phase and a number of operations. If the phase has fewer, the kill comes at its end.
    """
    counts, log = project.root / "counts.json", project.root / "stage.log"
    counts.unlink(missing_ok=True)
    process = _FORKS.Process(target=_run, args=(project.root, arguments, kill_at, counts, log), daemon=True)
    process.start()
    process.join(300)
    assert counts.exists(), log.read_text()
    return process.exitcode, json.loads(counts.read_text()), log.read_text()


def _run(root, arguments, kill_at, counts, log):
    os.chdir(root)
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(output, 1)
    os.dup2(output, 2)
    watcher = _Watcher(root, arguments[0], kill_at, os.open(counts, os.O_WRONLY | os.O_CREAT))
    sys.addaudithook(watcher.before_event)
    try:
        main(list(arguments))
    finally:
        watcher.enter(None)
        watcher.report()


class _Watcher:
    """Counts file operations by phase, and kills the process at the chosen one.

    Work starts when the stage takes its lock, and publishing once its receipt is in place.
    """

    def __init__(self, root, stage, kill_at, report_to):
        self._root, self._stage, self._report_to = str(root), stage, report_to
        self._fatal_phase, self._fatal_count = kill_at or ("never", 0)
        self._phase, self._counts = "startup", Counter()
        self._has_receipt = False

    def before_event(self, event, arguments):
        if event not in _FILE_EVENTS or self._phase is None:
            return
        path = str(arguments[1] if event == "os.rename" else arguments[0])
        if path.startswith("/") and not path.startswith(self._root):
            return
        if self._phase == "startup" and path.endswith(f".{self._stage}.lock"):
            self.enter("work")
        elif self._phase == "work" and self._has_receipt:
            self.enter("publishing")
        self._counts[self._phase] += 1
        is_receipt = self._phase == "work" and event == "os.rename" and path.endswith("receipt.json")
        self._has_receipt |= is_receipt
        if self._phase == self._fatal_phase and (is_receipt or self._counts[self._phase] > self._fatal_count):
            self._die()

    def enter(self, phase):
        if self._phase == self._fatal_phase:
            self._die()
        self._phase = phase

    def report(self):
        os.pwrite(self._report_to, json.dumps(self._counts).encode(), 0)

    def _die(self):
        self.report()
        os.kill(os.getpid(), signal.SIGKILL)
