"""Write self-contained HTML pages, from templates that escape all text and with plots as data URIs."""

import base64
import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from egopipe import __version__
from egopipe.base.files import write_text

if TYPE_CHECKING:
    import numpy as np
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_NOT_IN_XML = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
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


@contextmanager
def new_figure(width: float, height: float) -> Iterator["Figure"]:
    """Yield a matplotlib figure in the pages' style, sized in inches. Call `figure_uri` inside the block."""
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


def write_page(path: Path, template: str, **values: Any) -> None:
    """Render a template that extends `report/page.html`, which needs `title` and `generated`."""
    templates = Environment(loader=PackageLoader("egopipe", ""), autoescape=True, undefined=StrictUndefined)
    write_text(path, templates.get_template(template).render(version=__version__, **values))
