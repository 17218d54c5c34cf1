"""The replay buffers of Diffusion Policy and UMI: zarr arrays with all episodes concatenated."""

import re
from collections.abc import Container, Iterator

from egopipe.config.datasets import ReadSettings
from egopipe.data.sources.formats.vocabulary import mark_columns
from egopipe.data.sources.listing import FileTree, episode_filter, is_chosen_array, zarr_arrays, zarr_metadata
from egopipe.data.sources.registry import Format

ENDS = "meta/episode_ends"
STATES = ("state", "robot_eef_pose", "agent_pos", "obs")
UMI_COLUMNS = [
    f"robot{robot}_{part}"
    for robot in range(8)
    for part in ("eef_pos", "eef_rot_axis_angle", "gripper_width")
]


def find(tree: FileTree) -> list[str]:
    """Returns the buffers at most two folders down: a zip file's name, or a folder's with its slash."""
    if tree.path != tree.folder:
        return tree.matching(r"(?i).*\.zip")
    if tree.matching(rf"{ENDS}/.*|data/\.zgroup"):
        return [""]
    folders = {name.partition(ENDS)[0] for name in tree.matching(rf"([^/]+/){{1,2}}{ENDS}/.*")}
    # A buffer that was unpacked beside its archive is one buffer.
    archives = [
        name for name in tree.matching(r"([^/]+/)?[^/]*\.zarr\.zip") if f"{name[:-4]}/" not in folders
    ]
    return sorted([*folders, *archives])


def find_videos(tree: FileTree, buffer: str) -> tuple[str, list[tuple[str, str]]]:
    """Returns the folder of a real robot's videos beside its buffer, and each video's episode and stem."""
    if not tree.file(buffer).absolute().name.startswith("replay_buffer."):
        return "", []
    folder = re.sub(r"[^/]+/?$", "videos/", buffer) if buffer else "../videos/"
    names = tree.names
    if not buffer or tree.path != tree.folder:
        names = [f"{folder}{file.parent.name}/{file.name}" for file in tree.file(folder).glob("*/*.mp4")]
    video = re.compile(rf"{re.escape(folder)}([0-9][^/]*)/([^./][^/]*)\.mp4")
    return folder, [(match[1], match[2]) for match in map(video.fullmatch, names) if match]


def chosen_videos(tree: FileTree, buffer: str, settings: ReadSettings) -> Iterator[str]:
    folder, videos = find_videos(tree, buffer)
    is_chosen = episode_filter(settings)
    for episode, stem in videos:
        if is_chosen(episode) and (settings.cameras is None or f"camera_{stem}" in settings.cameras):
            yield f"{folder}{episode}/{stem}.mp4"


def files(tree: FileTree, settings: ReadSettings) -> Iterator[str]:
    """Yields the metadata, the chosen arrays whole, and the chosen videos."""
    for buffer in find(tree):
        yield from chosen_videos(tree, buffer, settings)
        if buffer.lower().endswith(".zip"):
            yield buffer
            continue
        yield f"{buffer}{ENDS}/.zarray"  # even if it is missing, so that the reader reports that
        for key, names in zarr_arrays(f"{buffer}meta/", tree.names).items():
            yield from names if key == "episode_ends" else zarr_metadata(names)
        arrays = zarr_arrays(f"{buffer}data/", tree.names)
        detected = ["timestamp", *mark_columns(arrays).values()]
        if settings.state is None:
            detected += [key for key in STATES if key in arrays][:1] or UMI_COLUMNS
        if settings.action is None:
            detected += ["action"] if "action" in arrays else UMI_COLUMNS
        for key, names in arrays.items():
            is_read = key in detected or is_chosen_array(tree, key, names, settings)
            yield from names if is_read else zarr_metadata(names)


def _has_videos_beside(name: str, folders: Container[str]) -> bool:
    """Returns whether `name` is a real robot's buffer, whose cameras are in the folder `videos`."""
    return name.startswith("replay_buffer.") and "videos" in folders


REPLAY_BUFFER = Format(
    "a zarr replay buffer",
    files,
    read=f"{__name__}.reader:read",
    download=f"{__name__}.reader:download",
    suffixes=(".zarr", ".zip"),
    hints={r".*(\.zarray|zarr\.json)": f"A replay buffer has {ENDS}, which these zarr arrays lack."},
    needs_parent=_has_videos_beside,
    is_root=lambda tree: find(tree) == [""],
    must_split=lambda tree: len(find(tree)) > 1,
)
