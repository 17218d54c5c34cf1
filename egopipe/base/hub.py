"""Parses `hf://` addresses, and turns failed requests to the Hugging Face hub into messages."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from time import sleep
from typing import Any, NamedTuple, TypeVar

from egopipe.base.console import notice
from egopipe.base.errors import EgopipeError, InputError

_REPOSITORY = r"(?a:\w[\w.-]*/\w[\w.-]*)"
_MODEL = re.compile(rf"(?:hf://)?({_REPOSITORY})(?:@(\S+))?")
_DATASET = re.compile(rf"hf://datasets/({_REPOSITORY})(?:/([^@]*))?(?:@(.+))?")

_DENIED, _BUSY = (401, 403), (408, 429, 500, 502, 503, 504)
_WAITS = (1, 2, 4, 8, 16, 32)  # seconds, unless the hub says how long
_LONGEST_WAIT = 310  # the hub counts requests in windows of five minutes
_SECOND_TIMEOUT = 8  # times the first

_Answer = TypeVar("_Answer")


class HubAddress(NamedTuple):
    repository: str
    revision: str | None
    path: str = ""  # inside a dataset


class AccessDenied(InputError):
    """The hub refused a request. It also does so for a name that does not exist, unless one is logged in."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause, remedy)
        self.cause, self.remedy = cause, remedy

    def __str__(self) -> str:
        return f"{self.cause}. {self.remedy}."


def model_name(text: str) -> HubAddress | None:
    """Parses `owner/name[@revision]`, with or without `hf://`. Returns None for any other text."""
    match = _MODEL.fullmatch(text)
    return HubAddress(match[1], match[2]) if match else None


def model_address(place: str | Path) -> HubAddress | None:
    """Parses `hf://owner/name[@revision]`. Returns None for a local path, and refuses a malformed address."""
    # `Path` turns `hf://` into `hf:/`.
    if not (found := re.fullmatch("hf://?(.*?)/?", str(place), re.DOTALL)):
        return None
    if not (address := model_name(found[1])):
        raise InputError(f"hf://{found[1]} is not the address of a model. Write hf://owner/name[@revision].")
    return address


def dataset_address(source: str) -> HubAddress:
    """Parses `hf://datasets/owner/name[/path][@revision]`, and refuses any other text."""
    if not (match := _DATASET.fullmatch(source)):
        raise InputError(
            f"{source} is not the address of a dataset. Write hf://datasets/owner/name[/path][@revision]."
        )
    return HubAddress(match[1], match[3], match[2] or "")


@contextmanager
def explaining(address: str, *, uploading: bool = False) -> Iterator[None]:
    """Turns any error from a request about `address` into one that names the cause and the remedy."""
    try:
        yield
    except EgopipeError:
        raise
    except Exception as error:  # the HTTP library, and so its errors, depends on huggingface_hub's version
        raise _denial(error, address, uploading) or _failure(error, address, uploading) from error


def _denial(error: Exception, address: str, uploading: bool) -> AccessDenied | None:
    from huggingface_hub import errors

    response = _response(error, _DENIED)
    if uploading:
        if response is None and not isinstance(error, errors.LocalTokenNotFoundError):
            return None
        return AccessDenied(
            f"You may not write to {address}",
            "Check the owner's name, and run `hf auth login` with a token that may write",
        )
    if isinstance(error, errors.GatedRepoError):
        return AccessDenied(f"{address} is gated", "Accept its licence on its page, and run `hf auth login`")
    if isinstance(error, errors.RepositoryNotFoundError):
        return AccessDenied(
            f"{address} does not exist, or is private or gated",
            "Check the name, or get access on its page and log in with `hf auth login`",
        )
    if response is not None:
        return AccessDenied(
            f"The hub refused {address} (HTTP {response.status_code})",
            "Log in with `hf auth login`, with a token that may read it",
        )
    return None


def _failure(error: Exception, address: str, uploading: bool) -> EgopipeError:
    from huggingface_hub import constants, errors

    if isinstance(error, errors.RevisionNotFoundError):
        return InputError(f"{address}: the repository has no such branch, tag or commit. Check it.")
    if isinstance(error, errors.HFValidationError):
        return InputError(f"{address} is not a valid name on the hub. Check it.")
    failed = f"Cannot upload to {address}" if uploading else f"Cannot download {address}"
    again = "run the command again" if uploading else "run the command again: finished files are kept"
    if (response := _response(error, _BUSY)) is not None:
        remedy = "Log in with `hf auth login` for a higher limit" if response.status_code == 429 else "Wait"
        return EgopipeError(
            f"{failed}: {constants.ENDPOINT} is still busy (HTTP {response.status_code}). {remedy}, and "
            f"{again}."
        )
    cause = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
    return EgopipeError(
        f"{failed} at {constants.ENDPOINT}: {cause}. Check the network and HF_HUB_OFFLINE, and {again}."
    )


def with_retries(request: Callable[[float | None], _Answer], timeout: float | None = None) -> _Answer:
    """Returns `request(timeout)`, and retries it if the hub is slow or busy, but not if the network is down.

    It is for the requests that huggingface_hub does not retry itself: a dataset's info and its list of files.
    """
    waits, has_timed_out = iter(_WAITS), False
    while True:
        try:
            return request(timeout)
        except Exception as error:
            if not has_timed_out and any(type(each).__name__ == "ReadTimeout" for each in _causes(error)):
                has_timed_out, timeout = True, timeout and timeout * _SECOND_TIMEOUT
                notice("The hub is slow to answer. Asking again.")
                continue
            response, default_wait = _response(error, _BUSY), next(waits, None)
            if response is None or default_wait is None:
                raise
            if (wait := _stated_wait(response) or default_wait) > _LONGEST_WAIT:
                raise
            notice(f"The hub is busy (HTTP {response.status_code}). Asking again in {wait} s.")
            sleep(wait)


def _response(error: BaseException, statuses: tuple[int, ...]) -> Any:
    """Returns the HTTP response behind an error, if it has one of these statuses.

    It searches the error's causes too, since the library wraps a 403 in an error that blames the connection.
    """
    responses = (getattr(each, "response", None) for each in _causes(error))
    return next((each for each in responses if getattr(each, "status_code", None) in statuses), None)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _stated_wait(response: Any) -> int | None:
    stated = re.fullmatch(r"([0-9]{1,9})", response.headers.get("Retry-After", ""))
    if not stated and response.status_code == 429:
        stated = re.search(r"\bt=([0-9]{1,9})", response.headers.get("RateLimit", ""))
    return int(stated[1]) if stated else None
