"""The result of a check, which findings stop training, and helpers that write a remedy."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any

from egopipe.base.errors import InputError
from egopipe.base.hashes import fingerprint
from egopipe.base.text import IN_BACKTICKS
from egopipe.config.datasets import DatasetConfig
from egopipe.config.findings import KINDS, kind_and_text
from egopipe.config.yaml_text import parse_yaml
from egopipe.data.episode_ids import as_ranges

_ENTRIES_PASTED = 12
# Remedies that add to a key. Any other is meant to replace what the key holds.
_ADDITION = re.compile(rf"`(episodes|rescale|recordings|actions(?=: \{{wrap)): ([\[{{]{IN_BACKTICKS})`")


@dataclass(frozen=True)
class Finding:
    """Something that a check or a reader noticed. One with an empty text only flags its episodes.

    It stops training if it has a kind. Otherwise it is a note, for the dataset's page and `inspect`.
    """

    text: str
    flag: str | None = None  # a short label for each of `episodes` on the dataset's page
    episodes: Collection[str] = ()
    kind: str | None = None  # one of `KINDS`, or `UNUSABLE`
    subject: str = ""  # what it is about besides `episodes`, such as a camera or a dimension

    @property
    def is_note(self) -> bool:
        return self.kind is None

    @classmethod
    def of_warning(cls, warning: str) -> "Finding":
        """Return the finding for a reader's warning."""
        kind, text = kind_and_text(warning)
        return cls(text, kind=kind, subject=text)


def unaccepted(findings: Iterable[Finding], accept: Collection[str]) -> dict[str, list[Finding]]:
    """Return the findings that stop training, under the entry of `accept` that would accept them.

    The entry is their kind and a hash of what they are about, so it covers no later finding of that kind.
    """
    by_kind = defaultdict(list)
    for each in findings:
        if each.kind and each.kind not in accept:
            by_kind[each.kind].append(each)
    by_waiver = {
        f"{kind}/{fingerprint(sorted([each.subject, sorted(each.episodes)] for each in own))[:6]}": own
        for kind, own in by_kind.items()
    }
    return {waiver: own for waiver, own in by_waiver.items() if waiver not in accept}


def stop_texts(stops: dict[str, list[Finding]]) -> list[str]:
    """Write each of the findings that `unaccepted` returns, after its kind."""
    return [f"{each.kind}: {each.text}" for own in stops.values() for each in own if each.text]


def way_out(stops: dict[str, list[Finding]], accept: Collection[str], dataset: str) -> str:
    """Return text that says where the remedies go, with the line that accepts the findings instead."""
    text = f"Put the setting that mends it under datasets.{dataset}."
    if waivers := [waiver for waiver, own in stops.items() if own[0].kind in KINDS]:
        text += f" If the data is right as it is, put `accept: [{', '.join([*accept, *waivers])}]` there."
    return text


def refuse(findings: Iterable[Finding], accept: Collection[str], dataset: str, heading: str) -> None:
    """Raise an error that begins with `heading`, if any of the findings has a kind that is not accepted."""
    if stops := unaccepted(findings, accept):
        lines = "\n  ".join([heading, *stop_texts(stops)])
        raise InputError(f"{lines}\n{way_out(stops, accept, dataset)}")


def as_setting(episodes: Collection[str]) -> str:
    """Write episode ids as a list to paste into a config."""
    entries = as_ranges(episodes)
    text = json.dumps(entries[:_ENTRIES_PASTED], ensure_ascii=False)
    return text if len(entries) <= _ENTRIES_PASTED else f"{text[:-1]}, ...]"


def exclusion(episodes: Collection[str]) -> str:
    """Write the setting that excludes these episodes."""
    rest = "" if len(as_ranges(episodes)) <= _ENTRIES_PASTED else " (the dataset's page gives the whole list)"
    return f"`episodes: {{exclude: {as_setting(episodes)}}}`{rest}"


def keeping_settings(findings: Iterable[Finding], settings: DatasetConfig) -> list[Finding]:
    """Add what the config already says to each line to paste, since that line will replace it."""
    keys = {"episodes", "rescale", "recordings", "actions"}
    given = settings.model_dump(mode="json", include=keys, exclude_defaults=True)

    def whole_line(line: re.Match[str]) -> str:
        if not (earlier := given.get(line[1])):
            return line[0]
        try:
            value = _joined(earlier, parse_yaml(line[2], "a remedy"))
        except InputError:  # it is no remedy, but part of a name or a task
            return line[0]
        return f"`{line[1]}: {json.dumps(value, ensure_ascii=False, default=str)}`".replace('"..."]', "...]")

    return [replace(each, text=_ADDITION.sub(whole_line, each.text)) for each in findings]


def _joined(earlier: Any, added: Any) -> Any:
    if isinstance(earlier, dict) and isinstance(added, dict):
        return earlier | {key: _joined(earlier.get(key), value) for key, value in added.items()}
    return earlier + added if isinstance(earlier, list) and isinstance(added, list) else added
