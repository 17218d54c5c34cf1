"""Describe each folder of the results that holds published work: its pages, verdicts, states and links."""

import hashlib
import json
import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from egopipe import __version__
from egopipe.base.errors import InputError
from egopipe.base.files import natural_key
from egopipe.layout import EPISODES, HISTORY, SNAPSHOTS, Layout
from egopipe.plan.artifacts import Receipt, read_receipt, receipt_name
from egopipe.plan.dag import Dag
from egopipe.plan.stage import Stage
from egopipe.report.site.states import States

GENERATOR = b'<meta name="generator" content="egopipe '  # pages from before the site lack it
HEAD_BYTES = 512
VIEWS = "show"  # the folder of the pages that `egopipe show` writes
_WITHOUT_RESULTS = (HISTORY, EPISODES, SNAPSHOTS, VIEWS)
_DEEPEST = 6


@dataclass
class ResultFolder:
    """One folder with published results. `site.js` gets these fields as JSON."""

    path: str
    """Relative to the results."""
    heading: str | None
    """The config's heading that it stands under, or None for a part of another folder, such as a trial."""
    name: str
    parent: str | None = None
    pages: list[dict[str, Any]] = field(default_factory=list)
    verdicts: list[dict[str, Any]] = field(default_factory=list)
    states: list[dict[str, str]] = field(default_factory=list)
    fingerprints: dict[str, str] = field(default_factory=dict)
    digests: dict[str, str] = field(default_factory=dict)
    """The start of the hash of each stage's main output."""
    sources: list[str] = field(default_factory=list)
    """The folders of the datasets and runs that it was made from."""
    views: list[str] = field(default_factory=list)
    """The pages of `egopipe show` under it."""
    next_command: str | None = None
    """What would give it its first verdict."""
    is_configured: bool = False


def survey(dag: Dag, known_verdicts: dict[str, Any]) -> dict[str, ResultFolder]:
    """Return the folders by path. `known_verdicts` is a cache, by the hash of each result."""
    root, stages = dag.layout.root, dag.stages
    folders: dict[str, ResultFolder] = {}
    published: dict[tuple[Path, str], Receipt] = {}
    for path, names in _listings(str(root), "", {dag.layout.sources.name}):
        place = root / path
        receipts = {
            key: receipt
            for key in stages
            if (name := receipt_name(key)) in names and (receipt := _receipt(place / name))
        }
        if not receipts:
            continue
        folder = folders[path] = _placed(path, folders, stages, receipts)
        for key, receipt in receipts.items():
            if stages[key].outputs[0] in names:
                published[place, key] = receipt
                _add_result(folder, place, names, stages[key], receipt, known_verdicts)
        # The table lists the stages in the order that they run, and the last one says most about the policy.
        folder.verdicts.reverse()
        if VIEWS in names:
            # Those of earlier releases cannot say whether they are outdated, so nothing links to them.
            pages = filter(is_linked, (place / VIEWS).glob("**/*.html"))
            views = (page.relative_to(place).as_posix() for page in pages)
            folder.views = sorted(views, key=natural_key)
    _add_the_config(folders, dag, published)
    return folders


def _listings(folder: str, path: str, skipped: Collection[str]) -> Iterator[tuple[str, set[str]]]:
    """Yield each folder that may hold results, before its subfolders, with the names in it."""
    try:
        entries = list(os.scandir(folder))
    except OSError:  # another user's, or deleted just now
        return
    names = {entry.name for entry in entries}
    if path:
        yield path, names
        # Elsewhere these may be the names of a user's runs and datasets.
        if any(name.startswith(".") and name.endswith((".json", ".lock")) for name in names):
            skipped = _WITHOUT_RESULTS
    inner = (each.name for each in entries if each.name not in skipped and each.is_dir())
    for name in sorted(inner, key=natural_key):
        if not name.startswith(".") and path.count("/") < _DEEPEST:
            yield from _listings(f"{folder}/{name}", f"{path}/{name}".lstrip("/"), ())


def _receipt(path: Path) -> Receipt | None:
    with suppress(OSError, InputError):  # such as one of a later release
        return read_receipt(path)
    return None


def _placed(
    path: str,
    folders: Mapping[str, ResultFolder],
    stages: Mapping[str, Stage],
    receipts: Mapping[str, Receipt],
) -> ResultFolder:
    """Return a new folder: an entry under one of the config's headings, or a part of such an entry."""
    parts = path.split("/")
    for key in receipts:
        if (heading := stages[key].heading) and path == _path_of(heading, parts[-1]):
            return ResultFolder(path, heading, parts[-1])
    above = ("/".join(parts[:depth]) for depth in range(len(parts) - 1, 0, -1))
    parent = next((each for each in above if each in folders), None)
    return ResultFolder(path, None, path.removeprefix(f"{parent}/"), parent)


