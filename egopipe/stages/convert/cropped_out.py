"""Finds what a proposed crop cuts away in recordings that it was not proposed for.

`images.proposed` holds a hash of each such crop, then a slash, and a hash of the videos that it was proposed
for. So a crop that the user chose is never checked, and neither are those videos. In any others, conversion
compares each frame with its episode's first, and the first frames with each other.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypedDict

from egopipe.base.hashes import fingerprint
from egopipe.base.text import some
from egopipe.base.threads import in_parallel
from egopipe.config.datasets import Edges, ImageSettings
from egopipe.data.checks.finding import Finding
from egopipe.data.checks.motion import SIDE, ChangesOutside, crop_around, placed_outside
from egopipe.data.store.manifest import EpisodeRecord
from egopipe.stages.convert.crops import source_frames, whole_frame
from egopipe.stages.convert.survey import Surveyed

CROPPED_OUT = "cropped_out"  # the finding's kind, and its key in a camera's findings and in `about`
CLEAREST_ROW = "cropped_out_row"  # the key, beside that one, of the row that shows it best
_DIGITS = 6


class Example(TypedDict):
    """A whole frame that shows what is cut away, for the dataset's page."""

    episode: str
    row: int
    frame: str  # a JPEG in base64
    edges: Edges  # around what changes outside the crop


class Cut(TypedDict):
    """What one camera's crop cuts away. It is plain data, since the manifest holds it."""

    episodes: list[str]
    reference: str  # the episode with whose first frame the others' were compared
    wider: Edges | None  # the crop that would hold it, if one is still worth having
    proposed: str | None  # the entry of `images.proposed` for that crop
    example: Example


def proposal_hash(crop: Edges, camera: str, episodes: Sequence[Surveyed]) -> str:
    """Returns the entry of `images.proposed` for a crop that holds all that changes in these episodes."""
    videos = sorted(each.footage[camera].digest for each in episodes if _has_whole_frames(each, camera))
    return _prefix(crop) + fingerprint(videos)[:_DIGITS]


def _prefix(crop: Edges) -> str:
    return f"{fingerprint([*map(float, crop)])[:_DIGITS]}/"


def _has_whole_frames(episode: Surveyed, camera: str) -> bool:
    return camera in episode.footage and not episode.footage[camera].crop


def proposed_crop(settings: ImageSettings, camera: str) -> Edges | None:
    """Returns a camera's crop, unless the user chose it."""
    crop = settings.crop_of(camera)
    return crop if crop and any(each.startswith(_prefix(crop)) for each in settings.proposed) else None


def crops_to_check(episodes: Sequence[Surveyed], settings: ImageSettings) -> dict[str, Edges]:
    """Returns, by camera, the crops that were proposed for other videos than these."""
    cameras = {name for each in episodes for name in each.footage if _has_whole_frames(each, name)}
    return {
        camera: crop
        for camera in sorted(cameras)
        if (crop := proposed_crop(settings, camera))
        and proposal_hash(crop, camera, episodes) not in settings.proposed
    }


def cut_changes(
    episodes: Sequence[Surveyed], records: Sequence[EpisodeRecord], crops: Mapping[str, Edges], threads: int
) -> dict[str, Cut]:
    """Returns what each of these crops cuts away. The records tell what moved outside it."""
    cuts = {}
    for camera, crop in crops.items():
        whole = {each.episode.id: each for each in episodes if _has_whole_frames(each, camera)}
        findings = {each.id: each.findings[camera] for each in records if each.id in whole}
        # Frames that were stored under the same crop, when it was the user's own, have not been watched.
        unwatched = [whole[name] for name, own in findings.items() if CROPPED_OUT not in own]
        findings |= dict(in_parallel(partial(_watch, camera=camera, crop=crop), unwatched, threads))
        moved = {name: own[CROPPED_OUT] for name, own in findings.items() if own[CROPPED_OUT]}
        placed = _placed_outside([*whole.values()], camera, crop, threads) if whole else {}
        if not (moved or placed):
            continue
        wider = crop_around([crop, *moved.values(), *placed.values()])
        shown, edges = next(iter((moved or placed).items()))
        row = findings[shown].get(CLEAREST_ROW, 0)
        cuts[camera] = Cut(
            episodes=[name for name in whole if name in moved or name in placed],
            reference=next(iter(whole)),
            wider=wider,
            proposed=proposal_hash(wider, camera, episodes) if wider else None,
            example=Example(
                episode=shown, row=row, frame=whole_frame(whole[shown], camera, row), edges=edges
            ),
        )
    return cuts


