"""Measure transfers to and from S3 beside a plain fsspec copy, against SeaweedFS on loopback.

Loopback has no latency, so this shows what each side costs in CPU time. egopipe's download includes the
listing and a flush to the disk, and its upload includes the checks of the destination.
"""

import argparse
import os
import shutil
import tempfile
import uuid
from contextlib import chdir
from pathlib import Path
from typing import Any

from benchmarks.timing import alternating_medians, hardware, print_table, seconds
from egopipe.base import buckets
from egopipe.base.addresses import BucketAddress
from egopipe.base.uploads import uploaded
from tests.support import buckets as servers

CASES = {
    "One file of 500 kB": (1, 500_000),
    "500 files of 20 kB": (500, 20_000),
    "4 files of 100 MB": (4, 10**8),
}


def measure(client: Any, files: int, size: int, repeats: int) -> dict[str, float]:
    (original := Path("original")).mkdir()
    for number in range(files):
        (original / f"{number}.bin").write_bytes(os.urandom(size))
    source = BucketAddress("s3", "lab", uuid.uuid4().hex)
    client.put(str(original), source.path, recursive=True)

    def download() -> None:
        buckets.download(source, buckets.list_folder(source), Path("copy").joinpath, Path("copy/parts"))

    def upload() -> None:
        with uploaded(source.at("copy")) as folder:
            shutil.copytree(original, folder, copy_function=os.link)

    def timed(work: Any) -> Any:
        def run() -> float:
            took = seconds(work)
            shutil.rmtree("copy", ignore_errors=True)
            if sent := client.find("lab/copy"):
                client.rm(sent)
            return took

        return run

    contenders = {
        "download": download,
        "fsspec's get": lambda: client.get(source.path, "copy", recursive=True),
        "upload": upload,
        "fsspec's put": lambda: client.put(str(original), "lab/copy", recursive=True),
    }
    medians = alternating_medians({name: timed(work) for name, work in contenders.items()}, repeats)
    shutil.rmtree(original)
    return medians


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    with (
        servers.keep_off_the_cloud(),
        tempfile.TemporaryDirectory() as scratch,
        chdir(scratch),
        servers.s3_server(Path(scratch)) as endpoint,
    ):
        key, secret = servers.WRITER
        os.environ.update(AWS_ENDPOINT_URL=endpoint, AWS_ACCESS_KEY_ID=key, AWS_SECRET_ACCESS_KEY=secret)
        client = servers.s3_client(endpoint)
        results = {name: measure(client, *case, repeats) for name, case in CASES.items()}
    print(f"Seconds, on {hardware()}")
    rows = ([name, *(f"{each:.2f}" for each in times.values())] for name, times in results.items())
    print_table(["", *next(iter(results.values()))], rows)


if __name__ == "__main__":
    main()
