"""Write the site's three files, and keep them current while a command runs."""

import json
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from filelock import FileLock

from egopipe.base import console
from egopipe.base.files import write_json, write_text
from egopipe.base.machine import launched_rank
from egopipe.plan.dag import Dag
from egopipe.report.page import linked_to, render
from egopipe.report.site.survey import HEAD_BYTES, ResultFolder, survey

INDEX, SCRIPT, FRAME = "index.html", "site.js", "frame.html"
_MARK = "egopipe renews this file, so edits to it are lost"
_LOCK_SECONDS = 60
_HEADINGS = {"datasets": "Datasets", "runs": "Runs", "sweeps": "Sweeps", "abtests": "A/B tests"}


@contextmanager
def kept_current(dag: Dag) -> Iterator[Dag]:
    """Yield an open DAG. The site is renewed whenever a page is published, and when the block ends."""
    said: set[str] = set()

    def renew_or_warn() -> None:
        try:
            warnings = renew(dag)
        except Exception as error:  # the site is a view, and a stage's work counts without it
            warnings = [f"{dag.layout.root / INDEX} could not be renewed: {error}"]
        for warning in sorted(set(warnings) - said):
            console.warn(warning)
        said.update(warnings)

    dag.when_a_page_is_published = renew_or_warn
    try:
        with linked_to(dag.layout.root), dag:
            yield dag
    finally:
        renew_or_warn()


def renew(dag: Dag) -> list[str]:
    """Write the site from what is published now. Return a warning for each file that is in its way."""
    root, cache = dag.layout.root, dag.layout.cache
    if launched_rank()[0] > 0 or not os.access(root, os.W_OK):
        return []
    cache.mkdir(exist_ok=True)
    # Parallel jobs take turns to look and to write, so the last one sees the work of all.
    with FileLock(cache / "site.lock", timeout=_LOCK_SECONDS):
        verdicts = _cached(cache / "verdicts.json")
        count = len(verdicts)
        with console.silenced():
            folders = survey(dag, verdicts)
        if len(verdicts) > count:
            write_json(cache / "verdicts.json", verdicts, indent=None)
        if not any(folder.fingerprints for folder in folders.values()) and not (root / SCRIPT).exists():
            return []
        written = {name: _write(root / name, text) for name, text in _files(folders).items()}
    return [
        f"{root / name} is not egopipe's, so it is left alone. Move it away to get the site of the results."
        for name, is_written in written.items()
        if not is_written
    ]


def _cached(file: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(file.read_bytes()))
    return {}


def _files(folders: Mapping[str, ResultFolder]) -> dict[str, str]:
    sections: dict[str, list[ResultFolder]] = {title: [] for title in _HEADINGS.values()}
    parts = defaultdict(list)
    for folder in folders.values():
        for page in folder.pages:
            # A page from before the site has no links, so it is shown in a frame that has them.
            url = quote(os.fsencode(f"{folder.path}/{page['file']}"))
            page["url"] = f"{FRAME}?{url}" if page["framed"] else url
        if folder.parent:
            parts[_entry_of(folder, folders)].append(folder)
        else:
            title = _HEADINGS.get(folder.heading or "", (folder.heading or "other results").capitalize())
            sections.setdefault(title, []).append(folder)
    shared = {"mark": _MARK, "generated": False, "up": ""}
    data = json.dumps({path: vars(folder) for path, folder in folders.items()}, separators=(",", ":"))
    files = {
        SCRIPT: render("report/site/site.js", mark=_MARK, folders=data),
        INDEX: render(
            "report/site/index.html",
            title="Results",
            sections=sections,
            parts=parts,
            folders=folders,
            **shared,
        ),
    }
    if any(page["framed"] for folder in folders.values() for page in folder.pages):
        files[FRAME] = render("report/site/frame.html", title="Results", **shared)
    return files


def _entry_of(folder: ResultFolder, folders: Mapping[str, ResultFolder]) -> str:
    """Return the path of the outermost folder that this one is a part of."""
    return _entry_of(folders[folder.parent], folders) if folder.parent else folder.path


def _write(path: Path, text: str) -> bool:
    """Replace a file of the site if it has changed. Return False if someone else's file has that name."""
    text = text.encode(errors="replace").decode()  # a folder's name may be no valid UTF-8
    if os.path.lexists(path):
        if path.is_symlink() or not path.is_file():
            return False
        before = path.read_bytes()
        if _MARK.encode() not in before[:HEAD_BYTES]:
            return False
        if before == text.encode():
            return True
    write_text(path, text)
    return True
