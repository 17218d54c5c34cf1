"""Scans a bag once, to build its table and find the message for each frame."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from egopipe.base.errors import InputError
from egopipe.base.files import natural_key
from egopipe.data.sources import limits
from egopipe.data.sources.episode import Table
from egopipe.data.sources.formats.bags import alignment, images, publishers
from egopipe.data.sources.formats.bags.alignment import TopicStream
from egopipe.data.sources.formats.bags.clocks import SECOND, clocks
from egopipe.data.sources.formats.bags.numbers import Column, Numbers, numbers_in
from egopipe.data.sources.formats.bags.storage import Bag, OpenBag
from egopipe.data.sources.formats.choosing import with_frame_tasks

TEXT = "std_msgs/msg/String"
_Series = dict[str, tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class Topics:
    """The topics that are read from every bag."""

    state: Sequence[Column]
    action: Sequence[Column]
    cameras: Mapping[str, str]  # topics by the cameras' names
    task: str | None
    types: Mapping[str, str]

    @property
    def aligned(self) -> list[str]:
        """The topics that are aligned into rows. The first one sets the rows' times."""
        columns = (*self.state, *self.action)
        return list(dict.fromkeys([*self.cameras.values(), *(column.topic for column in columns)]))


@dataclass(frozen=True)
class CameraMessages:
    """One camera of a bag."""

    header: tuple[int, int, str]  # the height, the width and the codec
    messages: np.ndarray  # each row's message number, in ascending order


@dataclass(frozen=True)
class Scan:
    table: Table
    frames_by_topic: Mapping[str, CameraMessages]  # by topic

    @property
    def size(self) -> int:
        vectors = (each for each in (self.table.state, self.table.action) if each is not None)
        return sum(each.nbytes for each in vectors) + 8 * self.table.length * (1 + len(self.frames_by_topic))


@dataclass
class _Values:
    """The numbers of one column. Its messages may name their joints in any order, and only some of them."""

    by_names: dict[tuple[str, ...], tuple[array, array]] = field(default_factory=dict)
    count: int = 0
    are_joints: bool = False

    def add(self, message: int, numbers: Numbers) -> None:
        names, values, are_joints = numbers
        self.are_joints |= are_joints
        if (known := self.by_names.get(key := tuple(names))) is None:
            known = self.by_names[key] = array("q"), array("d")
        known[0].append(message)
        known[1].extend(values)
        self.count += len(values)

    def series(self) -> _Series:
        """Returns, for each name, the numbers of the messages that have it and its values in them."""
        pieces = defaultdict(list)
        for names, (messages, values) in self.by_names.items():
            for place, name in enumerate(names):
                pieces[name].append((np.asarray(messages), np.asarray(values)[place :: len(names)]))
        joined = {}
        for name, own in pieces.items():
            numbers, measured = map(np.concatenate, zip(*own, strict=True))
            order = np.argsort(numbers)
            joined[name] = numbers[order], measured[order]
        return joined


