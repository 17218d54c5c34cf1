"""Asking the hub again when it is slow or busy. A network that is down is reported at once."""

import re
from collections.abc import Callable, Iterator
from threading import Event
from time import sleep
from typing import Any, TypeVar

from egopipe.base.console import notice

_BUSY = (408, 429, 500, 502, 503, 504)
_WAITS = (1, 2, 4, 8, 16, 32)  # seconds, unless the hub says how long
_LONGEST_WAIT = 310  # the hub counts requests in windows of five minutes
_SECOND_CHANCE = 8  # times as long as the first limit

_Answer = TypeVar("_Answer")


def patiently(
    ask: Callable[[float | None], _Answer], seconds: float | None = None, stop: Event | None = None
) -> _Answer:
    """Returns the answer of `ask`, which is given its time limit. `stop` ends the waiting of a thread."""
    waits, was_slow = iter(_WAITS), False
    while True:
        try:
            return ask(seconds)
        except Exception as error:  # the HTTP library, and so its errors, changes with the release
            if not was_slow and any(type(each).__name__ == "ReadTimeout" for each in _causes(error)):
                was_slow, seconds = True, seconds and seconds * _SECOND_CHANCE
                notice("The hub is slow to answer. Asking again.")
                continue
            refusal, usual = refusal_in(error), next(waits, None)
            if refusal is None or usual is None or (wait := _stated_wait(refusal) or usual) > _LONGEST_WAIT:
                raise
            notice(f"The hub is busy (HTTP {refusal.status_code}). Asking again in {wait} s.")
            if stop is None:
                sleep(wait)
            elif stop.wait(wait):
                raise


def refusal_in(error: BaseException) -> Any:
    """Returns the answer behind an error, if it is one that a later request may not get."""
    answers = (getattr(each, "response", None) for each in _causes(error))
    return next((each for each in answers if getattr(each, "status_code", None) in _BUSY), None)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _stated_wait(answer: Any) -> int | None:
    stated = re.fullmatch(r"([0-9]{1,9})", answer.headers.get("Retry-After", ""))
    if not stated and answer.status_code == 429:
        stated = re.search(r"\bt=([0-9]{1,9})", answer.headers.get("RateLimit", ""))
    return int(stated[1]) if stated else None
