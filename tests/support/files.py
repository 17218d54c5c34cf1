"""The checkout's folder, and ways to alter or damage a file."""

import json
from pathlib import Path

ROOT = Path(__file__).parents[2]


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))


def truncate(path, fraction=0.6):
    content = path.read_bytes()
    path.write_bytes(content[: int(len(content) * fraction)])


def flip_a_bit(path, at=None):
    """Flip one bit of the byte `at`, or else of the middle byte."""
    content = bytearray(path.read_bytes())
    content[len(content) // 2 if at is None else at] ^= 1
    path.write_bytes(content)