def _path_of(heading: str, name: str) -> str:
    layout = Layout(Path())
    folders = {"datasets": layout.dataset(name), "runs": layout.run(name)}
    return folders.get(heading, Path(heading, name)).as_posix()


def _add_result(
    folder: ResultFolder, place: Path, names: set[str], stage: Stage, receipt: Receipt, known: dict[str, Any]
) -> None:
    key = receipt.recipe.stage
    folder.fingerprints[key] = receipt.recipe.fingerprint
    folder.digests[key] = main_digest(stage, receipt)
    datasets = receipt.recipe.settings.get("datasets")
    for dataset in dict(datasets) if isinstance(datasets, dict | list) else ():
        if (source := _path_of("datasets", dataset)) not in folder.sources:
            folder.sources.append(source)
    page = stage.page if stage.page in names else None
    if page:
        title = stage.title or key.capitalize()
        folder.pages.append(
            {"stage": key, "title": title, "file": page, "framed": not is_linked(f"{place}/{page}")}
        )
    if stage.verdict and (verdict := _verdict(stage, place, receipt, known)):
        folder.verdicts.append({"text": verdict[0], "mood": verdict[1], "stage": key, "file": page})


def main_digest(stage: Stage, receipt: Receipt) -> str:
    """Return the hash that identifies a result, for a page that is made from it."""
    return receipt.outputs[stage.outputs[0]][:12]


def is_linked(page: str | Path) -> bool:
    """Return whether a page was written as part of the site. Older pages stand alone."""
    with suppress(OSError), open(page, "rb", buffering=0) as file:  # noqa: PTH123
        return GENERATOR in file.read(HEAD_BYTES)
    return False


def _verdict(stage: Stage, place: Path, receipt: Receipt, known: dict[str, Any]) -> list[str] | None:
    main = stage.outputs[0]
    key = f"{__version__} {receipt.outputs.get(main)}"
    if key not in known:
        try:
            content = (place / main).read_bytes()
            # A parallel job may have replaced it since the receipt was read, and the cache would never mend.
            if hashlib.sha256(content).hexdigest() != receipt.outputs[main]:
                return None
            known[key] = resolve_name(str(stage.verdict))(json.loads(content))
        except (OSError, ValueError, KeyError, TypeError):  # `status` reports a damaged result
            return None
    return known[key]


def _add_the_config(
    folders: dict[str, ResultFolder], dag: Dag, published: Mapping[tuple[Path, str], Receipt]
) -> None:
    """Add what only the config tells: the entries that are not built yet, and the results that are stale."""
    states = States(dag.loaded, dag.stages, published, dag.planned)
    for key, name in dag.described():
        stage = dag.stages[key]
        path = _path_of(str(stage.heading), name)
        folder = folders.setdefault(path, ResultFolder(path, stage.heading, name))
        entry = getattr(dag.config, str(stage.heading))[name]
        if not folder.is_configured:
            folder.is_configured = True
            folder.sources += _named_runs(entry, dag)
        if key in folder.fingerprints:
            if state := states.of(key, name):
                title = stage.title or key.capitalize()
                folder.states.append({"stage": key, "title": title, **state._asdict()})
        elif stage.verdict and stage.command and not (folder.verdicts or folder.next_command):
            option = {"datasets": "--dataset", "runs": "--run"}.get(str(stage.heading), "--name")
            folder.next_command = f"egopipe {key} {option} {name}"
    _adopt_trials(folders)


def _named_runs(entry: Any, dag: Dag) -> list[str]:
    """Return the run that a sweep or a test varies, or the one whose model a run starts from."""
    if start := getattr(entry, "init_from", None):
        model, root = Path(start).expanduser().absolute(), dag.layout.root.absolute()
        return [model.relative_to(root).parts[0]] if root in model.parents else []
    return [entry.run] if hasattr(entry, "run") else []


def _adopt_trials(folders: dict[str, ResultFolder]) -> None:
    """Put the trials of an unfinished sweep or test under its entry, which has no receipt yet."""
    for folder in folders.values():
        entry = "/".join(folder.path.split("/")[:2])
        if not folder.heading and not folder.parent and entry in folders and entry != folder.path:
            folder.parent, folder.name = entry, folder.path.removeprefix(f"{entry}/")
