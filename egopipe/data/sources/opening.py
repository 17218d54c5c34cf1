"""Opens a source: finds its recordings and their formats, then selects and edits their episodes."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pkgutil import resolve_name

import numpy as np

from egopipe.base.errors import InputError, suggest
from egopipe.base.hashes import FileDigests, fingerprint
from egopipe.base.text import plain_task, some, storable
from egopipe.config.datasets import ReadSettings, RecordingSettings, Rescaling
from egopipe.config.findings import stopping
from egopipe.data.episode_ids import in_words
from egopipe.data.sources import limits, registry
from egopipe.data.sources.edits.editing import EditedEpisode, rescaled, with_task
from egopipe.data.sources.edits.episode_lists import outcomes_by_episode, texts_by_episode
from egopipe.data.sources.edits.marking import with_outcome
from egopipe.data.sources.edits.merging import JointOrder, OpenRecording, combine_messages, merge
from egopipe.data.sources.edits.resampling import check_actions
from egopipe.data.sources.edits.selection import Ids, distinct_ids, failed_episodes, in_natural_order
from egopipe.data.sources.edits.slices import open_sliced
from egopipe.data.sources.episode import Episode, FileTimes, Source, Table
from egopipe.data.sources.io.timeline import is_rate_guessed
from egopipe.data.sources.listing import FileTree, episode_filter
from egopipe.data.sources.recordings import Recording, check_names, find_recordings, settings_of
from egopipe.data.sources.unread import no_format, overlooked_recordings
from egopipe.layout import SIM_SOURCE, Layout, listed_sources
from egopipe.sim.registry import is_of_people

_Opener = Callable[[ReadSettings], Source]  # reads one recording, without edits
_RESAMPLED_BY_A_GUESS = (
    "`resample` chooses rows by a frame rate that is only assumed. Set `fps` to the rate at which the rows "
    "were recorded."
)


def open_source(
    source: str | Sequence[str],
    settings: ReadSettings,
    layout: Layout,
    *,
    tables_only: bool = False,
    joint_order: JointOrder | None = None,
    threads: int | None = None,
) -> Source:
    """Opens paths, samples or addresses as one source. With `tables_only` it has no cameras.

    Merged recordings take `joint_order` if they have those joints. `threads` limits a simulator's experts.
    """
    found, where = find_recordings(source, layout, is_opening=True), ", ".join(listed_sources(source))
    check_names(found, settings)
    parts, unopened = [], []
    for recording in found.recordings:
        if own := settings_of(recording, settings):
            open_whole = partial(_open_whole, recording, layout, threads)
            wanted = own.model_copy(update={"cameras": ()}) if tables_only else own
            part = _open_part(recording, wanted, open_whole)
            is_mistimed = tables_only and part.source.timed_by_cameras
            parts.append(_open_part(recording, own, open_whole) if is_mistimed else part)
        else:
            unopened.append(recording.name)
    every = [episode for part in parts for episode in part.episodes]
    ids = Ids(distinct_ids(every, where) if parts else (), unopened, where)
    if outcomes := outcomes_by_episode(settings, ids):
        for part in parts:
            part.add(
                lambda table, each: with_outcome(table, outcomes[each.id]) if each.id in outcomes else table
            )
    notes = _choose(parts, ids, settings)
    parts = [part for part in parts if part.episodes]
    _check_camera_names(parts, settings, where)
    _check_one_view_each(parts, settings)

    opened = merge(parts, settings, joint_order or {}) if found.is_merged else parts[0].source
    warnings = list(opened.warnings)
    if found.passed_over:
        notes.append(f"These folders hold no recording with a table: {some(map(str, found.passed_over))}.")
    if settings.resample:
        checked = {
            p.name: check_actions(p.thinned_tables() or p.tables, p.settings, p.name or where)
            for p in parts
            if p.tables
        }
        notes += combine_messages({name: assumed for name, (assumed, _) in checked.items()})
        warnings += combine_messages({name: warned for name, (_, warned) in checked.items()})
        if is_rate_guessed(opened.notes):
            warnings.append(stopping("wrong_rate", _RESAMPLED_BY_A_GUESS))
    if settings.action_steps and not settings.resample:
        raise InputError("action_steps has an effect only with `resample`. Set that, or remove it.")
    episodes = _with_own_edits([episode for part in parts for episode in part.episodes], ids, settings)
    return replace(opened, episodes=episodes, notes=[*opened.notes, *notes], warnings=warnings)


def _open_part(recording: Recording, settings: ReadSettings, open_whole: _Opener) -> OpenRecording:
    """Opens one recording, with its columns sliced and its episode ids prefixed by its name."""

    def read(whole: ReadSettings) -> Source:
        # Column widths come from the chosen episodes alone, since the others may not be downloaded.
        opened = open_whole(whole)
        is_chosen = episode_filter(whole, distinct_ids(opened.episodes, recording.source))
        listed[:] = opened.episodes
        return replace(opened, episodes=[each for each in listed if is_chosen(each.id)] or listed[:])

    listed: list[Episode] = []
    try:
        opened, cuts = open_sliced(read, _with_recorded_cameras(settings, open_whole))
    except InputError as error:
        if not recording.name:
            raise
        raise InputError(f"In the recording {recording.name}: {error}") from error
    state_cut = next(((cut.width, cut.kept) for cut in cuts if cut.what == "state"), None)
    edits = [cut.apply for cut in cuts]
    episodes = [
        EditedEpisode(recording.id_of(each.id), each, settings, edits, opened.reader_code) for each in listed
    ]
    return OpenRecording(recording.name, settings, replace(opened, state_cut=state_cut), cuts, episodes)


def _with_recorded_cameras(settings: ReadSettings, open_whole: _Opener) -> ReadSettings:
    """Translates renamed cameras in `cameras` back to the names that this recording uses."""
    if not (settings.cameras and settings.rename_cameras):
        return settings

    def has(camera: str) -> bool:
        try:
            open_whole(ReadSettings(**{**bare, "cameras": (camera,)}))
        except InputError:
            return False
        return True

    bare = {"state": (), "action": (), "episodes": settings.episodes, "fps": settings.fps}
    renamed = settings.rename_cameras.items()
    cameras = (next((old for old, new in renamed if new == c and has(old)), c) for c in settings.cameras)
    return settings.model_copy(update={"cameras": tuple(cameras)})


def _choose(parts: Sequence[OpenRecording], ids: Ids, settings: ReadSettings) -> list[str]:
    """Removes the episodes that are not chosen from each part, and returns notes for the user."""
    wanted, failed = ids.chosen(settings), set()
    for part in parts:
        part.episodes = [each for each in part.episodes if each.id in wanted]
        if settings.episodes.exclude_failed:
            failed |= set(failed_episodes(part.episodes))
            part.episodes = [each for each in part.episodes if each.id not in failed]
        part.episodes = in_natural_order(part.episodes)
    if failed == wanted:
        raise InputError(
            "Every episode is marked as failed, so episodes.exclude_failed leaves none. Unset it."
        )
    return [f"episodes.exclude_failed leaves out {len(failed):,}: {in_words(failed)}."] if failed else []


def _check_camera_names(parts: Sequence[OpenRecording], settings: ReadSettings, where: str) -> None:
    """Refuses a setting for a camera that no episode has."""
    scopes: list[tuple[str, RecordingSettings, Sequence[OpenRecording]]] = [("", settings, parts)]
    for name, own in (settings.recordings or {}).items():
        scopes.append((f"recordings.{name}.", own, [part for part in parts if part.name == name]))
    for heading, own, covered in scopes:
        with_cameras = [part for part in covered if part.settings.cameras != ()]
        for key in ("rename_cameras", "turn_cameras", "flip_cameras", "intrinsics"):
            unseen, seen = set(getattr(own, key) or ()), set()
            for part, name in ((p, name) for p in with_cameras if unseen for name in p.recorded_cameras()):
                seen |= {name} if key == "rename_cameras" else {name, part.settings.camera_view(name)[0]}
                if unseen <= seen:
                    break
            if (unknown := sorted(unseen - seen)) and (seen or any(map(_has_no_camera, with_cameras))):
                hint = suggest(unknown[0], seen) if seen else "It has none, so remove the setting."
                raise InputError(
                    f"{heading}{key}: {unknown[0]!r} is not among the chosen cameras of {where}. {hint}"
                )


def _check_one_view_each(parts: Sequence[OpenRecording], settings: ReadSettings) -> None:
    """Refuses to turn or flip a renamed camera under only one of its old names.

    At inference it would be turned under all of them.
    """
    renamed = settings.rename_cameras or {}
    for key in ("turn_cameras", "flip_cameras"):
        for old in (renamed.keys() & set(getattr(settings, key) or ())) - set(renamed.values()):
            for part, name in ((p, name) for p in parts for name in p.recorded_cameras()):
                if name != old and part.settings.camera_view(name)[0] == renamed[old]:
                    raise InputError(
                        f"{key} names {old!r}, but {name!r} becomes the camera {renamed[old]!r} too. Name "
                        f"{renamed[old]!r} for both, or set recordings.NAME.{key} for one recording."
                    )


def _has_no_camera(part: OpenRecording) -> bool:
    with suppress(InputError), limits.reading(part.episodes[0].file):  # the survey reports a damaged one
        return not part.episodes[0].whole.cameras()
    return False


def _with_own_edits(
    episodes: Sequence[EditedEpisode], ids: Ids, settings: ReadSettings
) -> list[EditedEpisode]:
    """Adds the edits that apply to named episodes: `tasks` and `rescale`."""

    def retitle(text: str, table: Table, _: Episode) -> Table:
        return with_task(table, text)

    def rescale(rescaling: Rescaling, table: Table, _: Episode) -> Table:
        return rescaled(table, rescaling)

    texts = texts_by_episode(settings, ids)
    rescalings = [(each, ids.named(each.episodes, "rescale")) for each in settings.rescale or ()]
    edited = []
    for episode in episodes:
        edits = [partial(rescale, each) for each, named in rescalings if episode.id in named]
        edits += [partial(retitle, texts[episode.id])] if episode.id in texts else []
        edited.append(replace(episode, edits=(*episode.edits, *edits)) if edits else episode)
    return in_natural_order(edited)


def _open_whole(recording: Recording, layout: Layout, threads: int | None, settings: ReadSettings) -> Source:
    """Reads a recording without edits. One that is not on this disk is generated or downloaded first."""
    if recording.tree:
        return _read(recording.tree, settings)
    if recording.copy:
        return _read(recording.copy.fetch(settings), settings)
    if recording.source.startswith("sample:"):
        from egopipe.data.sources.formats.sample import ensure_sample

        folder = ensure_sample(recording.source.removeprefix("sample:"), layout.sources)
        return replace(_read(FileTree.on_disk(folder), settings), generated=True)
    if recording.source.startswith(SIM_SOURCE):
        from egopipe.data.sources.simulated import files_of_people, open_simulated

        if is_of_people(recording.source):
            people = _read(files_of_people(recording.source, layout.sources, threads), settings)
            note = "These are no real people, but a simulated stand-in whose files have EgoDex's layout."
            return replace(people, notes=[note, *people.notes], generated=True)
        return open_simulated(recording.source, settings, layout.sources, threads)
    from egopipe.data.sources.hub import fetch

    tree, revision = fetch(recording.source, settings, layout.sources)
    return replace(_read(tree, settings), revision=revision)


def _read(tree: FileTree, settings: ReadSettings) -> Source:
    """Reads the files with the first format that recognizes them."""
    with limits.reading(tree.path):
        for each, names in registry.candidates(tree, settings):
            if each.recognize is None or resolve_name(each.recognize)(tree):
                file_times = FileTimes(map(tree.file, names))
                read = resolve_name(each.read)(tree, settings)
                source = replace(read, file_times=file_times, reader_code=_code_of(each))
                if each.is_preview and not (source.state_columns or source.action_columns):
                    source.warnings += overlooked_recordings(tree, each)
                return source
    raise InputError(no_format(tree))


@cache
def _code_of(format: registry.Format) -> str:
    """Returns one hash of a plug-in's code, or "" for a built-in format."""
    code = registry.format_code([format], FileDigests())
    return fingerprint(code) if code else ""


