"""Merges recordings of one robot into one source: puts their joints in one order, and reports conflicts."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from egopipe.actions.naming import Vector, places_in
from egopipe.base.errors import InputError
from egopipe.base.text import some
from egopipe.config.datasets import ReadSettings
from egopipe.data.sources import limits
from egopipe.data.sources.edits.editing import Edit, EditedEpisode
from egopipe.data.sources.edits.resampling import is_thinned
from egopipe.data.sources.edits.slices import Cut, Shape, first_tables, shape_of
from egopipe.data.sources.episode import Episode, FileTimes, Source, Table

_TABLES_SAMPLED = 8
JointOrder = Mapping[str, Sequence[str]]  # the names of the joints, under "state" and "action"


@dataclass
class OpenRecording:
    """One opened recording of a source."""

    name: str
    settings: ReadSettings
    source: Source  # its episodes are all that the reader lists, unedited
    cuts: list[Cut]
    episodes: list[EditedEpisode]

    @cached_property
    def tables(self) -> list[Table]:
        """The first few tables before resampling. Empty if no episode can be read."""
        unsampled = self.settings.model_copy(update={"resample": None})
        with suppress(InputError):  # each episode then reports its own fault
            return first_tables([replace(e, settings=unsampled) for e in self.episodes], _TABLES_SAMPLED)
        return []

    def thinned_tables(self) -> list[Table]:
        """Returns a few tables from which `resample` drops rows.

        The first episodes may already be at its rate.
        """
        found: list[Table] = []
        for episode in self.episodes:
            with suppress(InputError), limits.reading(episode.file):
                found += [
                    table for table in [episode.before_resampling()] if is_thinned(table, self.settings)
                ]
            if len(found) == _TABLES_SAMPLED:
                break
        return found

    def shape(self, what: str) -> Shape:
        return Counter(shape_of(table, what) for table in self.tables).most_common(1)[0][0]

    def recorded_cameras(self) -> Iterator[str]:
        """Yields the names of each episode's cameras in turn, as the source has them."""
        for episode in self.episodes:
            with suppress(InputError), limits.reading(episode.file):
                yield from episode.whole.cameras()

    def add(self, edit: Edit) -> None:
        self.episodes = [replace(each, edits=(*each.edits, edit)) for each in self.episodes]
        vars(self).pop("tables", None)


def merge(parts: Sequence[OpenRecording], settings: ReadSettings, kept: JointOrder) -> Source:
    """Returns the merged description of the recordings, and adds edits that put their joints in one order.

    The order is `kept` if they have those joints, and otherwise the first recording's. The caller fills in
    the episodes.
    """
    readable = [part for part in parts if part.tables]
    notes: list[str] = []
    warnings: list[str] = []
    clashes = [*_rate_clashes(readable, settings), *_camera_clashes(readable, warnings)]
    for what in ("state", "action") if readable else ():
        clashes += _match_joints(readable, what, settings, notes, kept.get(what))
    if clashes:
        listed = "".join(f"\n- {clash}" for clash in clashes)
        raise InputError(f"The recordings cannot be merged into one dataset:{listed}")

    def combined(key: str) -> list[str]:
        return combine_messages({part.name: getattr(part.source, key) for part in parts})

    first = (readable or parts)[0].source
    counts = some((f"{part.name} ({len(part.episodes)})" for part in parts), most=32)
    return replace(
        first,
        format=" and ".join(dict.fromkeys(part.source.format for part in parts)),
        left_out=combined("left_out"),
        notes=[f"The recordings, with their episodes: {counts}.", *notes, *combined("notes")],
        warnings=[*warnings, *combined("warnings")],
        revision=", ".join(f"{p.name}@{p.source.revision}" for p in parts if p.source.revision) or None,
        generated=any(part.source.generated for part in parts),
        attempted_seeds=[each for part in parts for each in part.source.attempted_seeds],
        file_times=FileTimes.of_all(part.source.file_times for part in parts),
    )


def combine_messages(texts: Mapping[str, Sequence[str]]) -> list[str]:
    """Returns each distinct message once, prefixed with its recordings' names unless all of them have it."""
    owners: dict[str, list[str]] = {}
    for name, own in texts.items():
        for text in own:
            owners.setdefault(text, []).append(name)
    return [text if len(own) == len(texts) else f"{some(own)}: {text}" for text, own in owners.items()]


def _by_value(parts: Sequence[OpenRecording], value: Callable[[OpenRecording], Hashable]) -> str | None:
    """Returns a list of which recordings have which value, as text, or None if all have the same."""
    owners: dict[Hashable, list[str]] = {}
    for part in parts:
        owners.setdefault(value(part), []).append(part.name)
    return (
        "; ".join(f"{each} in {some(names)}" for each, names in owners.items()) if len(owners) > 1 else None
    )


