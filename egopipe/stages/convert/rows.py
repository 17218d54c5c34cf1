"""Builds the dataset report's row for each episode: its thumbnails, flags and outlier score."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from egopipe.base.text import counted
from egopipe.base.threads import in_parallel
from egopipe.config.cameras import guessed_role
from egopipe.data.checks.finding import Finding
from egopipe.data.checks.outliers import MOMENTS, EpisodeFeatures, episode_features, outlier_scores, spread
from egopipe.data.marks import takeovers
from egopipe.data.store import Store, StoredEpisode
from egopipe.data.store.writing import safe_name
from egopipe.report.page import jpeg_uri
from egopipe.stages.convert.health import camera_faults

# Up to each number of episodes: the thumbnails' height, moments and number of cameras. Large datasets get
# fewer and smaller ones, to keep the page quick.
_THUMBNAIL_LAYOUTS = (
    (300, (64, [0, 1, 2, 3, 4], 3)),
    (1500, (54, [0, 1, 2, 3, 4], 1)),
    (np.inf, (39, [0, 2, 4], 1)),
)
_MAX_WITH_THUMBNAILS = 10_000  # episodes; beyond that, the flagged and highest-scoring ones come first


def page_name(episode_id: str) -> str:
    """Return the file name of the page that plays an episode."""
    return f"{safe_name(episode_id)}.html"


def outcome_text(episode: StoredEpisode) -> str:
    """Say who acted in an episode, how it ended, and how often a person took over."""
    kind = "a policy's attempt" if episode.is_attempt else "a demonstration"
    ending = {True: "that succeeded", False: "that failed", None: "whose outcome is not recorded"}
    count = len(takeovers(episode.interventions)) if episode.is_attempt else 0
    return f"{kind} {ending[episode.succeeded]}" + (f", with {counted(count, 'takeover')}" if count else "")


@dataclass(frozen=True)
class ReportRow:
    episode: StoredEpisode
    thumbnails: str | None  # one image, with a row of moments for each camera
    is_held_out: bool
    flags: list[str]
    score: float | None
    parts: str  # of the score, in words

    @property
    def page(self) -> str:
        return page_name(self.episode.id)

    @property
    def outcome(self) -> str:
        return outcome_text(self.episode)


@dataclass(frozen=True)
class ReportTable:
    rows: list[ReportRow]
    cameras: list[str]
    size: tuple[int, int]  # the height and width of a row's thumbnails


def episode_rows(
    store: Store, held_out: Collection[str], findings: Sequence[Finding], threads: int
) -> ReportTable:
    """Returns the report's table. It decodes a few frames of each episode, on `threads` threads."""
    episodes, sizes = store.episodes, store.frame_sizes()
    height, moments, most = next(layout for count, layout in _THUMBNAIL_LAYOUTS if len(episodes) <= count)
    cameras = sorted(store.cameras, key=lambda name: guessed_role(name) == "wrist")[:most]
    width = int(
        np.clip(max((height * sizes[c][1] // sizes[c][0] for c in cameras), default=0), 8, 1.5 * height)
    )
    size = height * len(cameras), width * len(moments)

    def examine(episode: StoredEpisode) -> tuple[EpisodeFeatures, str | None]:
        frames = {name: episode.frames(name, spread(len(episode), MOMENTS)) for name in episode.cameras}
        tables = [rows for rows in (episode.state, episode.action) if rows is not None]
        others = [name for name in frames if name not in cameras]  # shown in place of cameras that it lacks
        shown = [name for name in cameras if name in frames] + others
        lines = [frames[name][moments] for name in shown[: len(cameras)]]
        sheet = jpeg_uri(_sheet(lines, height, width, size), 65) if lines else None
        return episode_features(tables, frames), sheet

    likenesses, thumbnails = zip(*in_parallel(examine, episodes, threads), strict=True)
    scores, flags = outlier_scores(likenesses), _flags(store, findings)
    overall = [None] * len(episodes) if scores.overall is None else scores.overall.tolist()
    parts = {what: each for what in ("motion", "images") if (each := getattr(scores, what)) is not None}
    ranked = sorted(range(len(episodes)), key=lambda n: (not flags[episodes[n].id], -(overall[n] or 0)))
    with_thumbnails = set(ranked[:_MAX_WITH_THUMBNAILS])
    rows = [
        ReportRow(
            episode,
            thumbnails[number] if number in with_thumbnails else None,
            episode.id in held_out,
            flags[episode.id],
            overall[number],
            ", ".join(f"{what} {each[number]:.2f}" for what, each in parts.items()),
        )
        for number, episode in enumerate(episodes)
    ]
    return ReportTable(rows, cameras, size)


def _sheet(lines: Sequence[np.ndarray], height: int, width: int, size: tuple[int, int]) -> np.ndarray:
    """Returns one image with a row of frames for each camera. Frames keep their aspect ratio."""
    sheet = Image.new("RGB", size[::-1], "white")
    for line, frames in enumerate(lines):
        scale = min((height - 1) / frames.shape[1], (width - 1) / frames.shape[2])
        fitted = max(1, int(frames.shape[2] * scale)), max(1, int(frames.shape[1] * scale))
        for column, frame in enumerate(frames):
            small = Image.fromarray(frame).resize(fitted, Image.Resampling.BOX)
            sheet.paste(small, (column * width, line * height))
    return np.asarray(sheet)


def _flags(store: Store, findings: Sequence[Finding]) -> dict[str, list[str]]:
    """Returns each episode's short flags, from the dataset checks and the cameras' health."""
    flags = defaultdict(list)
    for finding in findings:
        for episode_id in finding.episodes if finding.flag else ():
            flags[episode_id].append(finding.flag)
    for episode in store.episodes:
        for camera in store.cameras:
            if camera not in episode.cameras:
                flags[episode.id].append(f"no {camera}")
            elif found := episode.record.findings.get(camera):
                flags[episode.id] += [f"{camera} {fault}" for fault in camera_faults(found)]
    for episode_id in store.manifest.about.get("warned_of", ()):
        flags[episode_id].append("see the warnings")
    return defaultdict(list, {each: list(dict.fromkeys(map(str, own))) for each, own in flags.items()})
