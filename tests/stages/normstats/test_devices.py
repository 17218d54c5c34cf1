"""JAX fixes its devices as it starts, so each test has a process of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from egopipe.actions.norm_stats import NormStats
from tests.support.files import ROOT
from tests.support.statistics import assert_pooled, random_tables

LENGTHS = [1, 110, 100]  # a prime in all
PRELUDE = f"""
import json, os, jax
from egopipe.config.actions import StatsSettings
from egopipe.data.stats import kernels
from egopipe.data.stats.summarize import VALUES_WORTH_A_GPU, choose_devices
from egopipe.data.stats.samples import Samples
from egopipe.data.stats.summarize import summarize, summarize_on_best_devices
from tests.support.statistics import random_tables, space_of

samples = Samples(space_of(3, 3, horizon=4, delta=0))
for tables in random_tables({LENGTHS}):
    samples.add("e", *tables)
"""
LARGE_JOB = """
devices = choose_devices(VALUES_WORTH_A_GPU)
stats = summarize(samples, StatsSettings(), devices, block_size=16)
print(json.dumps([devices[0].platform, os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"], stats.to_dict()]))
"""
# What JAX's CUDA plugin does where the driver is too old.
BROKEN_PLUGIN = """
from jax.extend.backend import register_backend_factory

def start():
    raise RuntimeError("CUDA driver version is insufficient")

def initialize():
    register_backend_factory("broken_cuda", start, priority=500, fail_quietly=False)
"""


def run(script, **environment):
    inherited = {key: value for key, value in os.environ.items() if not key.startswith(("JAX_", "XLA_"))}
    command = [sys.executable, "-c", PRELUDE + script]
    done = subprocess.run(command, cwd=ROOT, env=inherited | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout), done.stderr


def assert_right(stored):
    assert_pooled(NormStats.from_dict(stored), random_tables(LENGTHS), horizon=4, delta=[0])


@pytest.mark.long
def test_one_three_and_eight_devices_share_the_work_and_agree_to_the_bit():
    script = """
devices, add_counts, results = choose_devices(VALUES_WORTH_A_GPU), kernels.add_counts, []
kernels.add_counts = lambda histogram, *rest: used.update(histogram.devices()) or add_counts(histogram, *rest)
for count in 1, 3, 8:
    used = set()
    stats = summarize(samples, StatsSettings(), devices[:count], block_size=1)
    results.append([len(used), stats.to_dict()])

import egopipe.data.stats.summarize as module
module.VALUES_WORTH_A_SAMPLE, figures = 0, kernels.window_statistics
kernels.window_statistics = lambda rows, *rest: used.update(rows.devices()) or figures(rows, *rest)
for count in 1, 3:
    used = set()
    stats = summarize(samples, StatsSettings(), devices[:count], block_size=16)
    results.append([len(used), stats.to_dict()])
print(json.dumps(results))
"""
    results, _ = run(script, JAX_NUM_CPU_DEVICES="8", JAX_PLATFORMS="cpu")
    assert [used for used, _ in results] == [1, 3, 8, 1, 3]
    assert results[0][1] == results[1][1] == results[2][1]
    assert results[3][1] == results[4][1]
    assert_right(results[0][1])
    assert_right(results[3][1])


@pytest.fixture
def broken_plugin(tmp_path):
    (tmp_path / "jax_plugins").mkdir()
    (tmp_path / "jax_plugins/broken_cuda.py").write_text(BROKEN_PLUGIN)
    return {"PYTHONPATH": str(tmp_path)}


def test_a_plugin_that_does_not_start_leaves_the_cpu_and_a_notice(broken_plugin):
    (platform, preallocate, stored), notices = run(LARGE_JOB, **broken_plugin)
    assert (platform, preallocate) == ("cpu", "false")
    assert "use the CPU" in notices and "driver version is insufficient" in notices
    assert_right(stored)


@pytest.mark.long
def test_a_small_job_does_not_start_the_gpu(broken_plugin):
    platform, notices = run("print(json.dumps(choose_devices(1000)[0].platform))", **broken_plugin)
    assert platform == "cpu" and "insufficient" not in notices


@pytest.mark.long
def test_asking_for_an_absent_gpu_falls_back_too():
    (platform, _, _), notices = run(LARGE_JOB, JAX_PLATFORMS="cuda", CUDA_VISIBLE_DEVICES="")
    assert platform == "cpu" and "use the CPU" in notices


# The second of two CPU devices stands in for a GPU, on which one kernel at a time goes wrong.
FAULTY_GPU = """
import egopipe.data.stats.summarize as module
gpu, results = jax.devices()[1], []
module.choose_devices = lambda _: [gpu]
cpus = jax.devices()[:1]
jax.local_devices = lambda backend: cpus

def is_full(_):
    raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")

def sums_in_float32(outputs):
    return [x.astype("float32").astype(x.dtype) if x.dtype == "float64" else x for x in outputs]

for name, fault in [
    ("add_counts", None),
    ("add_counts", is_full),
    ("add_counts", lambda counts: counts.at[0].add(1)),
    ("column_sums", sums_in_float32),
    ("window_statistics", None),
    ("window_statistics", sums_in_float32),
]:
    kernel = getattr(kernels, name)

    def faulty(first, *others):
        is_hit = fault and gpu in first.devices()
        return fault(kernel(first, *others)) if is_hit else kernel(first, *others)

    setattr(kernels, name, faulty)
    module.VALUES_WORTH_A_SAMPLE = 0 if name == "window_statistics" else 10**9
    stats, device = summarize_on_best_devices(samples, StatsSettings())
    results.append([device == gpu, stats.to_dict()])
    setattr(kernels, name, kernel)
print(json.dumps(results))
"""


@pytest.mark.slow
def test_a_gpu_that_is_full_or_computes_otherwise_gives_way_to_the_cpu():
    results, said = run(FAULTY_GPU, JAX_NUM_CPU_DEVICES="2", JAX_PLATFORMS="cpu")
    assert [on_gpu for on_gpu, _ in results] == [True, False, False, False, True, False]
    assert (said.count("Out of memory"), said.count("other numbers")) == (1, 3)
    for _, stored in results:
        assert_right(stored)


@pytest.mark.gpu
def test_a_large_job_runs_on_the_gpu():
    if not any(Path(folder, "jax_plugins").exists() for folder in sys.path):
        pytest.skip("JAX's CUDA plugin is not installed")
    script = """
import egopipe.data.stats.summarize as module
module.VALUES_WORTH_A_GPU, results = 0, []
for module.VALUES_WORTH_A_SAMPLE in 0, 10**9:
    stats, device = summarize_on_best_devices(samples, StatsSettings())
    results.append([device.platform, device.memory_stats()["pool_bytes"], stats.to_dict()])
print(json.dumps(results))
"""
    for platform, reserved, stored in run(script)[0]:
        assert platform == "gpu" and reserved < 2e9
        assert_right(stored)
