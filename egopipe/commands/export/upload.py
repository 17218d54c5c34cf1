"""Upload an export to the Hugging Face hub, into a repository of its own that is private by default."""

import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import RevisionNotFoundError

from egopipe.base import console, hub
from egopipe.base.errors import InputError
from egopipe.base.files import read_json
from egopipe.base.hashes import sha256_of
from egopipe.commands.export.card import CARD
from egopipe.commands.export.destination import RECORD, publish

_HUBS_OWN = ".gitattributes"
_DATASET_TAG = "v3.0"  # LeRobot reads a dataset at this tag, and not at its head


class Repository:
    def __init__(self, name: str, public: bool, is_dataset: bool = False) -> None:
        """Create the repository if needed.

        This also shows, before any training, whether the login suffices.
        """
        self.name, self._public, self._api = name, public, HfApi()
        self._type = "dataset" if is_dataset else "model"
        self.address = f"hf://datasets/{name}" if is_dataset else f"hf://{name}"
        self._edited_card_at: str | None = None
        with hub.explaining(self.address, uploading=True):
            self._api.create_repo(name, private=not public, repo_type=self._type, exist_ok=True)
            self._earlier_files()

    def publish(self, origin: Mapping[str, Any], write: Callable[[Path], list[str]]) -> tuple[list[str], str]:
        """Have `write` fill a scratch folder, and upload it. Returns its notes, and where the export is."""
        with tempfile.TemporaryDirectory(prefix=".egopipe-export-", dir=Path.cwd()) as scratch:
            notes = publish(Path(scratch, "export"), origin, write)
            commit = self._upload(Path(scratch, "export"))
        return notes, f"{self.address} ({'public' if self._public else 'private'}, commit {commit[:12]})"

    def _upload(self, folder: Path) -> str:
        """Replace any earlier export with this one in a single commit, and return the commit's id."""
        names = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
        with hub.explaining(self.address, uploading=True):
            earlier, head = self._earlier_files()
            commit = self._api.create_commit(
                self.name,
                [
                    *(CommitOperationDelete(name) for name in sorted(earlier - set(names))),
                    *(CommitOperationAdd(name, folder / name) for name in names),
                ],
                commit_message="Export from egopipe",
                repo_type=self._type,
                parent_commit=head,
            )
            if self._type == "dataset":
                self._move_tag(commit.oid)
        if self._edited_card_at:
            console.warn(
                f"The {CARD} of {self.address} had been edited, and is now the new {self._type}'s. The "
                f"edited one is in commit {self._edited_card_at}."
            )
        return commit.oid

    def _move_tag(self, commit: str) -> None:
        with suppress(RevisionNotFoundError):
            self._api.delete_tag(self.name, tag=_DATASET_TAG, repo_type="dataset")
        self._api.create_tag(self.name, tag=_DATASET_TAG, revision=commit, repo_type="dataset")

    def _download(self, file: str, commit: str | None) -> Path:
        return Path(self._api.hf_hub_download(self.name, file, repo_type=self._type, revision=commit))

    def _earlier_files(self) -> tuple[set[str], str | None]:
        """Return the earlier export's files and the head commit.

        Raises if the repository has the wrong visibility, or holds files that no export wrote.
        """
        info = (self._api.dataset_info if self._type == "dataset" else self._api.model_info)(self.name)
        if bool(info.private) == self._public:
            raise InputError(
                f"{self.address} exists and is private. Leave out --public, or make it public on its page."
                if self._public
                else f"{self.address} exists and is public. Add --public to upload there, or name another."
            )
        present, written = {file.rfilename for file in info.siblings or ()} - {_HUBS_OWN}, set()
        if RECORD in present:
            record = read_json(
                self._download(RECORD, info.sha),
                "Name another repository.",
            )
            hashes = record.get("files", {}) if isinstance(record, dict) else {}
            written = {RECORD, *hashes}
            if CARD in present & written and hashes[CARD] != sha256_of(self._download(CARD, info.sha)):
                self._edited_card_at = info.sha
        if others := sorted(present - written):
            raise InputError(
                f"{self.address} already holds other things, such as {others[0]}. Name a new repository "
                "with --out."
            )
        return present, info.sha
