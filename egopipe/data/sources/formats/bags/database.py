"""Reads the SQLite files of ROS 2 bags."""

import sqlite3
from collections.abc import Collection, Iterator
from pathlib import Path

from egopipe.base.errors import InputError
from egopipe.data.sources.formats.bags.container import RawMessage, TopicType


class DatabaseFile:
    def __init__(self, path: Path) -> None:
        # A camera's frames may be read by one thread after another, though never by two at once.
        self._database = sqlite3.connect(
            f"{path.absolute().as_uri()}?immutable=1", uri=True, check_same_thread=False
        )
        try:
            self._read_topics()
        except BaseException:
            self.close()
            raise

    def _read_topics(self) -> None:
        query = self._database.execute
        tables = {name for (name,) in query("SELECT name FROM sqlite_master WHERE type = 'table'")}
        if not {"topics", "messages"} <= tables:
            raise ValueError("it has no tables of topics and messages")
        definitions = {}
        if "message_definitions" in tables:  # from ROS 2 Iron on
            rows = query("SELECT topic_type, encoding, encoded_message_definition FROM message_definitions")
            definitions = {name: (language, text) for name, language, text in rows}
        used = query(
            "SELECT id, name, type, serialization_format FROM topics "
            "WHERE id IN (SELECT topic_id FROM messages)"
        ).fetchall()
        self._names = {number: topic for number, topic, _, _ in used}
        self.topics = {
            topic: TopicType(kind, encoding, *definitions.get(kind, ())) for _, topic, kind, encoding in used
        }

    def messages(self, topics: Collection[str]) -> Iterator[RawMessage]:
        wanted = [number for number, topic in self._names.items() if topic in topics]
        marks = ",".join("?" * len(wanted))
        query = (
            f"SELECT topic_id, timestamp, data FROM messages WHERE topic_id IN ({marks}) ORDER BY timestamp"
        )
        for number, time, data in self._database.execute(query, wanted):
            yield self._names[number], time, data

    def close(self) -> None:
        self._database.close()


def refuse_a_pending_log(file: Path) -> None:
    """Refuses a database with a write-ahead log, whose messages a read-only reader would lose."""
    log = file.with_name(f"{file.name}-wal")
    if file.suffix == ".db3" and log.is_file() and log.stat().st_size:
        raise InputError(
            f"{file} was not closed, and its last messages may be in {log.name}. When its recorder has "
            f"ended, run `sqlite3 {file.name} 'PRAGMA wal_checkpoint'` in its folder."
        )
