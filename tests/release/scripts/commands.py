"""Runs each argument as an egopipe command, in one process so that torch is imported once.

It prints what each command printed. Every version runs this file, so it names no internal module.
"""

import io
import json
import runpy
import sys
from contextlib import redirect_stderr, redirect_stdout

outputs = []
for command in sys.argv[1:]:
    sys.argv = ["egopipe", *command.split()]
    with redirect_stdout(printed := io.StringIO()), redirect_stderr(printed):
        try:
            runpy.run_module("egopipe", run_name="__main__")
            status = 0
        except SystemExit as exited:
            status = exited.code
    assert not status, f"egopipe {command} failed:\n{printed.getvalue()}"
    outputs.append(printed.getvalue())
print(json.dumps(outputs))