def moved_outside(outside: ChangesOutside | None) -> dict[str, Any]:
    """Returns a camera's findings on its proposed crop. None stands for a video that it was proposed for."""
    if outside and (edges := outside.edges()):
        return {CROPPED_OUT: list(edges), CLEAREST_ROW: outside.clearest}
    return {CROPPED_OUT: []}


def _watch(episode: Surveyed, camera: str, crop: Edges) -> tuple[str, dict[str, Any]]:
    outside = None
    for frame in source_frames(episode, camera, None, SIDE):
        outside = outside or ChangesOutside(frame, crop)
        outside.see(frame)
    return episode.episode.id, moved_outside(outside)


def _placed_outside(episodes: Sequence[Surveyed], camera: str, crop: Edges, threads: int) -> dict[str, Edges]:
    """Returns where each episode starts otherwise than the first does, outside the crop."""
    side = min(SIDE, *(max(each.footage[camera].height, each.footage[camera].width) for each in episodes))
    (reference,) = source_frames(episodes[0], camera, [0], side)

    def compare(episode: Surveyed) -> tuple[str, Edges | None]:
        (first,) = source_frames(episode, camera, [0], side)
        return episode.episode.id, placed_outside(reference, first, crop)

    return {name: edges for name, edges in in_parallel(compare, episodes[1:], threads) if edges}


def crop_findings(about: Mapping[str, Any], settings: ImageSettings) -> Iterator[Finding]:
    """Yields a finding for each crop that cuts something away. One line mends them all."""
    cuts: dict[str, Cut] = {
        camera: cut for camera, cut in about.get(CROPPED_OUT, {}).items() if proposed_crop(settings, camera)
    }
    wider = {camera: cut["wider"] for camera, cut in cuts.items()}
    hashes = [entry for cut in cuts.values() if (entry := cut["proposed"])]
    for camera, cut in cuts.items():
        line = _images_line(settings, about["crops"], wider, hashes)
        yield Finding(
            f"The crop of camera {camera} was proposed for other recordings. In {some(cut['episodes'])} it "
            f"cuts away something that moves, or that differs from the start of episode {cut['reference']}. "
            f"The dataset's page shows it, and `{line}` keeps it.",
            "cropped out",
            cut["episodes"],
            CROPPED_OUT,
            camera,
        )


def proposal_line(
    settings: ImageSettings, cameras: Iterable[str], crops: Mapping[str, Edges], seen: Sequence[Surveyed] = ()
) -> str:
    """Writes the line that adopts proposed crops. They are then checked in all videos but those `seen`."""
    hashes = [proposal_hash(crop, camera, seen) for camera, crop in crops.items()]
    return _images_line(settings, cameras, crops, hashes)


def _images_line(
    settings: ImageSettings, cameras: Iterable[str], crops: Mapping[str, Edges | None], hashes: Sequence[str]
) -> str:
    """Writes the whole of `images` with other crops for some cameras, since the line will replace it."""
    kept = {camera: crop for camera in cameras if camera not in crops and (crop := settings.crop_of(camera))}
    new = {camera: crop for camera, crop in crops.items() if crop}
    proposed = [each for each in settings.proposed if each.startswith(tuple(map(_prefix, kept.values())))]
    proposed += hashes
    line = {"crop": kept | new or None, **({"proposed": proposed} if proposed else {})}
    others = settings.model_dump(mode="json", exclude={"crop", "proposed"}, exclude_defaults=True)
    return f"images: {json.dumps(line | others, ensure_ascii=False)}"
