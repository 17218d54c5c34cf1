"""One file of a pretrained model, given as a path or as a name on the Hugging Face hub."""

import hashlib
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from egopipe.base.console import notice
from egopipe.base.errors import InputError
from egopipe.base.files import replacing
from egopipe.layout import MODEL

_HUB_NAME = re.compile(r"(?:hf://)?(?P<repository>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>\S+))?", re.ASCII)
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
    if hub_name := _HUB_NAME.fullmatch(source):
        return _download(hub_name["repository"], hub_name["revision"], names[0], setting, public)
    raise InputError(
        f"{path} does not exist. Set {setting} to a file, a folder, or a hub name such as owner/name."
    )


def hub_address(place: str | Path) -> tuple[str, str | None] | None:
    """The repository and revision in `hf://owner/name[@revision]`, of which `Path` drops a slash."""
    if not (found := re.fullmatch("hf://?(.*?)/?", str(place), re.DOTALL)):
        return None
    if not (name := _HUB_NAME.fullmatch(found[1])):
        raise InputError(f"hf://{found[1]} is not the address of a model. Write hf://owner/name[@revision].")
    return name["repository"], name["revision"]


def model_path(checkpoint: str | Path) -> Path:
    """Find a model file on this disk. One on the hub is first downloaded into the Hugging Face cache."""
    if not (address := hub_address(checkpoint)):
        return Path(checkpoint).expanduser()
    from huggingface_hub import errors, hf_hub_download

    repository, revision = address
    try:
        return Path(hf_hub_download(repository, MODEL, revision=revision))
    except errors.RemoteEntryNotFoundError as error:
        raise InputError(
            f"hf://{repository} has no {MODEL}. `egopipe export` uploads one with --format egopipe, while "
            "the other formats are for their own libraries."
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise InputError(
            f"hf://{repository} does not exist, or is private or gated. Check the name, or get access and "
            "log in with `hf auth login`."
        ) from error
    except (OSError, errors.EntryNotFoundError, errors.HFValidationError) as error:
        if status := _refusal_status(error):
            raise InputError(
                f"The hub refused hf://{repository} (HTTP {status}). Log in with `hf auth login`, with a "
                "token that may read it."
            ) from error
        cause = " ".join(str(error).split())
        raise InputError(
            f"Cannot fetch hf://{repository} ({cause}). Check the address and the connection."
        ) from error


def _download(
    repository: str, revision: str | None, name: str, setting: str, public: PublicCopy | None
) -> Path:
    from huggingface_hub import errors, hf_hub_download

    if public and (cached := _cached(public, name)):
        return cached
    try:
        return Path(hf_hub_download(repository, name, revision=revision))
    except (OSError, errors.EntryNotFoundError, errors.HFValidationError) as error:
        local_copy = f"set {setting} to a local copy of {name}"
        if isinstance(error, errors.GatedRepoError):
            cause = f"{repository} is gated"
            remedy = f"Accept its licence at https://huggingface.co/{repository} and run `hf auth login`"
        elif status := _refusal_status(error):
            # To those who are not logged in, the hub answers 401 for a name that does not exist, too.
            cause = f"{repository} is not a local path, and the hub refused its {name} (HTTP {status})"
            remedy = "Check the name and run `hf auth login` with a token that may read it"
        else:
            raise InputError(
                f"{repository} is not a local path, and its {name} could not be fetched from the hub "
                f"({' '.join(str(error).split())}). Check the name and the connection, or {local_copy}."
            ) from error
        if public:
            notice(f"The hub refused {name} of {repository}, so it comes from {public.url}.")
            try:
                return _fetch(public, name)
            except _Unavailable as failure:
                cause += f", and {public.url} {failure}"
        raise InputError(f"{cause}. {remedy}, or {local_copy}.") from error


def _refusal_status(error: BaseException) -> int | None:
    """The hub's client wraps a 403 in an error that blames the connection."""
    for each in (error, error.__cause__):
        if (status := getattr(getattr(each, "response", None), "status_code", None)) in (401, 403):
            return status
    return None


class _Unavailable(Exception):
    """Its text goes on from the address that failed."""


def _cache_path(public: PublicCopy, name: str) -> Path:
    """Under HF_HOME, which a cluster's nodes share."""
    from huggingface_hub import constants

    return Path(constants.HF_ASSETS_CACHE, "egopipe", public.sha256, name)


def _cached(public: PublicCopy, name: str) -> Path | None:
    path = _cache_path(public, name)
    with suppress(OSError):
        if hashlib.sha256(path.read_bytes()).hexdigest() == public.sha256:
            return path
    return None


def _fetch(public: PublicCopy, name: str) -> Path:
    from http.client import HTTPException
    from urllib.request import urlopen

    try:
        with urlopen(public.url, timeout=_SECONDS_OF_SILENCE) as answer:
            content = answer.read(_LARGEST_PUBLIC_COPY)
    except (OSError, HTTPException) as error:
        raise _Unavailable(f"could not be fetched ({error})") from error
    if (found := hashlib.sha256(content).hexdigest()) != public.sha256:
        raise _Unavailable(f"gave a file with the SHA-256 {found} in place of {public.sha256}")
    path = _cache_path(public, name)
    with replacing(path) as scratch:
        scratch.write_bytes(content)
    return path
