"""Measure transfers to and from S3 beside a plain fsspec copy, against SeaweedFS on loopback.

Loopback has no latency, so the figures are the client's CPU time, and then the time that passed. egopipe's
download includes the listing and a flush to the disk, and its upload includes the checks of the destination.
"""

import argparse
import os
import shutil
import statistics
import tempfile
import time
import uuid
from contextlib import chdir
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.timing import alternating_medians, hardware, print_table, seconds
from egopipe.base import buckets
from egopipe.base.addresses import BucketAddress
from egopipe.base.uploads import uploaded
from tests.support import buckets as servers

CASES = {
    "One file of 500 kB": (1, 500_000),
    "200 files of 20 kB": (200, 20_000),
    "One file of 300 MB": (1, 3 * 10**8),
}


def measure(client: Any, files: int, size: int, repeats: int) -> dict[str, str]:
    (original := Path("original")).mkdir()
    for number in range(files):
        (original / f"{number}.bin").write_bytes(os.urandom(size))
    source = BucketAddress("s3", "lab", uuid.uuid4().hex)
    client.put(str(original), source.path, recursive=True)

    def download() -> None:
        buckets.download(source, buckets.list_folder(source), Path("copy").joinpath, Path("copy/parts"))

    def upload() -> None:
        with uploaded(source.at("copy"), is_file=False, left_out=()) as folder:
            shutil.copytree(original, folder, copy_function=os.link)

    def timed(name: str) -> float:
        started = time.process_time()
        took = seconds(contenders[name])
        computed.setdefault(name, []).append(time.process_time() - started)
        shutil.rmtree("copy", ignore_errors=True)
        if sent := client.find("lab/copy"):
            client.rm(sent)
        return took

    computed: dict[str, list[float]] = {}
    contenders = {
        "download": download,
        "fsspec's get": lambda: client.get(source.path, "copy", recursive=True),
        "upload": upload,
        "fsspec's put": lambda: client.put(str(original), "lab/copy", recursive=True),
    }
    medians = alternating_medians({name: partial(timed, name) for name in contenders}, repeats)
    shutil.rmtree(original)
    return {name: f"{statistics.median(computed[name]):.2f} ({took:.1f})" for name, took in medians.items()}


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
    print(f"CPU seconds (and elapsed), on {hardware()}")
    rows = ([name, *times.values()] for name, times in results.items())
    print_table(["", *next(iter(results.values()))], rows)


if __name__ == "__main__":
    main()
