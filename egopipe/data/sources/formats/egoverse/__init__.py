"""EgoVerse: one zarr group for each episode, of a person or of a robot."""

import re
from collections import defaultdict
from collections.abc import Iterator

from egopipe.base.files import natural_key
from egopipe.base.text import file_name_text
from egopipe.config.datasets import ReadSettings
from egopipe.data.sources.formats.vocabulary import mark_columns
from egopipe.data.sources.listing import FileTree, episode_filter, is_chosen_array, zarr_arrays, zarr_metadata
from egopipe.data.sources.registry import Format

_DEEPEST_FOLDER = 3
_STATE = re.compile(r"obs_head_pose|(left|right)\.(obs_ee_pose|(obs_)?gripper)")
_ACTION = re.compile(r"(left|right)\.((obs|cmd)_ee_pose|(obs_|cmd_)?gripper)")


def find(tree: FileTree) -> dict[str, tuple[str, list[str]]]:
    """Returns each episode's folder and files by its id. One that has lost its metadata is found too."""
    signs = r"(|.*/)zarr\.json|(|.*/)[^/]*\.obs_ee_pose/.*"
    matches = [match for name in tree.names if (match := re.fullmatch(signs, name))]
    folders = {next(group for group in match.groups() if group is not None) for match in matches}
    folders |= {name[: end + 6] for name in tree.names if (end := name.find(".zarr/")) > 0}
    members = defaultdict(list)
    for name in tree.names:
        parents = name.split("/")[:-1][:_DEEPEST_FOLDER]
        above = ("".join(f"{part}/" for part in parents[:depth]) for depth in range(len(parents) + 1))
        if (folder := next((each for each in above if each in folders), None)) is not None:
            members[folder].append(name)
    ids = {
        file_name_text(each[:-1] or tree.path.resolve().name).removesuffix(".zarr"): each for each in members
    }
    return {name: (ids[name], members[ids[name]]) for name in sorted(ids, key=natural_key)}


def files(tree: FileTree, settings: ReadSettings) -> Iterator[str]:
    """Yields every episode's metadata, and the chunks of the chosen arrays of the chosen episodes."""
    if not tree.matching(r"(.*/)?([^/]*_ee_pose|images\.[^/]*)/.*"):
        return
    episodes = {name: (folder, zarr_arrays(folder, own)) for name, (folder, own) in find(tree).items()}
    keys = {key for _, arrays in episodes.values() for key in arrays}
    if not any(key.endswith("_ee_pose") or key.startswith("images.") for key in keys):
        return
    is_chosen = episode_filter(settings, episodes)
    for episode, (folder, arrays) in episodes.items():
        yield f"{folder}zarr.json"
        for key, names in arrays.items():
            is_read = is_chosen(episode) and (
                key in ("annotations", *mark_columns(arrays).values())
                or (settings.state is None and _STATE.fullmatch(key))
                or (settings.action is None and _ACTION.fullmatch(key))
                or is_chosen_array(tree, key, names, settings, key.startswith("images."))
            )
            yield from names if is_read else zarr_metadata(names)


EGOVERSE = Format(
    "EgoVerse episodes",
    files,
    read=f"{__name__}.reader:read",
    download=f"{__name__}.reader:download",
    suffixes=(".zarr",),
)
