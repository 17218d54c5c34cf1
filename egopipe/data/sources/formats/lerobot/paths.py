"""Fills in a dataset's path templates. They come from its metadata, so they are validated first."""

import re
from collections.abc import Collection
from functools import cache, partial
from pathlib import Path
from string import Formatter

from egopipe.base.errors import InputError
from egopipe.base.hashes import visible_files
from egopipe.data.sources.formats.lerobot.metadata import EpisodeEntry, Info, VideoPlace
from egopipe.data.sources.listing import inside

_V2_DATA = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
_V2_VIDEO = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
_V3_DATA = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
_V3_VIDEO = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"

_NUMBERS = ("episode_index", "episode_chunk", "chunk_index", "file_index")
_CAMERA_NAMES = ("video_key", "camera_key", "image_key")


class Paths:
    """Locates each episode's table and videos."""

    def __init__(self, root: Path, info: Info) -> None:
        self._root, self._info = root, info
        self._first_found = cache(partial(_first_found, root))  # thousands of episodes may share a file
        data, video = (_V3_DATA, _V3_VIDEO) if info.shares_files else (_V2_DATA, _V2_VIDEO)
        self._data_templates = (self._checked(info.data_path or data, "data_path", ()), data)
        self._video_templates = (self._checked(info.video_path or video, "video_path", _CAMERA_NAMES), video)

    def data(self, listing: EpisodeEntry) -> Path:
        return self._locate(self._data_templates, listing.episode_index, listing, "")

    def video(self, listing: EpisodeEntry, key: str) -> Path:
        place = listing.videos.get(key, VideoPlace())
        return self._locate(self._video_templates, listing.episode_index, place, key)

    def unlisted(self, listed: Collection[Path]) -> list[Path]:
        """Returns the tables and videos in the dataset's folders that are not among `listed`."""
        folders = {path.relative_to(self._root).parts[0] for path in listed} | {"data", "videos"}
        suffixes = {path.suffix for path in listed} | {".parquet", ".mp4"}
        files = (file for folder in sorted(folders - {"meta"}) for file in visible_files(self._root / folder))
        return [file for file in files if file.suffix in suffixes and file not in listed]

    def _locate(
        self, templates: tuple[str, str], episode: int, place: EpisodeEntry | VideoPlace, key: str
    ) -> Path:
        """Fills the declared template. If that finds no file, LeRobot's own and the first chunk are tried."""
        chunk = episode // (self._info.chunks_size or 1000)
        shared = self._info.shares_files
        candidates = [
            template.format(
                episode_index=episode,
                episode_chunk=episode_chunk,
                chunk_index=place.chunk_index if shared else episode_chunk,
                file_index=place.file_index if shared else episode,
                **dict.fromkeys(_CAMERA_NAMES, key),
            )
            for template in templates
            for episode_chunk in (chunk, 0)
        ]
        return self._first_found(tuple(dict.fromkeys(candidates)))

    def _checked(self, template: str, field: str, camera_names: tuple[str, ...]) -> str:
        """Returns the template if it has only plain fields.

        `str.format` would otherwise follow attributes and pad to any width.
        """
        refusal = InputError(
            f"{self._root / 'meta/info.json'}: {field} {template!r} is not a template that egopipe can fill. "
            f"Use only the fields {', '.join(_NUMBERS + camera_names[:1])}, with formats such as 06d."
        )
        try:
            fields = [parts[1:] for parts in Formatter().parse(template) if parts[1] is not None]
        except ValueError as error:
            raise refusal from error
        for name, style, conversion in fields:
            allowed = r"(0[>=])?[0-9]{0,2}d?" if name in _NUMBERS else "s?"
            if conversion or name not in _NUMBERS + camera_names or not re.fullmatch(allowed, style or ""):
                raise refusal
        return template


def _first_found(root: Path, names: tuple[str, ...]) -> Path:
    paths = (inside(root, name) for name in names)
    return next((path for path in paths if path.exists()), None) or inside(root, names[0])
