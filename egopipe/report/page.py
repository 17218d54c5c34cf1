"""Write self-contained HTML pages, from templates that escape all text and with plots as data URIs."""

import base64
import io
import re
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from egopipe import __version__
from egopipe.base.files import write_text
from egopipe.base.text import IN_BACKTICKS, JSON_TEXT
from egopipe.layout import HISTORY

if TYPE_CHECKING:
    import numpy as np
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.text import Text

_RESULTS: ContextVar[Path | None] = ContextVar("results", default=None)
_PHONE_INCHES = 3.7  # at which text is as large on a phone as it is on a desktop
_NOT_IN_XML = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
_MESSAGE_PART = re.compile(
    rf"(?<!\w)(?:{JSON_TEXT}|'[^']*'|`(?!\s)(?P<code>{IN_BACKTICKS})(?<!\s)`)(?!\w)|\w+|.", re.DOTALL
)
_STYLE: Any = {
    "text.parse_math": False,  # users' names may hold dollar signs
    "svg.fonttype": "none",  # the browser draws the text, and has fonts for scripts that matplotlib lacks
    "svg.hashsalt": "egopipe",  # the same figure gives the same bytes
    "font.sans-serif": ["DejaVu Sans", "Verdana"],  # about equally wide, so labels fit with either
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "legend.frameon": False,
}


class Chart(NamedTuple):
    """A figure as two data URIs, for the macro `plot`."""

    wide: str
    narrow: str


@contextmanager
def new_figure(width: float, height: float) -> Iterator["Figure"]:
    """Yield a matplotlib figure in the pages' style, sized in inches. Call `chart_of` inside the block."""
    import matplotlib  # slow to import, and pages that write their own SVG do not need it
    from matplotlib.figure import Figure

    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield Figure(figsize=(width, height), dpi=130, layout="constrained")


def plain_log_labels(axes: "Axes") -> None:
    """Label a logarithmic y axis with plain numbers.

    The default labels are TeX, which the pages do not parse.
    """
    from matplotlib.ticker import LogLocator, NullFormatter

    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter(NullFormatter())


def chart_of(figure: "Figure") -> Chart:
    """Draw a figure as it is, and again with its panels stacked for a phone."""
    wide = figure_uri(figure)
    _stack_panels(figure)
    return Chart(wide, figure_uri(figure))


def _stack_panels(figure: "Figure") -> None:
    panels = [axes for axes in figure.axes if axes.axison]
    rows_before = panels[0].get_gridspec().nrows  # type: ignore[union-attr]
    needed = max(2.6, 0.6 + 0.22 * max(_lines(axes.get_yticklabels()) for axes in panels))
    height = min(figure.get_figheight() / rows_before + 0.2, needed)
    columns = 1 if len(panels) <= 6 else 2
    grid = figure.add_gridspec(-(-len(panels) // columns), columns)
    for number, axes in enumerate(panels):
        axes.set_subplotspec(grid[number])
        axes.tick_params(labelbottom=True, labelleft=True)  # panels that shared an axis no longer touch
        axes.title.set_text(textwrap.fill(axes.get_title(), 30 if columns == 1 else 18))
    legend_height = 0.0
    for legend in list(figure.legends):
        labels = [text.get_text() for text in legend.get_texts()]
        across = 2 if max(map(len, labels), default=0) <= 18 else 1
        legend.remove()
        handles = [handle for handle in legend.legend_handles if handle is not None]
        figure.legend(handles, labels, loc="outside upper left", ncols=across)
        legend_height += 0.2 * _lines(legend.get_texts()) / across
    figure.set_layout_engine("constrained", h_pad=0.08)
    figure.set_size_inches(_PHONE_INCHES, grid.nrows * max(height, 1.5) + legend_height)


def _lines(texts: Sequence["Text"]) -> int:
    return sum(text.get_text().count("\n") + 1 for text in texts)


def figure_uri(figure: "Figure") -> str:
    """Return a figure as an SVG data URI.

    Curves are rasterized, so the size does not grow with their points.
    """
    for axes in figure.axes:
        for curve in (*axes.lines, *axes.collections):
            curve.set_rasterized(True)
    image = io.StringIO()
    figure.savefig(image, format="svg", metadata={"Date": None})
    return data_uri(_NOT_IN_XML.sub("\ufffd", image.getvalue()).encode(), "image/svg+xml")


def data_uri(data: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def jpeg_uri(image: "np.ndarray", quality: int = 85) -> str:
    """Return a uint8 RGB image (H, W, 3) as a JPEG data URI."""
    import simplejpeg

    return data_uri(simplejpeg.encode_jpeg(image.copy("C"), quality, colorsubsampling="420"), "image/jpeg")


@contextmanager
def linked_to(results: Path) -> Iterator[None]:
    """Link the pages that the block writes under `results` to that folder's site. Others stand alone."""
    token = _RESULTS.set(results.resolve())
    try:
        yield
    finally:
        _RESULTS.reset(token)


def way_up(page: Path) -> str | None:
    """Return the relative URL of the results folder from where a page is published, or None if outside."""
    folder = page.parent.parent.parent if page.parent.parent.name == HISTORY else page.parent
    if (results := _RESULTS.get()) is None:
        return None
    # A run's folder may be a link to another disk, and a browser goes by the link's name.
    for place in (folder.absolute(), folder.resolve()):
        for depth, above in enumerate((place, *place.parents)):
            if above.resolve() == results and ".." not in place.relative_to(above).parts:
                return "../" * depth
    return None


def moved_page(page: Path, destination: Path) -> str:
    """Return a page's text, with its links to the site as they are from `destination`."""
    text, up = page.read_text(encoding="utf-8"), way_up(destination) or ""
    return re.sub(r'(href="|src: ")(?:\.\./)*(index\.html|site\.js)"', rf'\g<1>{up}\2"', text)


def _with_code(message: str) -> Markup:
    """Escape a message that was written for the terminal, and set what it has in backticks as code.

    A backtick in quotes or within a word belongs to a user's name or task, and stays.
    """

    def as_html(part: re.Match[str]) -> str:
        return Markup("<code>{}</code>").format(part["code"]) if part["code"] else escape(part[0])

    return Markup(_MESSAGE_PART.sub(as_html, message))


@cache
def _templates() -> Environment:
    templates = Environment(loader=PackageLoader("egopipe", ""), autoescape=True, undefined=StrictUndefined)
    templates.filters["with_code"] = _with_code
    return templates


def render(template: str, **values: Any) -> str:
    """Render a template. One that extends `report/page.html` needs `title`, `generated` and `up`."""
    return _templates().get_template(template).render(version=__version__, **values)


def write_page(path: Path, template: str, **values: Any) -> None:
    """Write a page from a template that extends `report/page.html`, which needs `title` and `generated`."""
    write_text(path, render(template, up=way_up(path), **values))
