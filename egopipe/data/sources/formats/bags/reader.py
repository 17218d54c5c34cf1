"""Opens a folder of bags, and chooses their state, action and camera topics."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from egopipe.base.errors import InputError
from egopipe.base.files import natural_key
from egopipe.base.text import some
from egopipe.config.datasets import ReadSettings
from egopipe.data.sources.episode import Source
from egopipe.data.sources.formats import bags, vocabulary
from egopipe.data.sources.formats.bags import images
from egopipe.data.sources.formats.bags.episode import BagEpisode
from egopipe.data.sources.formats.bags.numbers import (
    JOINT_STATE,
    TRAJECTORY,
    Column,
    columns_of,
    custom_columns,
    measurements,
)
from egopipe.data.sources.formats.bags.scan import TEXT, Scan, Topics
from egopipe.data.sources.formats.bags.storage import Bag, OpenBag, is_standard
from egopipe.data.sources.formats.choosing import choose_keys, plain_camera_names
from egopipe.data.sources.io.recent import RecentCache
from egopipe.data.sources.listing import FileTree

_BAGS_SAMPLED = 5
_SWITCHES = re.compile("/(Bool|U?Int[0-9]+|Joy)$")  # a teleoperator's buttons, which are not actions
_TASK = re.compile(r"(?i)(task|instruction|prompt)(_text|_description)?$")


@dataclass
class _Inventory:
    """The topics of the first few bags. Only one that at least half of them have is used by default."""

    bag_count: int = 0
    versions: set[int] = field(default_factory=set)
    types: dict[str, str] = field(default_factory=dict)
    uses: Counter[str] = field(default_factory=Counter)
    images: dict[str, str] = field(default_factory=dict)  # what each topic of images shows
    columns: dict[str, Column] = field(default_factory=dict)
    # For a custom type: its one field of floats, if it has no other, or why it cannot be read.
    only_floats: dict[str, str] = field(default_factory=dict)
    unreadable: dict[str, str] = field(default_factory=dict)

    def add(self, bag: Bag) -> None:
        with bag.opened() as opened:
            for topic, kind in opened.topics.items():
                if kind in (images.RAW, images.COMPRESSED) and topic not in self.types:
                    first = next(opened.messages([topic]), None)
                    self.images[topic] = images.content_of(first[2]) if first else "nothing"
                if topic not in self.types:
                    self.columns |= {str(each): each for each in self._columns_of(topic, opened)}
            self.bag_count += 1
            self.versions |= opened.versions
            self.types = dict(sorted((opened.topics | self.types).items(), key=lambda t: natural_key(t[0])))
            self.uses.update(opened.topics.keys())

    def _columns_of(self, topic: str, opened: OpenBag) -> list[Column]:
        if is_standard(opened.topics[topic]):
            return columns_of(topic, opened.topics[topic])
        if isinstance(custom := opened.custom_type(topic), str):
            self.unreadable[topic] = custom
            return []
        paths = map(".".join, measurements(custom.numbers))
        if len(floats := [path for path in paths if custom.numbers[path].kind == "f"]) == 1:
            self.only_floats[topic] = floats[0]
        return custom_columns(topic, custom.numbers)

    def usual(self, topics: Iterable[str]) -> list[str]:
        return [topic for topic in topics if 2 * self.uses[topic] >= self.bag_count]

    def describe(self, topic: str) -> str:
        shown, kind = self.images.get(topic), self.types[topic]
        text = "camera" if shown == "colour" else shown or kind.replace("/msg/", "/")
        if topic in self.unreadable:
            text += f"; {self.unreadable[topic]}"
        elif not is_standard(kind) and topic in self.columns:
            fields = (each.field for each in self.columns.values() if each.topic == topic and each.field)
            text += f", with {some(fields)}"
        return f"{topic} ({text})"


def read(tree: FileTree, settings: ReadSettings) -> Source:
    places = bags.find(tree)
    found = {id_: Bag(tree.file(name), tuple(map(tree.file, files))) for id_, (name, files) in places.items()}
    inventory, faults = _Inventory(), []
    for id_ in bags.chosen(places, settings):
        if inventory.bag_count < _BAGS_SAMPLED:
            try:
                inventory.add(found[id_])
            except InputError as error:  # its episode reports it, if any other can be read
                faults.append(error)
    if not inventory.bag_count:
        more = f" None of the {len(faults):,} bags can be read." if len(faults) > 1 else ""
        raise InputError(f"{faults[0]}{more}")

    if not inventory.types:
        raise InputError(f"{tree.path} holds no messages. Check the topics' names, and record it again.")
    topics = _choose(inventory, settings, tree.path)
    if not topics.aligned and None in (settings.state, settings.action):
        raise InputError(
            f"{tree.path} has no camera, joint states or commands. It holds "
            f"{some(map(inventory.describe, inventory.types), 40)}. Name topics of ROS messages, or "
            "their fields as TOPIC.FIELD, with `state` and `action`."
        )
    scans: RecentCache[Scan] = RecentCache(lambda scan: scan.size)
    return Source(
        " and ".join(f"ROS {version} bags" for version in sorted(inventory.versions)),
        [BagEpisode(id_, bag, topics, settings, scans) for id_, bag in found.items()],
        state_columns=tuple(map(str, topics.state)),
        action_columns=tuple(map(str, topics.action)),
        left_out=[inventory.describe(t) for t in inventory.types if t not in (*topics.aligned, topics.task)],
        notes=list(_notes(topics, settings)),
        timed_by_cameras=True,
    )


def _choose(inventory: _Inventory, settings: ReadSettings, path: Path) -> Topics:
    """Chooses the topics that the settings name.

    The defaults are joint states, commands and colour cameras.
    """
    types, columns = inventory.types, inventory.columns

    def chosen(named: Sequence[str] | None, detected: Sequence[str]) -> list[Column]:
        for name in named or ():
            start = name.partition(".")[0]
            if (topic := next(filter(types.get, (start, f"/{start}")), None)) and topic not in columns:
                cause = f": {inventory.unreadable[topic]}" if topic in inventory.unreadable else ""
                raise InputError(
                    f"{topic} in {path} holds {types[topic]}, from which egopipe reads no numbers{cause}. "
                    "Republish it as a standard message, such as sensor_msgs/JointState."
                )
        wanted = detected if named is None else named
        return [columns[key] for key in choose_keys(wanted, columns, "topic", path, _without_slash).values()]

    commands = [t for t in types if t in columns and (types[t] == TRAJECTORY or vocabulary.COMMAND.search(t))]
    commands = [t for t in commands if not _SWITCHES.search(types[t]) or "gripper" in t]
    commands = [topic for topic in commands if is_standard(types[topic])]
    # A custom command is the default only if there is no standard one, and its numbers leave no choice.
    custom = inventory.usual(
        filter(vocabulary.COMMAND.search, sorted(inventory.only_floats, key=natural_key))
    )
    joints = [topic for topic, kind in types.items() if kind == JOINT_STATE and topic not in commands]
    cameras = _cameras(inventory, settings, path)
    tasks = (topic for topic, kind in types.items() if kind == TEXT and _TASK.search(topic))
    action = chosen(
        settings.action, inventory.usual(commands) or [f"{t}.{inventory.only_floats[t]}" for t in custom]
    )
    # What `action` names is a command, unless that leaves no state, as with an arm that is guided by hand.
    joints = inventory.usual(joints)
    readings = [topic for topic in joints if Column(topic) not in action] or joints
    return Topics(
        chosen(settings.state, readings),
        action,
        cameras,
        next(tasks, None),
        types,
    )


def _cameras(inventory: _Inventory, settings: ReadSettings, path: Path) -> dict[str, str]:
    """Returns the chosen image topics by camera name. The default is every colour camera."""
    shown = {t: inventory.images[t] for t in inventory.types if inventory.images.get(t) in ("colour", "grey")}
    # A camera that is recorded both ways counts once, and its raw topic keeps a long name.
    doubled = [topic for topic in shown if f"{topic}/compressed" in shown]

    def names(topics: Iterable[str]) -> dict[str, str]:
        return _without_slash(doubled) | plain_camera_names(topic for topic in topics if topic not in doubled)

    detected = [
        topic
        for topic, content in shown.items()
        if content == "colour" and topic not in doubled and not vocabulary.LABEL_IMAGE.search(topic)
        if "depth" not in topic.lower()
        or re.search("rgb|color", topic.rpartition("depth")[2].partition("/")[2])
    ]
    wanted = inventory.usual(detected) if settings.cameras is None else settings.cameras
    known = names(shown)
    wanted = [f"/{each}" if each not in known and f"/{each}" in shown else each for each in wanted]
    return choose_keys(wanted, shown, "camera", path, names)


def _without_slash(topics: Iterable[str]) -> dict[str, str]:
    return {topic.removeprefix("/"): topic for topic in topics}


def _notes(topics: Topics, settings: ReadSettings) -> Iterator[str]:
    """Yields notes on how the rows were aligned, and on the order of the joints."""
    if topics.aligned:
        rate = f", unless their rate is not {settings.fps:g} Hz" if settings.fps else ""
        yield (
            f"The rows follow the messages on {topics.aligned[0]}{rate}. Each has every topic's latest "
            "message at or before its time."
        )
    if settings.action is None and len(topics.action) > 1:
        yield "The action joins all topics that look like commands. If one repeats another, set `action`."
    kinds = {topics.types[column.topic] in (JOINT_STATE, TRAJECTORY) for column in topics.action}
    if any(topics.types[column.topic] == JOINT_STATE for column in topics.state):
        unnamed = (
            " The commands name no joints, so check that their order is the same." if False in kinds else ""
        )
        yield f"Joints are sorted by name, and listing them in `state` gives another order.{unnamed}"
