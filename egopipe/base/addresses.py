"""Tells an address such as `s3://lab/models` from a path, and parses those of object storage."""

import re
from pathlib import Path
from typing import NamedTuple

from egopipe.base.errors import InputError

BUCKET_SCHEMES = ("s3", "gs")
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+):(/+|$)")  # `Path` turns `://` into `:/`
_SIGNED = re.compile(r"\?.*(signature|credential|token|secret|key)\w*=", re.IGNORECASE | re.DOTALL)


class BucketAddress(NamedTuple):
    """An object in a bucket, or a folder of them."""

    scheme: str
    bucket: str
    key: str = ""

    def __str__(self) -> str:
        return f"{self.scheme}://{self.path}"

    def __truediv__(self, name: str) -> "BucketAddress":
        return self.at(f"{self.key}/{name}" if self.key else name)

    def at(self, key: str) -> "BucketAddress":
        """Return the address of another key in this bucket."""
        return self._replace(key=key)

    @property
    def path(self) -> str:
        return f"{self.bucket}/{self.key}" if self.key else self.bucket


def scheme_of(place: str | Path) -> str | None:
    """Return the scheme of an address, or None for a path."""
    found = _SCHEME.match(str(place))
    return found[1] if found else None


def is_remote(place: str | Path) -> bool:
    """Return whether this is an address on the hub or in object storage."""
    return scheme_of(place) in ("hf", *BUCKET_SCHEMES)


def bucket_address(place: str | Path) -> BucketAddress | None:
    """Parse `s3://bucket/key` or `gs://bucket/key`. Returns None for other text, and refuses a bad one."""
    if (scheme := scheme_of(place)) not in BUCKET_SCHEMES:
        return None
    rest = _SCHEME.sub("", str(place), count=1)
    bucket, *parts = rest.rstrip("/").split("/")
    if re.match(r"[^/]*@|[^/]*:.*@", rest, re.DOTALL) or _SIGNED.search(rest):
        raise InputError(
            f"The {scheme}:// address holds credentials, which would end up in logs and models. Write only "
            f"{scheme}://bucket/path, and keep them in the environment or the service's own files."
        )
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]*", bucket, re.ASCII) or {"", ".", ".."} & set(parts):
        raise InputError(
            f"{scheme}://{rest} is not the address of an object or a folder. Write {scheme}://bucket/path, "
            "without `..` or a server's name. For a server of your own, set AWS_ENDPOINT_URL."
        )
    return BucketAddress(str(scheme), bucket, "/".join(parts))


def checked_place(place: str) -> str:
    """Return a path or an address from a config, and refuse a bad address before any file can keep it."""
    bucket_address(place)
    return place


def refuse_address(what: str, place: str | Path, remedy: str = "") -> None:
    """Refuse an address where a path is needed, or a folder `s3:` would be made."""
    if found := _SCHEME.match(str(place)):
        address = bucket_address(place) or f"{found[1]}://{str(place)[found.end() :]}"
        remedy = remedy or "Give one, or mount the storage, and copy the files with that service's own tool."
        raise InputError(f"{what} is the address {address}, and it takes a local path. {remedy}")


def refuse_remote_results(what: str, place: str | Path) -> None:
    """Refuse an address as the results folder, and say how results get there."""
    remedy = (
        "Results need locks and atomic renames, which object storage lacks. Keep them on a disk, and upload "
        "a model with `egopipe export --run NAME --out s3://bucket/path`, or all of them with `aws s3 sync` "
        "or `gcloud storage rsync`."
    )
    refuse_address(what, place, remedy)
