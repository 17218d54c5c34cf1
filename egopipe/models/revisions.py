"""Notice that a model's repository on the hub has changed, so that the runs which start from it are stale.

A results folder remembers the commit that it first met. Only content that differs from that one enters a
fingerprint, so results from before there was such a record stay current.
"""

import os
import re
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from egopipe.base import buckets, hub
from egopipe.base.errors import EgopipeError
from egopipe.base.files import read_json, write_json
from egopipe.base.hashes import fingerprint

_SECONDS_TO_ANSWER = 3
# The model card, and copies of the weights for other runtimes, which owners add long after a release.
_NEVER_LOADED = re.compile(
    r"^(onnx|openvino|coreml)/|\.(md|gitattributes|png|jpg|gif|mp4|pdf|onnx|onnx_data|gguf|h5|msgpack|ot|tflite)$"
)


def changed_content(name: str, folder: Path, remembers: bool = True) -> str | None:
    """Return a hash of the files that a training would now load from `name`, or None if they are the first.

    Without an answer from the hub, that is the cached commit. A repository that was never downloaded, or is
    named with its commit, needs no request.
    """
    if not (address := hub.model_name(name)):
        return None
    record, cached = folder / "hub" / "models" / f"{quote(name, safe='')}.json", _cached_commit(address)
    stored = read_json(record, "Delete it, and train its runs with --force.") if record.exists() else None
    if not (first := stored["first"] if stored else cached):
        return None
    contents = dict(stored["contents"]) if stored else {}
    answer = _ask(address.repository, address.revision)
    contents |= answer
    now = next(iter(answer), None) or cached or (stored["last"] if stored else first)
    if now != first and first not in contents:
        contents |= _ask(address.repository, first)
    if remembers and (facts := {"first": first, "last": now, "contents": contents}) != stored:
        with suppress(OSError):  # the results may be someone else's, and read-only
            write_json(record, facts)
    return None if contents.get(now, now) == contents.get(first, first) else contents.get(now, now)


def _cached_commit(address: hub.HubAddress) -> str | None:
    from huggingface_hub import constants

    home = Path(constants.HF_HUB_CACHE, f"models--{address.repository.replace('/', '--')}")
    with suppress(OSError):
        return (home / "refs" / (address.revision or "main")).read_text().strip()
    return None


def _ask(repository: str, revision: str | None) -> dict[str, str]:
    """Map a revision's commit to a hash of the files that may be loaded. Empty if there is no answer."""
    if buckets.is_offline() or os.environ.get(buckets.OFFLINE_VARIABLE) == "1":
        return {}
    from huggingface_hub import HfApi

    with suppress(EgopipeError), hub.explaining(repository):
        info = HfApi().model_info(
            repository, revision=revision, files_metadata=True, timeout=_SECONDS_TO_ANSWER
        )
        files = [each for each in info.siblings or () if not _NEVER_LOADED.search(each.rfilename)]
        return {str(info.sha): fingerprint({each.rfilename: each.blob_id for each in files})}
    return {}
