"""Finds a file of a pretrained model, given as a path, a name on the Hugging Face hub or an address."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from egopipe.base import buckets, hub
from egopipe.base.addresses import BucketAddress, bucket_address
from egopipe.base.console import notice
from egopipe.base.errors import EgopipeError, InputError
from egopipe.base.files import exclusive, replacing
from egopipe.base.hashes import fingerprint
from egopipe.base.uploads import EXPORT_RECORD
from egopipe.layout import MODEL

EXPORTED_EPISODES = "egopipe_episodes.json"  # what an export without a model file trained on
_LARGEST_PUBLIC_COPY = 100_000_000
_SECONDS_OF_SILENCE = 30


@dataclass(frozen=True)
class PublicCopy:
    """Where a small file of a gated repository is published for everyone."""

    url: str
    sha256: str


def locate(source: str, names: Sequence[str], setting: str, public: PublicCopy | None = None) -> Path:
    """Find the file `source`, one of `names` in that folder, or the first name in that hub repository.

    `setting` is the config key that messages tell the user to change. `public` serves if the hub refuses.
    """
    path = Path(source).expanduser()
    if path.is_file():
        return path
    if path.is_dir():
        for name in names:
            if (path / name).is_file():
                return path / name
        raise InputError(f"The folder {path} has no {names[0]}. Set {setting} to that file or to its folder.")
    if address := hub.model_name(source):
        file = _download(address, names[0], setting, public)
        if setting == "model.weights":  # cache the two together, for a training without a network
            with suppress(UnknownOrigin):
                export_file_on_the_hub(source)
        return file
    raise InputError(
        f"{path} does not exist. Set {setting} to a file, a folder, or a hub name such as owner/name."
    )


class UnknownOrigin(EgopipeError):
    """Neither the hub nor its cache says whether a repository is one of egopipe's exports."""


def export_file_on_the_hub(source: str) -> Path | None:
    """Download an export's list of episodes, or else its record. Returns None for any other `source`."""
    if Path(source).expanduser().exists() or not (address := hub.model_name(source)):
        return None
    from huggingface_hub import errors, try_to_load_from_cache

    for name in EXPORTED_EPISODES, EXPORT_RECORD:
        try:
            return _hub_file(address, name, "")
        except EgopipeError as error:
            is_absent = isinstance(error.__cause__, errors.RemoteEntryNotFoundError)
            # The cache remembers a file that was absent.
            if not (is_absent or try_to_load_from_cache(address.repository, name, revision=address.revision)):
                raise UnknownOrigin(str(error)) from error
    return None


def model_path(checkpoint: str | Path) -> Path:
    """Return the local path of a model file. One at an address is first downloaded into the hub's cache."""
    if in_bucket := bucket_address(checkpoint):
        return _from_bucket(in_bucket)
    if not (address := hub.model_address(checkpoint)):
        return Path(checkpoint).expanduser()
    remedy = "`egopipe export` uploads one with --format egopipe. Other formats are for their own libraries."
    try:
        return _hub_file(address, MODEL, remedy)
    except EgopipeError as error:  # as for a local path that cannot be read
        raise InputError(str(error)) from error


def _from_bucket(address: BucketAddress) -> Path:
    """Download the model file at this address, or in this folder, unless its version is cached."""
    home = _cache() / address.scheme / fingerprint(str(address))

    def find() -> buckets.Listing:
        for place in [address] if address.key.endswith(".ckpt") else [address / MODEL, address]:
            if found := buckets.list_object(place):
                return found
        raise InputError(f"{address} does not exist, or is a folder without a {MODEL}. Check the address.")

    listing = buckets.remembered(home / "listing.json", find)
    ((key, stored),) = listing.items()
    file = home / fingerprint([key, stored.checksum]) / MODEL
    with exclusive(home / ".lock", lambda: notice(f"Waiting for another download of {address}.")):
        if not (file.is_file() and file.stat().st_size == stored.size):
            buckets.download(address, listing, lambda _: file, home / ".parts")
    return file


def _hub_file(address: hub.HubAddress, name: str, if_missing: str) -> Path:
    """Download one file of a repository. `if_missing` is the remedy if the repository lacks it."""
    from huggingface_hub import errors, hf_hub_download

    with hub.explaining(f"hf://{address.repository}"):
        try:
            return Path(
                hf_hub_download(
                    address.repository, name, revision=address.revision, local_files_only=buckets.is_offline()
                )
            )
        except errors.RemoteEntryNotFoundError as error:
            raise InputError(f"hf://{address.repository} has no {name}. {if_missing}") from error


def _download(address: hub.HubAddress, name: str, setting: str, public: PublicCopy | None) -> Path:
    """Download a file from the hub, or from its `public` copy if the hub denies access."""
    if public and (cached := _cached(public, name)):
        return cached
    not_local, local_copy = (
        f"{address.repository} is not a local path",
        f"set {setting} to a local copy of {name}",
    )
    try:
        return _hub_file(address, name, "Check the name.")
    except hub.AccessDenied as denied:
        cause = denied.cause
        if public:
            notice(f"The hub refused {name} of {address.repository}, so it comes from {public.url}.")
            try:
                return _fetch(public, name)
            except _Unavailable as failure:
                cause += f", and {public.url} {failure}"
        raise InputError(f"{not_local}. {cause}. {denied.remedy}, or {local_copy}.") from denied
    except EgopipeError as error:
        raise InputError(f"{not_local}. {error} Or {local_copy}.") from error


class _Unavailable(Exception):
    """The public copy failed. The text completes a sentence that starts with its URL."""


def _cache() -> Path:
    """Return the folder for other downloads than the hub's: under HF_HOME, which a cluster's nodes share."""
    from huggingface_hub import constants

    return Path(constants.HF_ASSETS_CACHE, "egopipe")


def _cached(public: PublicCopy, name: str) -> Path | None:
    """Return the cached public copy, or None if it is missing or its checksum is wrong."""
    path = _cache() / public.sha256 / name
    with suppress(OSError):
        if hashlib.sha256(path.read_bytes()).hexdigest() == public.sha256:
            return path
    return None


def _fetch(public: PublicCopy, name: str) -> Path:
    """Download the public copy, verify its checksum, and return its path in the cache."""
    from http.client import HTTPException
    from urllib.request import urlopen

    try:
        with urlopen(public.url, timeout=_SECONDS_OF_SILENCE) as answer:
            content = answer.read(_LARGEST_PUBLIC_COPY)
    except (OSError, HTTPException) as error:
        raise _Unavailable(f"could not be fetched ({error})") from error
    if (found := hashlib.sha256(content).hexdigest()) != public.sha256:
        raise _Unavailable(f"gave a file with the SHA-256 {found} in place of {public.sha256}")
    path = _cache() / public.sha256 / name
    with replacing(path) as scratch:
        scratch.write_bytes(content)
    return path
