"""Choose an episode and write its page, or serve the pages of all episodes."""

import os
import re
import signal
import sys
import webbrowser
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from pathlib import Path

from egopipe.base import console
from egopipe.base.errors import InputError
from egopipe.base.files import write_text
from egopipe.base.text import some
from egopipe.commands.show.moves import moves_of
from egopipe.commands.show.page import episode_page
from egopipe.commands.show.serving import SiteServer
from egopipe.commands.show.views import is_view, published_now, views_folder
from egopipe.data.episode_ids import named_by
from egopipe.data.store import Store, StoredEpisode
from egopipe.layout import MODEL, REPORT
from egopipe.plan.dag import Dag
from egopipe.report.page import way_up
from egopipe.report.site.survey import is_linked
from egopipe.stages.convert.rows import page_name
from egopipe.stages.convert.split import split_of
from egopipe.stages.convert.step import PAGE, ensure_store
from egopipe.stages.train.leaks import seen_by


class Viewer:
    """Renders the episodes of one dataset. With a run it reads the published model, and never trains."""

    def __init__(
        self, dag: Dag, dataset: str, run: str | None, chunks: int, needs_links: bool = False
    ) -> None:
        """With `needs_links`, a dataset's page whose rows are no links is written again."""
        dag.config.dataset(dataset)
        self.dag, self.dataset, self.run, self.chunks = dag, dataset, run, chunks
        if run is not None:
            dag.run(run)
            if not (model := dag.layout.run(run) / MODEL).is_file():
                raise InputError(f"{model} does not exist yet. Train it with `egopipe train --run {run}`.")
        # An upgrade does not make the dataset's page stale, so one of an earlier release is renewed here.
        page = dag.step("report", dataset)
        if receipt := page.artifact.published():
            page.forced |= PAGE.keys().isdisjoint(receipt.facts)
            page.forced |= needs_links and not is_linked(page.artifact.paths[0])
        self.store = ensure_store(dag, dataset)
        self.held_out = split_of(dag, dataset).held_out
        self.folder = views_folder(dag, dataset, run)
        self._dataset_shown = published_now(dag, dataset, None)
        if run is not None:
            from egopipe.policy.model_file import read_provenance  # imports torch

            self.held_out -= seen_by(read_provenance(model), dataset, split_of(dag, dataset).signatures)
            if not dag.step("train", run).is_current():
                console.warn(f"{model} is shown as it is, although it is stale. `egopipe status` says why.")

    def episode(self, given: str | None) -> StoredEpisode:
        """Return the episode of that id. The default is the first, or the first that the run has not seen."""
        return _chosen(self.store, self.dataset, given, self.held_out if self.run else ())

    def page(self, episode: StoredEpisode, up: str | None) -> str:
        """Return an episode's HTML. `up` is the relative URL of the results, if the page lies in them."""
        # A server keeps the store that it opened, but reads the model for each page.
        shows, predictions = published_now(self.dag, self.dataset, self.run) | self._dataset_shown, None
        if self.run is not None:
            from egopipe.commands.show.predictions import predict  # imports torch

            predictions = predict(self.dag, self.run, self.dataset, self.store, episode, self.chunks)
        is_held_out = episode.id in self.held_out
        moves = moves_of(self.dag.config.dataset(self.dataset), self.store, episode)
        return episode_page(self.dataset, self.store, episode, is_held_out, predictions, moves, shows, up)


def show(
    dag: Dag, dataset: str, episode_id: str | None, run: str | None, chunks: int, out: Path | None
) -> Path:
    """Write one episode's page, and return its path."""
    if out is not None:
        _refuse_another_file(out)
    viewer = Viewer(dag, dataset, run, chunks)
    episode = viewer.episode(episode_id)
    path = out or viewer.folder / page_name(episode.id)
    _refuse_another_file(path)
    write_text(path, viewer.page(episode, way_up(path)))
    print(f"{path} plays episode {episode.id} of {dataset}.")
    if episode_id is None and len(viewer.store.episodes) > 1:
        print(f"--episode chooses another of the {len(viewer.store.episodes):,}, and --serve plays them all.")
    return path


def start_server(
    dag: Dag, dataset: str, episode_id: str | None, run: str | None, chunks: int, port: int
) -> tuple[SiteServer, str]:
    """Return a server of the site and of all the dataset's episodes, and the address to open first."""
    viewer, root = Viewer(dag, dataset, run, chunks, needs_links=True), dag.layout.root
    folder, listing = (
        each.relative_to(root).as_posix() for each in (viewer.folder, dag.layout.dataset(dataset))
    )
    up = "../" * len(folder.split("/"))
    pages = {
        f"{folder}/{page_name(each.id)}": partial(viewer.page, each, up) for each in viewer.store.episodes
    }
    first = f"{listing}/{REPORT}"
    if episode_id is not None or run is not None:
        first = f"{folder}/{page_name(viewer.episode(episode_id).id)}"
    try:
        server = SiteServer(root, pages, [{"dataset": listing, "folder": folder}], port)
    except OSError as error:
        raise InputError(f"Cannot listen on port {port}: {error.strerror}. Choose another --port.") from error
    return server, server.url(first)


def serve(server: SiteServer, address: str) -> None:
    """Answer requests until SIGINT or SIGTERM."""
    for number in (signal.SIGINT, signal.SIGTERM):  # a shell's background job starts with SIGINT ignored
        signal.signal(number, signal.default_int_handler)
    print(f"{address} is open to this machine alone. Ctrl-C stops it.", flush=True)
    open_in_browser(address)
    with server, suppress(KeyboardInterrupt):
        server.serve_forever()


def open_in_browser(address: str) -> None:
    """Open a page for a person at a desktop. Elsewhere a text browser would take over the terminal."""
    has_desktop = sys.platform == "darwin" or {"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys()
    if has_desktop and sys.stdout.isatty():
        webbrowser.open(address)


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
    if path.exists() and not is_view(path):
        raise InputError(
            f"{path} is no page of `egopipe show`, so it is not written over. Move it, or name another file "
            "with --out."
        )
