"""The model card of an export: `README.md`, in the form that the Hugging Face hub shows."""

import re

from egopipe.base.console import printable
from egopipe.config.models import EXPORT_FORMATS, PLUGIN_FORMAT
from egopipe.policy.model_file import ModelFile
from egopipe.report.description import description

CARD = "README.md"
_PLAIN = r"[a-z' ]+"
_USE = """```python
import egopipe

policy = egopipe.load_policy("{address}")
actions = policy.infer({{"state": state, "images": {{camera: frame}}, "prompt": task}})["actions"]
```"""


def model_card(model: ModelFile, target: str, address: str) -> str:
    """Return the text of the model card. `address` is what `load_policy` takes for this export."""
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


def _code(text: str) -> str:
    """Return text as a Markdown code span, in which nothing is read as Markdown or HTML."""
    text = printable(" ".join(text.split())) or " "
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"