def checked_table(episode: Episode) -> Table:
    """Returns the episode's table if it has rows, keeps to the limits and holds only finite numbers."""
    with limits.reading(episode.file):
        table = episode.table()
    limits.check_rows(table.length, episode.file)
    if table.length == 0:
        raise InputError(f"{episode.file} has no rows for episode {episode.id}. Leave the episode out.")
    for what, values, names in (
        ("state", table.state, table.state_names),
        ("action", table.action, table.action_names),
    ):
        if values is not None:
            limits.check_dimensions(values.shape[1], what, episode.file)
            _check_finite(values, what, names, episode)
    table = _with_plain_tasks(table)
    texts = {name: getattr(table, name) for name in ("tasks", "listed_task", "state_names", "action_names")}
    if all("".join(each or ()).isascii() for each in texts.values()):
        return table
    return replace(table, **storable(texts))


def _with_plain_tasks(table: Table) -> Table:
    """Returns the table with its tasks' texts cleaned. Texts that then are equal become one task."""
    texts = [plain_task(text) for text in table.tasks]
    if texts == list(table.tasks):
        return table
    numbers = {text: number for number, text in enumerate(dict.fromkeys(texts))}
    index = table.task_index
    if index is not None:
        index = np.array([numbers[text] for text in texts], index.dtype)[index]
    return replace(table, tasks=tuple(numbers), task_index=index)


def _check_finite(values: np.ndarray, what: str, names: tuple[str, ...] | None, episode: Episode) -> None:
    if np.isfinite(values).all():
        return
    places = np.argwhere(~np.isfinite(values))
    frame, dimension = places[0]
    first = "NaN" if np.isnan(values[frame, dimension]) else "infinity"
    name = f" ({names[dimension]})" if names else ""
    raise InputError(
        f"{episode.file}: the {what} of episode {episode.id} has {first} at frame {frame}, dimension "
        f"{dimension}{name}; {len(places)} of its {values.size} values are not finite. "
        "Correct them, or leave the episode out."
    )
