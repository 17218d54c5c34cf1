"""`hf://datasets/owner/name[/path][@revision]`: a local copy of the needed files of a hub dataset."""

import posixpath
import re
import shutil
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path, PurePosixPath
from pkgutil import resolve_name
from threading import Event
from typing import Any
from urllib.parse import quote, unquote

from huggingface_hub import DatasetInfo, HfApi, RepoFile, constants, errors
from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

from egopipe.base.console import notice, progress
from egopipe.base.errors import EgopipeError, InputError, check_format_version, suggest
from egopipe.base.files import exclusive, read_json, write_json
from egopipe.base.hashes import is_visible
from egopipe.config.datasets import ReadSettings
from egopipe.data.sources import registry
from egopipe.data.sources.formats.video import TABLE_SUFFIXES, VIDEO_SUFFIXES
from egopipe.data.sources.listing import FileTree, inside, stem
from egopipe.data.sources.patience import patiently, refusal_in

FORMAT_VERSION = 1
_ADDRESS = re.compile(
    r"hf://datasets/(?P<repository>(?a:\w[\w.-]*/\w[\w.-]*))(/(?P<path>[^@]*))?(@(?P<revision>.+))?"
)
_SECONDS_TO_ANSWER = 5
_DOWNLOADS_AT_ONCE = 8
_FULL_LISTING_FROM = 1000  # the hub's summary of a dataset can leave out files of a large one


def fetch(source: str, settings: ReadSettings, folder: Path) -> tuple[FileTree, str]:
    """Returns the files and the revision that pins them. Once they are here, no network is needed."""
    address = _ADDRESS.fullmatch(source)
    if not address:
        raise InputError(
            f"{source} is not the address of a dataset. Write hf://datasets/owner/name[/path][@revision]."
        )
    home = folder / "hub" / address["repository"]
    with exclusive(home / ".lock", lambda: notice(f"Waiting for another download of {source}.")):
        copy = _Copy(source, address["repository"], unquote(address["revision"] or "main"), home)
        tree, base = _tree_at(f"{address['path'] or ''}/{copy.path}", copy, source)
        tree.folder.mkdir(parents=True, exist_ok=True)

        def get(names: Iterable[str]) -> None:
            copy.download(posixpath.normpath(posixpath.join(base, n)) if base else n for n in names)

        if tree.path != tree.folder:  # a video's table lies beside it
            get(stem(tree.path.name) + suffix for suffix in TABLE_SUFFIXES if tree.by_id(VIDEO_SUFFIXES))
        for each, names in registry.candidates(tree, settings):
            if each.download:
                resolve_name(each.download)(tree, settings, get)
            else:
                get(names)
                get(each.files(tree, settings))  # which an index among those may have lengthened
            if each.recognize and resolve_name(each.recognize)(tree):
                break
    return tree, f"{copy.commit}/{copy.path}".rstrip("/")


def _tree_at(written: str, copy: "_Copy", source: str) -> tuple[FileTree, str]:
    """Returns the file or folder at a path in the dataset, and the path of the tree's folder."""
    names = [name for name in copy.names if all(map(is_visible, name.split("/")))]
    path = "/".join(filter(None, written.split("/")))
    if not path:
        return FileTree(copy.root, copy.root, names), ""
    folders = {str(each) for name in names for each in PurePosixPath(name).parents[:-1]}
    if not (path := next((each for each in (path, unquote(path)) if each in folders or each in names), "")):
        asked = written.strip("/")
        raise InputError(f"{source}: the dataset has no {asked!r}. {suggest(asked, [*folders, *names])}")
    parent, name = posixpath.split(path)
    if name.startswith("replay_buffer.") and posixpath.join(parent, "videos") in folders:
        return _tree_at(parent, copy, source)  # its cameras lie beside it
    place = inside(copy.root, path)
    if path not in folders:
        return FileTree(place, place.parent, [name]), parent
    return FileTree(
        place, place, [n.removeprefix(f"{path}/") for n in names if n.startswith(f"{path}/")]
    ), path


