"""Downloads the needed files of `hf://datasets/owner/name[/path][@revision]`."""

import re
import shutil
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from huggingface_hub import DatasetInfo, HfApi, RepoFile, constants, errors
from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

from egopipe.base import hub
from egopipe.base.console import notice, progress
from egopipe.base.errors import EgopipeError, InputError, check_format_version
from egopipe.base.files import exclusive, read_json, write_json
from egopipe.config.datasets import ReadSettings
from egopipe.data.sources.listing import FileTree, inside
from egopipe.data.sources.remote import download_needed, tree_at

FORMAT_VERSION = 1
_SECONDS_TO_ANSWER = 5
_DOWNLOADS_AT_ONCE = 8
_FULL_LISTING_FROM = 1000  # the hub's summary of a dataset can leave out files of a large one


def fetch(source: str, settings: ReadSettings, folder: Path) -> tuple[FileTree, str]:
    """Downloads what the settings need, and returns the local files and their exact revision.

    Files that are already in `folder` need no network.
    """
    with exclusive(
        _home(source, folder) / ".lock", lambda: notice(f"Waiting for another download of {source}.")
    ):
        tree, copy = listed(source, folder)
        download_needed(tree, copy.root, settings, copy.download)
    return tree, f"{copy.commit}/{copy.path}".rstrip("/")


def listed(source: str, folder: Path) -> tuple[FileTree, "_Copy"]:
    """Returns a source's files, without downloading any. Only the first call asks the hub."""
    address = hub.dataset_address(source)
    copy = _Copy(source, address.repository, unquote(address.revision or "main"), _home(source, folder))
    return tree_at(f"{address.path}/{copy.path}", copy.names, copy.root, source), copy


def _home(source: str, folder: Path) -> Path:
    return folder / "hub" / hub.dataset_address(source).repository


class _Copy:
    """The local copy of one commit of a dataset. Its files are downloaded as they are needed."""

    def __init__(self, source: str, repository: str, revision: str, home: Path) -> None:
        self._source, self._repository = source, repository
        self._api = HfApi()
        # A path may follow the revision, which may itself hold slashes.
        parts = revision.split("/")
        records = {
            own: home / "revisions" / f"{quote(own, safe='')}.json"
            for own in ("/".join(parts[:count]) for count in range(len(parts), 0, -1))
        }
        found = next((own for own, record in records.items() if record.exists()), None)
        self._has_answered = found is None
        if found is None:
            with hub.explaining(source):
                found, facts = self._resolve_first(list(records))
            write_json(records[found], facts, indent=None)
        record, self.path = records[found], revision.removeprefix(found).strip("/")
        known = read_json(record, "Delete it, and it is fetched again.")
        check_format_version(known.get("format_version"), FORMAT_VERSION, record)
        self.commit: str = known["commit"]
        self._sizes: dict[str, int | None] = known["files"]
        self.names = sorted(self._sizes)
        self.root = home / self.commit

    def download(self, names: Iterable[str]) -> None:
        """Downloads the named files that the dataset has and this disk lacks. Each appears atomically."""
        missing = [name for name in dict.fromkeys(names) if name in self._sizes and not self._is_here(name)]
        if not missing:
            return
        self._make_room(missing)
        with hub.explaining(self._source), _without_hub_bars():
            if not self._has_answered:  # fail at once when offline, since downloads retry for minutes
                self._dataset_info(self.commit)
                self._has_answered = True
            with (
                progress(f"Downloading {self._repository}", len(missing), "files") as advance,
                ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool,
            ):
                for _ in pool.map(self._download_one, missing):
                    advance()

    def _dataset_info(self, revision: str, **options: Any) -> DatasetInfo:
        request = partial(self._api.dataset_info, self._repository, revision=revision, **options)
        return hub.with_retries(lambda seconds: request(timeout=seconds), _SECONDS_TO_ANSWER)

    def _resolve_first(self, revisions: list[str]) -> tuple[str, dict[str, object]]:
        """Returns the first of these revisions that exists, with its commit and file sizes."""
        for revision in revisions[:-1]:
            with suppress(errors.RevisionNotFoundError):
                return revision, self._resolve(revision)
        return revisions[-1], self._resolve(revisions[-1])

    def _resolve(self, revision: str) -> dict[str, object]:
        info = self._dataset_info(revision, files_metadata=True)
        if not re.fullmatch("[0-9a-f]{40,64}", info.sha or ""):
            raise EgopipeError(f"{constants.ENDPOINT} names no commit for {self._source}. Check HF_ENDPOINT.")
        sizes = {file.rfilename: file.size for file in info.siblings or ()}
        if not 0 < len(sizes) < _FULL_LISTING_FROM:
            options: dict[str, Any] = {"recursive": True, "revision": info.sha, "repo_type": "dataset"}
            tree = hub.with_retries(lambda _: list(self._api.list_repo_tree(self._repository, **options)))
            sizes = {file.path: file.size for file in tree if isinstance(file, RepoFile)}
        return {"format_version": FORMAT_VERSION, "commit": info.sha, "files": sizes}

    def _is_here(self, name: str) -> bool:
        path = inside(self.root, name)
        if not path.is_file():
            return False
        size = self._sizes[name]
        return path.stat().st_size > 0 if size is None else path.stat().st_size == size

    def _make_room(self, names: list[str]) -> None:
        """Deletes interrupted downloads, and raises InputError if these files would not fit on the disk."""
        for remnant in self.root.glob(".cache/huggingface/**/*.incomplete"):
            remnant.unlink()
        needed, free = sum(self._sizes[name] or 0 for name in names), shutil.disk_usage(self.root).free
        if needed > free:
            raise InputError(
                f"{self._source} needs {needed / 1e9:,.1f} GB more in {self.root}, and {free / 1e9:,.1f} GB "
                "are free. Make room, or choose fewer `cameras` or `episodes`."
            )

    def _download_one(self, name: str) -> None:
        inside(self.root, name).unlink(missing_ok=True)  # the library would accept a damaged copy
        self._api.hf_hub_download(
            self._repository, name, repo_type="dataset", revision=self.commit, local_dir=self.root
        )


@contextmanager
def _without_hub_bars() -> Iterator[None]:
    were_shown = not are_progress_bars_disabled()
    if were_shown:
        disable_progress_bars()
    try:
        yield
    finally:
        if were_shown:
            enable_progress_bars()
