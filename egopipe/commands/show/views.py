"""The files that `egopipe show` writes. Each names the results that it shows, which may change later."""

import html
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

from egopipe.plan.dag import Dag
from egopipe.report.site.survey import VIEWS, main_digest

MARK = "/* written by egopipe show */"
Shows: TypeAlias = dict[str, dict[str, str]]  # the results' digests, by folder and by stage

_HEAD_BYTES = 4096
_SHOWS = re.compile(r'<meta name="shows" content="([^"]*)">')


def published_now(dag: Dag, dataset: str, run: str | None) -> Shows:
    """Return the published results that a page of this dataset and run is made from."""
    folders: dict[Path, tuple[str, ...]] = {dag.layout.dataset(dataset): ("convert", "report")}
    if run is not None:
        folders[dag.layout.run(run)] = ("train",)
    return {
        folder.relative_to(dag.layout.root).as_posix(): {
            stage: main_digest(dag.stages[stage], receipt)
            for stage in stages
            if (receipt := dag.artifact(stage, folder).published())
        }
        for folder, stages in folders.items()
    }


def views_folder(dag: Dag, dataset: str, run: str | None) -> Path:
    return dag.layout.run(run) / VIEWS / dataset if run else dag.layout.dataset(dataset) / VIEWS


def is_view(path: Path) -> bool:
    """Return whether `egopipe show` wrote this file."""
    return MARK in _head(path)


def outdated_views(dag: Dag, folder: Path) -> Iterator[Path]:
    """Yield the pages under a dataset's or a run's folder that do not show what is published now."""
    is_dataset = folder.parent == dag.layout.datasets
    for page in sorted(folder.glob(f"{VIEWS}/*.html" if is_dataset else f"{VIEWS}/*/*.html")):
        if page.is_file() and not page.is_symlink() and is_view(page):
            dataset, run = (folder.name, None) if is_dataset else (page.parent.name, folder.name)
            found = _SHOWS.search(_head(page))
            if not found or json.loads(html.unescape(found[1])) != published_now(dag, dataset, run):
                yield page


def _head(path: Path) -> str:
    with path.open("rb") as file:
        return file.read(_HEAD_BYTES).decode(errors="replace")