class _Copy:
    """One commit of a dataset, of which any part may be on this disk."""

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
            with self._explaining():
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
        """Downloads those that the dataset has and this disk lacks. A file appears only when it is whole."""
        missing = [name for name in dict.fromkeys(names) if name in self._sizes and not self._is_here(name)]
        if not missing:
            return
        self._make_room(missing)
        with self._explaining(), _without_hub_bars():
            if not self._has_answered:  # downloads would try again and again, for minutes
                self._ask_about(self.commit)
                self._has_answered = True
            stop = Event()
            with (
                progress(f"Downloading {self._repository}", len(missing), "files") as advance,
                ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool,
            ):
                try:
                    for _ in pool.map(partial(self._download_one, stop=stop), missing):
                        advance()
                finally:  # or Ctrl-C would wait for the threads that wait for a busy hub
                    stop.set()

    def _ask_about(self, revision: str, **options: Any) -> DatasetInfo:
        ask = partial(self._api.dataset_info, self._repository, revision=revision, **options)
        return patiently(lambda seconds: ask(timeout=seconds), _SECONDS_TO_ANSWER)

    def _resolve_first(self, revisions: list[str]) -> tuple[str, dict[str, object]]:
        for revision in revisions[:-1]:
            with suppress(errors.RevisionNotFoundError):
                return revision, self._resolve(revision)
        return revisions[-1], self._resolve(revisions[-1])

    def _resolve(self, revision: str) -> dict[str, object]:
        info = self._ask_about(revision, files_metadata=True)
        if not re.fullmatch("[0-9a-f]{40,64}", info.sha or ""):
            raise EgopipeError(f"{constants.ENDPOINT} names no commit for {self._source}. Check HF_ENDPOINT.")
        sizes = {file.rfilename: file.size for file in info.siblings or ()}
        if not 0 < len(sizes) < _FULL_LISTING_FROM:
            options: dict[str, Any] = {"recursive": True, "revision": info.sha, "repo_type": "dataset"}
            tree = patiently(lambda _: list(self._api.list_repo_tree(self._repository, **options)))
            sizes = {file.path: file.size for file in tree if isinstance(file, RepoFile)}
        return {"format_version": FORMAT_VERSION, "commit": info.sha, "files": sizes}

    def _is_here(self, name: str) -> bool:
        path = inside(self.root, name)
        if not path.is_file():
            return False
        size = self._sizes[name]
        return path.stat().st_size > 0 if size is None else path.stat().st_size == size

    def _make_room(self, names: list[str]) -> None:
        for remnant in self.root.glob(".cache/huggingface/**/*.incomplete"):  # of a download that was killed
            remnant.unlink()
        needed, free = sum(self._sizes[name] or 0 for name in names), shutil.disk_usage(self.root).free
        if needed > free:
            raise InputError(
                f"{self._source} needs {needed / 1e9:,.1f} GB more in {self.root}, and {free / 1e9:,.1f} GB "
                "are free. Make room, or choose fewer `cameras` or `episodes`."
            )

    def _download_one(self, name: str, stop: Event) -> None:
        inside(self.root, name).unlink(missing_ok=True)  # or the library would take a damaged copy for whole
        options: dict[str, Any] = {"repo_type": "dataset", "revision": self.commit, "local_dir": self.root}
        patiently(lambda _: self._api.hf_hub_download(self._repository, name, **options), stop=stop)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except EgopipeError:
            raise
        except errors.RevisionNotFoundError as error:
            raise InputError(
                f"{self._source}: the dataset has no such branch, tag or commit. Check it."
            ) from error
        except errors.RepositoryNotFoundError as error:
            raise InputError(
                f"{self._source} does not exist, or is private or gated. Check the name, or get access on "
                "its page and log in with `hf auth login`."
            ) from error
        except Exception as error:  # the HTTP library, and so its errors, changes with the release
            cause = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
            if (answer := refusal_in(error)) is not None:
                remedy = (
                    "Log in with `hf auth login` for a higher limit" if answer.status_code == 429 else "Wait"
                )
                raise EgopipeError(
                    f"Cannot download {self._source}: {constants.ENDPOINT} is still busy (HTTP "
                    f"{answer.status_code}). {remedy}, and run the command again: finished files are kept."
                ) from error
            raise EgopipeError(
                f"Cannot download {self._source} from {constants.ENDPOINT}: {cause}. Check the network and "
                "HF_HUB_OFFLINE, and run the command again: finished files are kept."
            ) from error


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
