"""Tables of text that the terminal and a page both show. The first row holds the headings."""

import json
import sys
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from rich import box
from rich.console import Console  # noqa: TID251
from rich.segment import Segment
from rich.table import Table
from rich.text import Text

from egopipe.base.console import printable
from egopipe.plan.artifacts import flatten

Rows: TypeAlias = list[list[str]]


class Terminal(Console):
    """A Rich console on standard output that escapes any control codes in the text that it prints."""

    def __init__(self, width: int | None = None) -> None:
        super().__init__(file=getattr(sys.stdout, "unfiltered", sys.stdout), width=width)

    def render(self, renderable: Any, options: Any = None) -> Iterator[Segment]:
        for segment in super().render(renderable, options):
            yield segment._replace(text=printable(segment.text))


def as_text(value: Any) -> str:
    """Return a string as it is, and any other value as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def provenance_rows(provenance: Mapping[str, Any]) -> Rows:
    """Return a table of provenance, with nested keys flattened."""
    return [["what", "value"], *([key, as_text(value)] for key, value in flatten(provenance).items())]


def print_rows(console: Terminal, title: str, rows: Rows) -> None:
    """Print a table under a title. Its cells are never read as markup."""
    console.print(Text(title, "bold"))
    table = Table(box=box.SIMPLE_HEAD)
    for heading in rows[0]:
        table.add_column(Text(printable(heading)), overflow="fold")
    for row in rows[1:]:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console.print(table)
