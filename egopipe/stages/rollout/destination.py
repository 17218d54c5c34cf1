"""The folder that a rollout is recorded into."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from egopipe.base.errors import InputError
from egopipe.base.files import read_json
from egopipe.data.lerobot_files.layout import ABOUT, has_episodes, is_writable


@dataclass(frozen=True)
class Destination:
    folder: Path
    fingerprint: str  # of the rollout, which decides its episodes
    expert: bool = False  # whether the suite's expert takes over

    @property
    def identity(self) -> dict[str, Any]:
        return {"rollout": self.fingerprint, "expert": self.expert}

    def is_recorded(self) -> bool:
        """Return whether the folder has this recording already. Raise if it has anything else."""
        if (about := recorded_rollout(self.folder)) is None:
            return False
        if about.items() >= self.identity.items():
            return True
        raise InputError(
            f"{self.folder} holds the episodes of another model or other settings, so it is left alone. "
            "Record into a new folder."
        )


def recorded_rollout(folder: Path) -> dict[str, Any] | None:
    """Return what a folder says of the rollout in it, or None if it is free. Raise if it has other files."""
    if blocker := next((path for path in (folder, *folder.parents) if path.is_file()), None):
        raise InputError(f"{blocker} is a file, where a folder should be. Record into another folder.")
    if is_writable(folder):
        if not has_episodes(folder):
            return None
        about = read_json(folder / ABOUT, "Record into a new folder.")
        if isinstance(about, dict) and "rollout" in about:
            return about
    raise InputError(
        f"{folder} holds files that `egopipe rollout` did not record, so it is left alone. Record into a new "
        "folder."
    )


def describe_recording(folder: Path) -> str:
    """Say in a sentence or two what a recorded rollout holds."""
    from egopipe.data.lerobot_files.writer import listed_episodes

    rows = listed_episodes(folder)
    text = f"{folder} holds {len(rows)} episodes, with {sum(row['length'] for row in rows)} frames."
    helped = [row for row in rows if row["intervention"]]
    if rows[0]["success"] is not None:
        text += (
            f" The policy succeeded by itself in {sum(r['success'] and not r['intervention'] for r in rows)}."
        )
    if helped:
        text += f" The expert took over in {len(helped)}."
    return text
