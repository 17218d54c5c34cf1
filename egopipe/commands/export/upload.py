"""Upload an export to the Hugging Face hub, into a repository of its own that is private by default."""

from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

from egopipe.base import console, hub
from egopipe.base.errors import InputError
from egopipe.base.files import read_json
from egopipe.base.hashes import sha256_of
from egopipe.commands.export.card import CARD
from egopipe.commands.export.destination import RECORD

_HUBS_OWN = ".gitattributes"


class Repository:
    def __init__(self, name: str, public: bool) -> None:
        """Create the repository if needed.

        This also shows, before any training, whether the login suffices.
        """
        self.name, self._public, self._api = name, public, HfApi()
        self._edited_card_at: str | None = None
        with hub.explaining(f"hf://{self.name}", uploading=True):
            self._api.create_repo(name, private=not public, exist_ok=True)
            self._earlier_files()

    def upload(self, folder: Path) -> str:
        """Replace any earlier export with this one in a single commit, and return the commit's id."""
        names = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
        with hub.explaining(f"hf://{self.name}", uploading=True):
            earlier, head = self._earlier_files()
            commit = self._api.create_commit(
                self.name,
                [
                    *(CommitOperationDelete(name) for name in sorted(earlier - set(names))),
                    *(CommitOperationAdd(name, folder / name) for name in names),
                ],
                commit_message="Export from egopipe",
                parent_commit=head,
            )
        if self._edited_card_at:
            console.warn(
                f"The {CARD} of hf://{self.name} had been edited, and is now the new model's. The edited one "
                f"is in commit {self._edited_card_at}."
            )
        return commit.oid

    def _download(self, file: str, commit: str | None) -> Path:
        return Path(self._api.hf_hub_download(self.name, file, revision=commit))

    def _earlier_files(self) -> tuple[set[str], str | None]:
        """Return the earlier export's files and the head commit.

        Raises if the repository has the wrong visibility, or holds files that no export wrote.
        """
        info = self._api.model_info(self.name)
        if bool(info.private) == self._public:
            raise InputError(
                f"hf://{self.name} exists and is private. Leave out --public, or make it public on its page."
                if self._public
                else f"hf://{self.name} exists and is public. Add --public to upload there, or name another."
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
                f"hf://{self.name} already holds other things, such as {others[0]}. Name a new repository "
                "with --out."
            )
        return present, info.sha
