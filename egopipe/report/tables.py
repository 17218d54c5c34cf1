"""Tables of text that the terminal and a page both show. The first row holds the headings."""

import json
from collections.abc import Mapping
from typing import Any, TypeAlias

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from egopipe.plan.artifacts import flatten

Rows: TypeAlias = list[list[str]]


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def provenance_rows(provenance: Mapping[str, Any]) -> Rows:
    return [["what", "value"], *([key, as_text(value)] for key, value in flatten(provenance).items())]


def print_rows(console: Console, title: str, rows: Rows) -> None:
    console.print(Text(title, "bold"))
    table = Table(box=box.SIMPLE_HEAD)
    for heading in rows[0]:
        table.add_column(Text(heading), overflow="fold")
    for row in rows[1:]:
        table.add_row(*map(Text, row))
    console.print(table)
