"""One file of a pretrained model, given as a path or as a name on the Hugging Face hub."""

import re
from collections.abc import Sequence
from pathlib import Path

from egopipe.base.errors import InputError
from egopipe.layout import MODEL

_HUB_NAME = re.compile(r"(?:hf://)?(?P<repository>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>\S+))?", re.ASCII)


def locate(source: str, names: Sequence[str], setting: str) -> Path:
    """Find the file `source`, one of `names` in that folder, or the first name in that hub repository.

    `setting` is the config key that messages tell the user to change.
    """
    path = Path(source).expanduser()
    if path.is_file():
        return path
    if path.is_dir():
        for name in names:
            if (path / name).is_file():
                return path / name
        raise InputError(f"The folder {path} has no {names[0]}. Set {setting} to that file or to its folder.")
    if hub_name := _HUB_NAME.fullmatch(source):
        return _download(hub_name["repository"], hub_name["revision"], names[0], setting)
    raise InputError(
        f"{path} does not exist. Set {setting} to a file, a folder, or a hub name such as owner/name."
    )


def hub_address(place: str | Path) -> tuple[str, str | None] | None:
    """The repository and revision in `hf://owner/name[@revision]`, of which `Path` drops a slash."""
    if not (found := re.fullmatch("hf://?(.*?)/?", str(place), re.DOTALL)):
        return None
    if not (name := _HUB_NAME.fullmatch(found[1])):
        raise InputError(f"hf://{found[1]} is not the address of a model. Write hf://owner/name[@revision].")
    return name["repository"], name["revision"]


def model_path(checkpoint: str | Path) -> Path:
    """Find a model file on this disk. One on the hub is first downloaded into the Hugging Face cache."""
    if not (address := hub_address(checkpoint)):
        return Path(checkpoint).expanduser()
    from huggingface_hub import errors, hf_hub_download

    repository, revision = address
    try:
        return Path(hf_hub_download(repository, MODEL, revision=revision))
    except errors.RemoteEntryNotFoundError as error:
        raise InputError(
            f"hf://{repository} has no {MODEL}. `egopipe export` uploads one with --format egopipe, while "
            "the other formats are for their own libraries."
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise InputError(
            f"hf://{repository} does not exist, or is private or gated. Check the name, or get access and "
            "log in with `hf auth login`."
        ) from error
    except (OSError, errors.EntryNotFoundError, errors.HFValidationError) as error:
        cause = " ".join(str(error).split())
        raise InputError(
            f"Cannot fetch hf://{repository} ({cause}). Check the address and the connection."
        ) from error


def _download(repository: str, revision: str | None, name: str, setting: str) -> Path:
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(repository, name, revision=revision))
    except errors.GatedRepoError as error:
        raise InputError(
            f"{repository} is gated. Accept its licence at https://huggingface.co/{repository} and run "
            f"`hf auth login`, or set {setting} to a local copy of {name}."
        ) from error
    except (OSError, errors.EntryNotFoundError, errors.HFValidationError) as error:
        cause = " ".join(str(error).split())
        raise InputError(
            f"{repository} is not a local path, and its {name} could not be fetched from the hub ({cause}). "
            f"Check the name and the connection, or set {setting} to a local copy."
        ) from error
