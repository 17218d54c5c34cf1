"""Keeps a local copy of the needed files of a source in object storage. Does not import NumPy."""

import glob
import os
import posixpath
import shutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from egopipe.base import buckets
from egopipe.base.addresses import BucketAddress
from egopipe.base.console import notice
from egopipe.base.errors import EgopipeError, InputError
from egopipe.base.files import exclusive, write_json
from egopipe.base.hashes import fingerprint, is_visible
from egopipe.config.datasets import ReadSettings
from egopipe.data.sources.listing import FileTree, inside
from egopipe.data.sources.remote import download_needed, needs_parent, tree_at
from egopipe.layout import Layout


@dataclass(frozen=True)
class BucketCopy:
    """One listing of a source, and the folder into which its files are downloaded."""

    address: BucketAddress
    listing: buckets.Listing
    home: Path
    tree: FileTree  # the whole source, or one recording in it

    @classmethod
    def listed(cls, address: BucketAddress, layout: Layout, is_opening: bool) -> "BucketCopy":
        """Lists a source. As with a local one, a store stays usable when its source is gone or closed."""
        name = f"{address.bucket}-{fingerprint(str(address))[:12]}"
        record = layout.cache / "listings" / f"{name}.json"
        despite = buckets.Unreachable if is_opening else EgopipeError
        listing = buckets.remembered(record, partial(_list, address), despite)
        home = layout.sources / address.scheme / name
        return cls(address, listing, home, tree_at(address.key, listing, home / address.bucket, str(address)))

    @property
    def _root(self) -> Path:
        return self.home / self.address.bucket

    def by_names(self) -> FileTree:
        """Returns the tree under its address, where no file is ever found, whatever has been downloaded."""
        path, folder = (self.tree.path.relative_to(self.home), self.tree.folder.relative_to(self.home))
        scheme = Path(f"{self.address.scheme}:")
        return FileTree(scheme / path, scheme / folder, self.tree.names)

    def part(self, tree: FileTree) -> "BucketCopy":
        """Returns the copy of one recording, given as a part of `by_names`."""
        path, folder = (self.home.joinpath(*each.parts[1:]) for each in (tree.path, tree.folder))
        return replace(self, tree=FileTree(path, folder, tree.names))

    def digest(self) -> str:
        """Returns a hash of the names and checksums in the tree. A single file counts with its companions."""
        base = self.tree.folder.relative_to(self._root).as_posix()
        prefix = "" if base == "." else f"{base}/"
        keys = [prefix + name for name in self.tree.names]
        if self.tree.path != self.tree.folder:
            stem = f"{prefix}{self.tree.path.stem}."
            keys += [key for key in self.listing if key.startswith(stem)]
        return fingerprint({key.removeprefix(prefix): self.listing[key][:2] for key in keys})

    def fetch(self, settings: ReadSettings) -> FileTree:
        """Downloads what the settings need, and returns the local files."""
        waiting = f"Waiting for another download of {self.address}."
        with exclusive(self.home / ".lock", lambda: notice(waiting)):
            self._drop_outdated()
            download_needed(self.tree, self._root, settings, self._download)
        return self.tree

    def _drop_outdated(self) -> None:
        """Deletes the copies of objects that have changed or gone, so that all others match the listing."""
        record = self.home / ".listing.json"
        if (held := buckets.read_listing(record)) == self.listing:
            return
        if not held:
            shutil.rmtree(self._root, ignore_errors=True)
        for key, stored in held.items():
            if key not in self.listing or self.listing[key][:2] != stored[:2]:
                inside(self._root, key).unlink(missing_ok=True)
                with suppress(OSError):  # unless it is empty, the folder stays
                    os.removedirs(inside(self._root, key).parent)
        begun = {buckets.part_name(key, stored) for key, stored in self.listing.items()}
        for part in self.home.glob(".parts/*"):
            if part.name not in begun:
                part.unlink()
        write_json(record, self.listing, indent=None)

    def _download(self, keys: Iterable[str]) -> None:
        place_of = partial(inside, self._root)
        missing = {
            key: stored
            for key in keys
            if (stored := self.listing.get(key))
            and not (place_of(key).is_file() and place_of(key).stat().st_size == stored.size)
        }
        if missing:
            buckets.download(self.address, missing, place_of, self.home / ".parts")


@dataclass(frozen=True)
class _FoldersIn:
    """The names of the folders in a folder. It asks only for the one in question, as the rest may be huge."""

    address: BucketAddress

    def __contains__(self, name: object) -> bool:
        return bool(buckets.list_folder(self.address / str(name)))


def _list(address: BucketAddress) -> buckets.Listing:
    """Lists a folder, or a file with those of the same stem, or their parent if a format needs that."""
    folder, name = posixpath.split(address.key)
    parent, listing = address.at(folder), buckets.list_folder(address)
    if not listing and buckets.list_object(address):
        listing = buckets.list_folder(parent, f"{Path(name).stem}." if "." in name else name)
    if listing and name and needs_parent(name, _FoldersIn(parent)):
        listing = buckets.list_folder(parent)
    if not (listing := {key: each for key, each in listing.items() if all(map(is_visible, key.split("/")))}):
        remedy = (
            "An address takes no glob, so list them" if glob.has_magic(address.key) else "Check the address"
        )
        raise InputError(f"The source {address} does not exist, or is empty. {remedy}.")
    return listing
