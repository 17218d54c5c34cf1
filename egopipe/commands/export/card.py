"""The card of an export: `README.md`, in the form that the Hugging Face hub shows."""

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

from egopipe.base.console import printable
from egopipe.commands.export.onnx import ONNX_FORMAT
from egopipe.config.models import EXPORT_FORMATS, PLUGIN_FORMAT

if TYPE_CHECKING:
    from egopipe.policy.model_file import ModelFile

CARD = "README.md"
_PLAIN = r"[a-z' ]+"
_USE = """```python
import egopipe

policy = egopipe.load_policy("{address}")
actions = policy.infer({{"state": state, "images": {{camera: frame}}, "prompt": task}})["actions"]
```"""
_DATASET_HEADER = """---
task_categories: [robotics]
tags: [LeRobot, egopipe]
configs:
- config_name: default
  data_files: data/*/*.parquet
---"""


def model_card(model: "ModelFile", target: str, address: str) -> str:
    """Return the text of the model card. `address` is what `load_policy` takes for this export."""
    from egopipe.report.description import description  # which imports torch

    library = "lerobot" if target in ("lerobot", PLUGIN_FORMAT) else "egopipe"
    lines = [
        "---",
        f"library_name: {library}",
        "pipeline_tag: robotics",
        "tags: [robotics, egopipe]",
        "---",
        "",
    ]
    lines += [f"# A {_code(model.settings.model.label)} policy", ""]
    if target in EXPORT_FORMATS:
        lines += [
            f"It was trained with egopipe, and this folder is in {EXPORT_FORMATS[target]}'s format.",
            "",
        ]
    elif target == ONNX_FORMAT:
        lines += [
            "It was trained with egopipe. `policy.onnx` maps whole frames and the raw state to absolute "
            "actions, in the units of the recordings. `policy.json` lists its inputs.",
            "",
        ]
    elif target == PLUGIN_FORMAT:
        lines += [
            "LeRobot's tools take this folder as `--policy.path`, with egopipe's plug-in installed.",
            "",
        ]
    else:
        lines += [
            "It was trained with egopipe. Its actions are absolute, in the units of the recordings.",
            "",
        ]
        lines += [_USE.format(address=address), ""]
    lines += ["This card says how the model was made, and not how well it does its task.", ""]
    for heading, name, facts in description(model, with_folders=False):
        lines += [f"## {heading} {_code(name) if name else ''}".rstrip(), ""]
        lines += [
            f"- {label if re.fullmatch(_PLAIN, label) else _code(label)}: {_code(text)}"
            for label, text in facts
        ]
        lines.append("")
    return "\n".join(lines)


def dataset_card(name: str, facts: Iterable[str]) -> str:
    """Return the text of a dataset's card."""
    lines = [_DATASET_HEADER, "", f"# {_code(name)}", "", "A LeRobot v3.0 dataset, exported by egopipe.", ""]
    return "\n".join([*lines, *(f"- {_code(fact)}" for fact in facts), ""])


def _code(text: str) -> str:
    """Return text as a Markdown code span, in which nothing is read as Markdown or HTML."""
    text = printable(" ".join(text.split())) or " "
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"