class _Log:
    """The times and values of the chosen topics, without the images' pixels."""

    def __init__(self, bag: Bag, topics: Topics) -> None:
        self._bag = bag
        self.stamps = {topic: array("q") for topic in topics.aligned}
        self.receipts = {topic: array("q") for topic in topics.aligned}
        self.values = {column: _Values() for column in (*topics.state, *topics.action)}
        self.headers: dict[str, tuple[int, int, str]] = {}
        self.warnings: list[str] = []
        self.tasks: list[tuple[int, str]] = []
        self._columns = {topic: [c for c in self.values if c.topic == topic] for topic in topics.aligned}
        with bag.opened() as opened:
            _check_topics(opened, topics, bag)
            texts = [topics.task] if topics.task and opened.topics.get(topics.task) == TEXT else []
            for topic, received, message in opened.messages({*topics.aligned, *texts}):
                if topic == topics.task:
                    self.tasks.append((received, message.data))
                else:
                    self._add(topic, received, message)

    def _add(self, topic: str, received: int, message: Any) -> None:
        """Records one message's times, and its numbers or its image size."""
        number, path = len(self.stamps[topic]), self._bag.path
        self.stamps[topic].append(_stamp_of(message))
        self.receipts[topic].append(min(received, 2**62))
        for column in self._columns[topic]:
            self.values[column].add(number, numbers_in(message, column, path))
            limits.check_numbers(self.values[column].count, path)
        if not self._columns[topic]:
            where = f"Message {number} on {topic} in {path}"
            header = images.header_of(message, where)
            if not number and getattr(message, "encoding", "") == "8UC3":
                self.warnings.append(
                    f"{topic} is 8UC3, which names no order of colours, so OpenCV's BGR is assumed. "
                    "`color_order: bgr` swaps red and blue."
                )
            if header[:2] != (first := self.headers.setdefault(topic, header))[:2]:
                raise InputError(
                    f"{where} is {header[0]}x{header[1]}, and the first is {first[0]}x{first[1]}. "
                    "Record the episode again, or leave it out."
                )


def _stamp_of(message: Any) -> int:
    """Returns the time in a message's header, or 0. A custom type may have a stamp without a header."""
    stamp: Any = getattr(getattr(message, "header", message), "stamp", None)
    is_time = getattr(stamp, "__msgtype__", None) == "builtin_interfaces/msg/Time"
    return int(stamp.sec * SECOND + stamp.nanosec) if is_time else 0


def _check_topics(opened: OpenBag, topics: Topics, bag: Bag) -> None:
    if lacking := [topic for topic in topics.aligned if topic not in opened.topics]:
        raise InputError(
            f"{bag.path} has no messages on {', '.join(lacking)}, as other bags have. Leave the episode out, "
            "or choose with `cameras`, `state` and `action`."
        )
    for topic in topics.aligned:
        if opened.topics[topic] != topics.types[topic]:
            raise InputError(
                f"{topic} in {bag.path} is {opened.topics[topic]}, and in other bags {topics.types[topic]}. "
                "Leave the episode out."
            )


@dataclass(frozen=True)
class _Dimension:
    column: Column
    name: str
    stream: TopicStream
    values: np.ndarray


def scan(bag: Bag, topics: Topics, fps: float | None) -> Scan:
    """Reads a bag's chosen topics, and aligns them into a table."""
    log = _Log(bag, topics)
    if silent := [topic for topic, stamps in log.stamps.items() if not stamps]:
        raise InputError(f"{bag.path} lists messages on {silent[0]}, but holds none. Copy it again.")
    stamps, receipts = (
        {t: np.asarray(each) for t, each in own.items()} for own in (log.stamps, log.receipts)
    )
    commands = {each.topic for each in topics.action} - {each.topic for each in topics.state}
    times, warnings = clocks(stamps, receipts, commands)
    cameras = {topic: TopicStream(topic, times[topic]) for topic in topics.cameras.values()}
    state, action = (
        [each for column in columns for each in _dimensions(column, log, times, is_command, bag)]
        for columns, is_command in ((topics.state, False), (topics.action, True))
    )
    for what, dimensions in (("state", state), ("action", action)):
        limits.check_dimensions(len(dimensions), what, bag.path)
    streams = list(dict.fromkeys([*cameras.values(), *(each.stream for each in (*state, *action))]))
    rows = alignment.rows_of(streams, fps, bag.path)
    limits.check_numbers(len(rows.times) * max(len(state), len(action)), bag.path)
    ages: dict[str, float] = {}
    for stream in streams:
        ages[stream.name] = max(ages.get(stream.name, 0.0), stream.worst_age(rows.times))
    table = Table(
        len(rows.times),
        rows.fps,
        _vector(state, rows.times),
        _vector(action, rows.times),
        state_names=_names(state),
        action_names=_names(action),
        warnings=(*log.warnings, *warnings, *rows.warnings),
        skews=ages,
    )
    if log.tasks:
        lead = topics.aligned[0]
        received = rows.times + _delays(rows.times, times[lead], receipts[lead])
        given = np.searchsorted([moment for moment, _ in log.tasks], received, side="right") - 1
        table = with_frame_tasks(table, [log.tasks[number][1] for number in given.clip(0)])
    frames_by_topic = {
        topic: CameraMessages(log.headers[topic], each.latest(rows.times)) for topic, each in cameras.items()
    }
    return Scan(table, frames_by_topic)


