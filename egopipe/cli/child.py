"""Runs one command for `egopipe.Project`, and writes how it ended to a file."""

import json
import os
import signal
import sys
import threading
from pathlib import Path
from typing import Any

from egopipe.base.errors import explained
from egopipe.base.files import write_json
from egopipe.cli import run_command
from egopipe.stages.options import ConfigOptions


def _end_with_the_parent() -> None:
    """Stop once the parent's end of standard input closes, as when a notebook's kernel restarts."""
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)


def _answer(request: dict[str, Any]) -> dict[str, Any]:
    answer: dict[str, Any] = {}
    try:
        if asked := request["project"]:
            options = ConfigOptions([*map(Path, asked["config"])], asked["assignments"])
            options.run_name, options.dataset_name = asked["run"], asked["dataset"]
            loaded = options.load()
            answer = {"results": str(loaded.layout.root), "models": loaded.config.models}
        if request["arguments"]:
            run_command(request["arguments"])
    except SystemExit as exited:  # Typer ends every command so
        return answer | {"status": exited.code}
    except Exception as error:
        if os.environ.get("EGOPIPE_DEBUG") == "1":
            raise
        return {"status": explained(error).exit_status, "error": str(explained(error))}
    return answer | {"status": 0}


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job's children ignore it
    threading.Thread(target=_end_with_the_parent, daemon=True).start()
    exchange = Path(sys.argv[1])
    write_json(exchange.with_name("answer.json"), _answer(json.loads(exchange.read_bytes())))
