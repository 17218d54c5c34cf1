"""Opens a LeRobot dataset: reads its metadata, and chooses its columns and cameras."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import pyarrow as pa

from egopipe.base.errors import InputError
from egopipe.config.datasets import ReadSettings
from egopipe.config.findings import stopping
from egopipe.data.lerobot_files.layout import ABOUT
from egopipe.data.sources.episode import Source
from egopipe.data.sources.formats.choosing import (
    choose_cameras,
    choose_fps,
    refuse_color_order,
    short_camera_names,
)
from egopipe.data.sources.formats.lerobot import INFO, files, flags_depth, is_of_a_policy, named_like_depth
from egopipe.data.sources.formats.lerobot.columns import choose_vector, read_modality
from egopipe.data.sources.formats.lerobot.embedded import ImageColumns
from egopipe.data.sources.formats.lerobot.episode import (
    OUTCOME_COLUMNS,
    TASK_TEXT_COLUMNS,
    DatasetContext,
    LeRobotEpisode,
)
from egopipe.data.sources.formats.lerobot.metadata import (
    EpisodeEntry,
    FrameEdit,
    InfoFeature,
    VideoPlace,
    read_attempted_seeds,
    read_frame_edits,
    read_info,
    read_listings,
    read_object,
    read_tasks,
    unsupported_version,
)
from egopipe.data.sources.formats.lerobot.paths import Paths
from egopipe.data.sources.formats.lerobot.relocation import CameraVideos, VideoSpan
from egopipe.data.sources.formats.lerobot.tables import BOOKKEEPING, DataFiles
from egopipe.data.sources.formats.vocabulary import DROID_SPARE_CAMERA, DROID_STATE, mark_columns
from egopipe.data.sources.io import parquet, timeline
from egopipe.data.sources.listing import FileTree, episode_filter

_UNLISTED_NAMED = 3
_DROID = {*DROID_STATE, "exterior_image_1_left", DROID_SPARE_CAMERA}
_DROID_NOTE = (
    f"This is openpi's DROID layout, whose policies and clients do not use {DROID_SPARE_CAMERA}, so it is "
    "left out. Listing it in `cameras` keeps it."
)


def read(tree: FileTree, settings: ReadSettings) -> Source:
    root = tree.folder
    if INFO not in tree.names:
        if (old_info := root / "meta_data/info.json").exists():
            raise unsupported_version(old_info, read_object(old_info).get("codebase_version", "v1"))
        if inner := tree.matching(f"[^/]+/{INFO}"):
            raise InputError(
                f"{root} is not a dataset itself, but holds {len(inner)} in LeRobot's format. "
                f"Give one of them, such as {tree.file(inner[0]).parents[1]}."
            )
    source = Dataset(root, settings).source()
    source.attempted_seeds = read_attempted_seeds(root)
    # An export must state a rate, even where egopipe only assumed one.
    is_guessed = tree.peek(ABOUT).get("fps_is_guessed") and not (settings.fps or settings.true_fps)
    if is_guessed and (fps := read_info(root).fps):
        source.notes.append(timeline.assumed_rate(fps, is_fixed=False))
    return source


def download(tree: FileTree, settings: ReadSettings, get: Callable[[Iterable[str]], None]) -> None:
    """Downloads the chosen episodes. The metadata comes first, since in v3.0 it maps episodes to files."""
    get(name for name in files(tree, settings) if name.startswith("meta/") or name.endswith("info.json"))
    if INFO not in tree.names:
        return
    info = read_info(tree.folder)
    paths, is_chosen = Paths(tree.folder, info), episode_filter(settings)
    cameras = [key for key, feature in info.features.items() if feature.dtype in ("video", "image")]
    listed: dict[bool, set[Path]] = {True: set(), False: set()}
    for listing in read_listings(tree.folder, info, warn=lambda _: None):
        own = (paths.data(listing), *(paths.video(listing, key) for key in cameras))
        listed[is_chosen(str(listing.episode_index))].update(own)
    unneeded = listed[False] - listed[True]
    get(name for name in files(tree, settings) if tree.file(name) not in unneeded)


class Dataset:
    """A dataset's metadata and file paths, from which `source` builds the episodes."""

    def __init__(self, root: Path, settings: ReadSettings) -> None:
        refuse_color_order(settings, "a LeRobot dataset", root)
        self._root, self._settings = root, settings
        self._warnings: list[str] = []
        self._info = read_info(root)
        self._has_spare_camera = settings.cameras is None and self._info.features.keys() >= _DROID
        self._modality = read_modality(root)
        self._listings = read_listings(root, self._info, self._warnings.append)
        self._paths = Paths(root, self._info)

        self._data_paths = [self._paths.data(listing) for listing in self._listings]
        self._columns = self._column_types()
        self._embedded = [name for name in self._columns if self._is_embedded_camera(name)]
        self._video_paths = {
            key: [self._paths.video(listing, key) for listing in self._listings]
            for key, feature in self._info.features.items()
            if feature.dtype in ("video", "image") and key not in self._embedded
        }
        listed = {*self._data_paths, *(path for paths in self._video_paths.values() for path in paths)}
        self._unlisted = self._paths.unlisted(listed)

    def source(self) -> Source:
        self._compare_totals()
        shared = self._shared()
        self._report_unlisted(shared)
        episodes = [
            LeRobotEpisode(shared, listing, self._data_paths[number])
            for number, listing in enumerate(self._listings)
        ]
        variant = " (GR00T)" if (self._root / "meta/modality.json").exists() else ""
        return Source(
            format=f"LeRobot {self._info.codebase_version}{variant}",
            episodes=episodes,
            state_columns=tuple(part.name for part in shared.state.parts),
            action_columns=tuple(part.name for part in shared.action.parts),
            left_out=self._left_out(shared),
            notes=[_DROID_NOTE] if self._has_spare_camera else [],
            warnings=self._warnings,
        )

    def _shared(self) -> DatasetContext:
        """Chooses the columns and cameras, and builds what all episodes are read with."""
        settings, info = self._settings, self._info
        numeric = [name for name, kind in self._columns.items() if parquet.holds_numbers(kind)]
        state = choose_vector("state", settings.state, numeric, self._modality, info.features, self._root)
        action = choose_vector("action", settings.action, numeric, self._modality, info.features, self._root)
        task_columns = (*self._modality.task_columns(), "task_index", *TASK_TEXT_COLUMNS)
        marks = mark_columns({**info.features, **self._columns})  # the first table may lack them
        wanted = {*BOOKKEEPING, *OUTCOME_COLUMNS, *marks.values(), *task_columns}
        wanted.update(part.column for part in state.parts + action.parts)
        if info.fps is None and settings.fps is None:
            raise InputError(f"{self._root / 'meta/info.json'} gives no fps. Add it there, or set `fps`.")

        by_file: dict[Path, list[EpisodeEntry]] = defaultdict(list)
        for path, listing in zip(self._data_paths, self._listings, strict=True):
            by_file[path].append(listing)
        by_file.update({path: [] for path in self._unlisted if path.suffix == ".parquet"})
        cameras = self._choose_cameras()
        return DatasetContext(
            root=self._root,
            fps=choose_fps(settings, info.fps, 0, self._root / "meta/info.json"),
            files=DataFiles(by_file, wanted, info.shares_files),
            state=state,
            action=action,
            tasks=read_tasks(self._root, info) if settings.task is None else None,
            task_columns=task_columns,
            cameras=cameras,
            images=ImageColumns(),
            videos=self._listed_videos([key for key in cameras.values() if key in self._video_paths]),
            mark_columns=marks,
            frame_edits=self._frame_edits(cameras),
            holds_attempts=True if is_of_a_policy(read_object(self._root / INFO)) else None,
        )

    def _frame_edits(self, cameras: dict[str, str]) -> dict[str, FrameEdit]:
        """Returns what a recorded rollout's frames have had done to them. The settings must turn alike."""
        edits = read_frame_edits(self._root)
        for name, key in cameras.items():
            if (edit := edits.get(key)) and (edit.turn, edit.flip) != self._settings.camera_view(name)[1:]:
                raise InputError(
                    f"{self._root} has the camera {name} as a model saw it: turned by {edit.turn} degrees, "
                    f"with {edit.flip or 'no'} flip. Set turn_cameras and flip_cameras to that, as for the "
                    "model's own dataset."
                )
        return edits

    def _column_types(self) -> dict[str, pa.DataType]:
        """Returns the types in the first readable table, or the declared ones if no table can be read."""
        declared = self._info.features
        for path in dict.fromkeys(self._data_paths):
            with suppress(InputError), parquet.opened(path) as file:
                types = {field.name: field.type for field in file.schema_arrow}
                return {name: types[name] for name in (*declared, *types) if name in types}
        return {
            name: pa.binary() if feature.dtype == "image" else pa.float32()
            for name, feature in declared.items()
            if feature.dtype != "video"
        }

    def _feature(self, name: str) -> InfoFeature:
        return self._info.features.get(name) or InfoFeature()

    def _is_embedded_camera(self, name: str) -> bool:
        kind = self._columns[name]
        declared = self._feature(name).dtype
        is_image = declared in ("image", "video") or (
            pa.types.is_struct(kind) and "audio" not in f"{name}{declared}"
        )
        return is_image and parquet.holds_images(kind)

    def _is_depth(self, key: str) -> bool:
        return flags_depth(dict(self._feature(key)))

    def _choose_cameras(self) -> dict[str, str]:
        """Returns the chosen cameras' keys by short name.

        The default is every colour camera that has files.
        """
        keys = [key for key in {**self._info.features, **self._columns} if self._is_colour_camera(key)]
        if self._settings.cameras is not None:
            aliases = {name: entry.original_key or name for name, entry in self._modality.video.items()}
            known = short_camera_names(keys)
            requested = [
                name if name in known else aliases.get(name, name) for name in self._settings.cameras
            ]
            return choose_cameras(requested, keys, self._root)

        chosen = {}
        for name, key in short_camera_names(keys).items():
            if named_like_depth(key) or (self._has_spare_camera and key == DROID_SPARE_CAMERA):
                continue
            paths = self._video_paths.get(key)
            if paths and not any(path.exists() for path in paths):
                self._warnings.append(
                    stopping(
                        "missing_values",
                        f"The camera {name} is dropped: it is declared but has no files, such as "
                        f"{paths[0]}. Copy them again, or list the other cameras in `cameras`.",
                    )
                )
            else:
                chosen[name] = key
        return chosen

    def _is_colour_camera(self, key: str) -> bool:
        return (key in self._embedded or key in self._video_paths) and not self._is_depth(key)

    def _listed_videos(self, keys: list[str]) -> dict[str, CameraVideos]:
        """Returns each video camera's files, with the span that the episode list gives each episode."""
        claims = {
            key: [
                VideoSpan(listing.episode_index, path, listing.videos.get(key, VideoPlace()), listing.length)
                for path, listing in zip(self._video_paths[key], self._listings, strict=True)
                if key in listing.videos or not self._info.shares_files
            ]
            for key in keys
        }
        cameras_in = Counter(path for own in claims.values() for path in {claim.path for claim in own})
        if shared := [path for path, cameras in cameras_in.items() if cameras > 1]:
            raise InputError(
                f"Several cameras would be read from {min(shared)}. "
                f"Put {{video_key}} into video_path in {self._root / 'meta/info.json'}."
            )
        return {
            key: CameraVideos(
                own, [path for path in self._unlisted if key in path.parts], self._info.shares_files
            )
            for key, own in claims.items()
        }

    def _left_out(self, shared: DatasetContext) -> list[str]:
        used = {*BOOKKEEPING, *shared.task_columns, *shared.cameras.values(), *shared.mark_columns.values()}
        used.update(part.column for part in shared.state.parts + shared.action.parts)
        unused = [name for name in {**self._info.features, **self._columns} if name not in used]
        return [f"{name} ({self._kind_of(name)})" for name in unused if not name.startswith("__")]

    def _kind_of(self, name: str) -> str:
        if self._is_depth(name) or named_like_depth(name):
            return "depth"
        if self._is_colour_camera(name):
            return "camera"
        described = f"{name} {self._feature(name).dtype}".lower()
        if "audio" in described:
            return "audio"
        if re.search(r"point.?cloud|\bpcd\b|\bpoints\b", described):
            return "point cloud"
        return "column" if name in self._columns else "declared, but not in the tables"

    def _compare_totals(self) -> None:
        """Warns if the totals in info.json differ from the episode list."""
        totals = {"total_episodes": len(self._listings)}
        if all(listing.length is not None for listing in self._listings):
            totals["total_frames"] = sum(listing.length or 0 for listing in self._listings)
        for name, listed in totals.items():
            if (declared := getattr(self._info, name)) not in (None, listed):
                self._warnings.append(f"meta/info.json gives {name} as {declared}, but {listed} are listed.")

    def _report_unlisted(self, shared: DatasetContext) -> None:
        """Warns of tables and videos that no episode uses."""
        used = set()
        for path, listing in zip(self._data_paths, self._listings, strict=True) if self._unlisted else ():
            with suppress(InputError):  # the episode reports it
                used.add(shared.files.file_of(path, listing.episode_index))
            for videos in shared.videos.values() if self._info.shares_files else ():
                with suppress(InputError):
                    used.update(found[0].file.path for found in [videos.of(listing.episode_index)] if found)
        if unlisted := [path for path in self._unlisted if path not in used]:
            names = ", ".join(str(path.relative_to(self._root)) for path in unlisted[:_UNLISTED_NAMED])
            more = f" and {len(unlisted) - _UNLISTED_NAMED} more" if len(unlisted) > _UNLISTED_NAMED else ""
            self._warnings.append(f"Stray files that no episode lists are not used: {names}{more}.")