def _delays(rows: np.ndarray, times: np.ndarray, receipts: np.ndarray) -> np.ndarray:
    """Returns how long after its time each row was received. That is constant unless the clocks drift."""
    delays = receipts - times
    if np.ptp(delays) < SECOND / 4:
        return np.full(len(rows), int(np.median(delays)))
    return delays[(np.searchsorted(np.maximum.accumulate(times), rows, side="right") - 1).clip(0)]


def _dimensions(
    column: Column, log: _Log, times: Mapping[str, np.ndarray], is_command: bool, bag: Bag
) -> Iterator[_Dimension]:
    """Yields a column's dimensions. Joints are sorted by name, and each has its own message times."""
    series = log.values[column].series()
    if not series:
        raise InputError(
            f"The messages in {bag.path} leave {column} empty. Choose another column with "
            f"`{'action' if is_command else 'state'}`, such as {column.topic}.velocity for joints."
        )
    are_joints = log.values[column].are_joints
    if not are_joints and len(log.values[column].by_names.keys() - {()}) > 1:
        raise InputError(f"The messages on {column} in {bag.path} differ in length. Leave the episode out.")
    if are_joints:
        series = _of_one_publisher(series, column, log, bag)
    streams: dict[bytes, TopicStream] = {}
    for name in sorted(series, key=natural_key) if are_joints else series:
        messages, values = series[name]
        if (key := messages.tobytes()) not in streams:
            streams[key] = TopicStream(column.topic, times[column.topic][messages], is_command)
        label = f"{name}.{column.field}" if are_joints and not column.is_plain else name
        yield _Dimension(column, label, streams[key], values)


def _of_one_publisher(series: _Series, column: Column, log: _Log, bag: Bag) -> _Series:
    """Drops the messages of a second node that publishes the same joints, found by their positions."""
    whole = Column(column.topic)
    if not column.is_plain and whole not in log.values:
        return series
    positions = series if column.is_plain else log.values[whole].series()
    together = defaultdict(list)
    for name, (messages, _) in positions.items():
        together[messages.tobytes()].append(name)
    kept = dict(series)
    for names in together.values():
        stacked = np.stack([positions[name][1] for name in names], axis=1)
        stray = positions[names[0]][0][~publishers.own_messages(stacked, f"{column.topic} in {bag.path}")]
        for name in filter(series.get, names):
            is_own = ~np.isin(series[name][0], stray)
            if is_own.any():
                kept[name] = series[name][0][is_own], series[name][1][is_own]
        if len(stray) and column.is_plain:
            log.warnings.append(
                f"{len(stray):,} messages on {column.topic} are left out, since they come from a second "
                "publisher whose joints never move."
            )
    return kept


def _vector(dimensions: Sequence[_Dimension], rows: np.ndarray) -> np.ndarray | None:
    if not dimensions:
        return None
    with np.errstate(over="ignore"):  # a value beyond float32 becomes infinite, and is reported as that
        return np.stack([each.values[each.stream.latest(rows)] for each in dimensions], 1).astype(np.float32)


def _names(dimensions: Sequence[_Dimension]) -> tuple[str, ...] | None:
    """Returns the dimension names. A joint name that two topics share is prefixed with its topic."""
    uses = Counter(each.name for each in dimensions)
    names = (e.name if uses[e.name] == 1 else f"{e.column.topic.strip('/')}.{e.name}" for e in dimensions)
    return tuple(names) or None
