"""Run `egopipe show`: choose the episode and the output file, write the page, and open it."""

import os
import re
import sys
import webbrowser
from collections.abc import Collection
from pathlib import Path

from egopipe.base import console
from egopipe.base.errors import InputError
from egopipe.base.text import some
from egopipe.commands.show.page import MARK, write_episode_page
from egopipe.data.episode_ids import named_by
from egopipe.data.store import Store, StoredEpisode
from egopipe.data.store.writing import safe_name
from egopipe.layout import MODEL, REPORT
from egopipe.plan.dag import Dag
from egopipe.stages.convert.split import split_of
from egopipe.stages.convert.step import PAGE, ensure_store
from egopipe.stages.train.leaks import seen_by

_FOLDER = "show"
_HEAD_BYTES = 4096


def show(
    dag: Dag, dataset: str, episode_id: str | None, run: str | None, chunks: int, out: Path | None
) -> Path:
    """Writes the page, and returns its path. With a run it reads the published model, and never trains."""
    dag.config.dataset(dataset)
    if run is not None:
        dag.run(run)
        if not (model := dag.layout.run(run) / MODEL).is_file():
            raise InputError(f"{model} does not exist yet. Train it with `egopipe train --run {run}`.")
    if out is not None:
        _refuse_another_file(out)
    page = dag.step("report", dataset)
    # An upgrade leaves the dataset's page as it is, and whoever comes to look should have its rows.
    page.forced |= bool((receipt := page.artifact.published()) and PAGE.keys().isdisjoint(receipt.facts))
    store = ensure_store(dag, dataset)
    held_out = split_of(dag, dataset).held_out
    if run is not None:
        from egopipe.policy.model_file import read_provenance  # imports torch

        held_out -= seen_by(read_provenance(model), dataset, split_of(dag, dataset).signatures)
    episode = _chosen(store, dataset, episode_id, held_out if run else ())
    folder = dag.layout.run(run) / _FOLDER / dataset if run else dag.layout.dataset(dataset) / _FOLDER
    path = out or folder / f"{safe_name(episode.id)}.html"
    _refuse_another_file(path)
    predictions = None
    if run is not None:
        from egopipe.commands.show.predictions import predict  # imports torch

        if not dag.step("train", run).is_current():
            console.warn(f"{model} is shown as it is, although it is stale. `egopipe status` says why.")
        predictions = predict(dag, run, dataset, store, episode, chunks)
    write_episode_page(path, dataset, store, episode, episode.id in held_out, predictions)
    print(f"{path} plays episode {episode.id} of {dataset}.")
    if episode_id is None and len(store.episodes) > 1:
        listing = dag.layout.dataset(dataset) / REPORT
        print(f"--episode chooses another of the {len(store.episodes):,} that {listing} lists.")
    return path


def open_in_browser(page: Path) -> None:
    """Opens the page for a person at a desktop. Elsewhere a text browser would take over the terminal."""
    has_desktop = sys.platform == "darwin" or {"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys()
    if has_desktop and sys.stdout.isatty():
        webbrowser.open(page.resolve().as_uri())


def _chosen(store: Store, dataset: str, given: str | None, preferred: Collection[str]) -> StoredEpisode:
    """Return the episode that `given` names, or by default the first preferred one.

    A bare number also matches the one id that ends in it, such as `demo_7`.
    """
    by_id = {each.id: each for each in store.episodes}
    if given is None:
        return next((each for each in store.episodes if each.id in preferred), store.episodes[0])
    found = []
    if given not in by_id and re.fullmatch("[0-9]+", given):
        ending = re.compile(rf"(?<![0-9])0*{given.lstrip('0') or '0'}$")
        found = [each for each in by_id if ending.search(each)]
    if not found:
        named = named_by([given], by_id, f"The dataset {dataset}")
        found = [each for each in by_id if each in named]
    if len(found) > 1:
        raise InputError(f"--episode {given} may mean {some(found)}. Give one of these ids.")
    return by_id[found[0]]


def _refuse_another_file(path: Path) -> None:
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give --out a file's name, such as {path / 'episode.html'}.")
    if path.exists():
        with path.open("rb") as file:
            if MARK.encode() not in file.read(_HEAD_BYTES):
                raise InputError(
                    f"{path} is no page of `egopipe show`, so it is not written over. Move it, or name "
                    "another file with --out."
                )