def _rate_clashes(parts: Sequence[OpenRecording], settings: ReadSettings) -> Iterator[str]:
    rates = [part.tables[0].fps for part in parts]
    if parts and not settings.resample and not math.isclose(min(rates), max(rates), rel_tol=1e-3):
        found = _by_value(parts, lambda part: f"{part.tables[0].fps:.5g} fps")
        yield (
            f"Their frame rates differ: {found}. Set `resample: {min(rates):.5g}`. If one states its rate "
            "wrongly, set recordings.NAME.true_fps."
        )


def _camera_clashes(parts: Sequence[OpenRecording], warnings: list[str]) -> Iterator[str]:
    """Yields a conflict if the recordings' cameras differ. If one recording has them all, it only warns."""
    cameras = {}
    for part in parts:
        few = replace(part, episodes=part.episodes[:_TABLES_SAMPLED])
        cameras[part.name] = {part.settings.camera_view(name)[0] for name in few.recorded_cameras()}
    if not (found := _by_value(parts, lambda part: ", ".join(sorted(cameras[part.name])) or "none")):
        return
    remedy = "Give one camera one name with `rename_cameras`, or keep the shared ones with `cameras`."
    is_chosen = any(part.settings.cameras is not None for part in parts)
    if set().union(*cameras.values()) in cameras.values():
        warnings.append(f"Some recordings lack a camera. They have {found}. {remedy}")
    elif not is_chosen:
        yield f"Their cameras differ: {found}. {remedy} To keep them all, list recordings.NAME.cameras."


def _match_joints(
    parts: Sequence[OpenRecording],
    what: str,
    settings: ReadSettings,
    notes: list[str],
    kept: Sequence[str] | None,
) -> list[str]:
    """Reorders each recording's joints to match `kept` or the first with names. Returns the conflicts."""
    vectors = {part.name: Vector(*part.shape(what)) for part in parts}
    named = [part for part in parts if all(vectors[part.name].keys())]
    if found := _by_value(parts, lambda part: vectors[part.name].width):
        sets = [set(vectors[part.name].names or ()) for part in named]
        odd = sorted(set.union(*sets) - set.intersection(*sets)) if sets else []
        lacking = f" Only some have {some(odd)}." if odd else ""
        return [
            f"Their {what}s differ in width: {found}.{lacking} List the shared joints in `{what}`, or choose "
            f"for one recording with recordings.NAME.{what}."
        ]
    first = (named or parts)[0]
    ours, clashes, by_position = vectors[first.name], [], []
    reference, earlier = first.name, Vector(len(kept or ()), kept)
    if (
        settings.match_joints != "position"
        and earlier.width == ours.width
        and None not in places_in(earlier, ours)
    ):
        reference, ours = "the last conversion", earlier
    for part in parts:
        theirs, order = vectors[part.name], list(range(ours.width))
        if not ours.width or (part is first and theirs.names == ours.names):
            continue
        is_shuffled = theirs.names != ours.names and set(theirs.names or ()) == set(ours.names or ())
        is_shuffled &= len(set(ours.names or ())) == ours.width
        if settings.match_joints == "position" or not (part in named or is_shuffled):
            by_position.append(part.name)
        elif theirs.names != ours.names:
            places = places_in(ours, theirs)
            if None in places:
                missing = (ours.label(number) for number, place in enumerate(places) if place is None)
                extra = (theirs.label(number) for number in order if number not in places)
                clashes.append(
                    f"The {what} of {first.name} has {some(missing)}, where that of {part.name} has "
                    f"{some(extra)}. If these are the same joints in the same order, set `match_joints: "
                    f"position`. Otherwise order them with recordings.{part.name}.{what}."
                )
                continue
            if places != order:
                notes.append(f"The {what} of {part.name} is reordered to match {reference}, by name.")
            order = [place for place in places if place is not None]
        part.add(partial(_in_order, Cut(what, ours.width, order), theirs.names, ours.names))
    if by_position and settings.match_joints is None:
        notes.append(
            f"The {what} of {some(by_position)} has no joint names, so it is matched with {reference} by "
            "position. Check that their order is the same."
        )
    return clashes


def _in_order(
    cut: Cut, usual: Sequence[str] | None, names: Sequence[str] | None, table: Table, episode: Episode
) -> Table:
    """Returns the table with its joints reordered by `cut` and renamed to `names`."""
    width, own = shape_of(table, cut.what)
    if width != cut.width:
        return table  # the survey reports it
    if own != usual:
        raise InputError(
            f"{episode.file} names the {cut.what}'s dimensions differently from the rest of its recording, "
            "so they cannot be matched. Leave the episode out."
        )
    renamed: dict[str, Any] = {f"{cut.what}_names": names}
    return replace(cut.apply(table, episode), **renamed)
