"""Compiled requests: their counts at full size, their checks, and how a server comes to use them."""

import asyncio
import subprocess
import sys
from functools import partial

import pytest
import torch
from torch._dynamo.utils import counters

from benchmarks.full_size import release_device
from benchmarks.request import REQUESTS, observation_for, policy_for
from egopipe import InputError, load_policy
from egopipe.commands.serve import kernels, server
from egopipe.policy.compiling import RegionCalls
from egopipe.policy.sampling import EagerSampling
from egopipe.stages.profile.roofline import H100, estimating
from tests import null_gpu
from tests.support.models import make_robot, random_observation, write_model


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "float8", "kernels", "moved_gb", "held_gb"),
    [("pi05", False, 2900, 21, 8), ("pi05", True, 2900, 19, 10), ("hpt", False, 7000, 12, 1)],
)
def test_a_compiled_request_keeps_its_budgets(tmp_path, name, float8, kernels, moved_gb, held_gb):
    policy = policy_for(REQUESTS[name], tmp_path, fast_paths=True)
    request = partial(policy.infer, observation_for(policy))
    request()
    release_device()
    calls = policy.sampling.region_calls()
    subprocess.run(calls.save(tmp_path / "calls.pt"), check=True)
    assert calls.are_cached()
    del calls
    counters.clear()

    assert 0 < null_gpu.counted(partial(policy.compile, float8))["recorded"] <= kernels
    assert policy.sampling.is_compiled
    assert counters["inductor"]["fxgraph_cache_hit"] >= (2 if float8 else 3)  # the other process's work
    counts = null_gpu.counted(request)
    assert (counts["graphs"], counts["syncs"], counts["recorded"]) == (1, 1, 0)
    assert torch.cuda.max_memory_allocated() / 1e9 <= held_gb
    with estimating(H100) as roofline:
        policy.sampling.run_uncaptured()
    assert roofline.bytes / 1e9 <= moved_gb


@pytest.fixture
def warm(tmp_path, monkeypatch):
    """A policy that has answered a request, and that request. Its compiler leaves a region as it is."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "kernels"))
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    policy = load_policy(write_model(tmp_path / "model.ckpt"))
    request = partial(policy.infer, random_observation(make_robot()))
    request()
    return policy, request


@pytest.mark.parametrize("fault", ["differs from the plain one", "could not be made"])
def test_a_faulty_compiled_sampler_gives_way_to_the_uncompiled_graph(warm, monkeypatch, capsys, fault):
    (policy, request), plain = warm, EagerSampling.__call__
    if fault == "could not be made":
        monkeypatch.setattr(torch, "compile", lambda *_, **__: lambda *_: 1 / 0)
    else:
        offsets = iter([0.1, 0])
        monkeypatch.setattr(EagerSampling, "__call__", lambda *each: plain(*each) + next(offsets))
    assert not policy.compile()
    assert (policy.sampling.is_compiled, policy.sampling.fell_back) == (False, False)
    assert null_gpu.counted(request)["graphs"] == 1
    assert f"The compiled sampler {fault}" in capsys.readouterr().err


def test_a_new_shape_never_waits_for_the_compiler(warm, monkeypatch):
    policy, _ = warm
    assert policy.compile()
    monkeypatch.setattr(policy.sampling._compiled, "_compiled", None)
    policy.infer_batch([random_observation(make_robot())] * 2)
    assert len(policy.sampling.graphs) == 2


def test_compiling_needs_a_request_and_float8_a_model_that_gains(tmp_path):
    with pytest.raises(InputError, match="infer once"):
        load_policy(write_model(tmp_path / "model.ckpt")).compile()
    with pytest.raises(InputError, match="float8 has no effect"):
        policy_for(REQUESTS["hpt"], tmp_path, fast_paths=True).compile(float8=True)


async def at_once(function, *arguments):
    return function(*arguments)


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)


def compiler_that_runs(monkeypatch, code):
    """Stand in for the other process, and return a list that notes how many regions each one was given."""
    given = []

    def save(calls, _):
        given.append(len(calls.calls))
        return [sys.executable, "-c", code, str(calls._receipt())]

    monkeypatch.setattr(RegionCalls, "save", save)
    monkeypatch.setattr(kernels, "_SECONDS_BETWEEN_LOOKS", 0.01)
    return given


def test_a_server_switches_when_its_clients_have_left_and_the_next_one_at_once(warm, monkeypatch):
    policy, request = warm
    given = compiler_that_runs(monkeypatch, "import sys; open(sys.argv[1], 'w')")
    clients, looks = [1], []

    async def serve():
        async with kernels.compiled_when_ready(policy, at_once, lambda: looks.append(1) or not clients):
            await until(lambda: len(looks) > 3)
            assert not policy.sampling.is_compiled and null_gpu.counted(request)["graphs"] == 1
            policy.infer_batch([random_observation(make_robot())] * 2)  # a new shape
            clients.clear()
            await until(lambda: policy.sampling.is_compiled)
        assert given == [3, 6]
        policy.sampling._drop_graphs()
        request()
        async with kernels.compiled_when_ready(policy, at_once, lambda: False):
            assert policy.sampling.is_compiled

    asyncio.run(serve())


def test_a_client_that_comes_during_the_switch_waits_for_one_region(warm, monkeypatch):
    policy, _ = warm
    compiler_that_runs(monkeypatch, "import sys; open(sys.argv[1], 'w')")
    load, loaded, looks, has_left = RegionCalls.load, [], [], []
    monkeypatch.setattr(RegionCalls, "load", lambda calls, key: loaded.append(load(calls, key)))

    def is_idle():
        looks.append(1)
        return not loaded or has_left

    async def serve():
        async with kernels.compiled_when_ready(policy, at_once, is_idle):
            await until(lambda: len(looks) > 4)
            assert (len(loaded), policy.sampling.is_compiled) == (1, False)
            has_left.append(True)
            await until(lambda: policy.sampling.is_compiled)

    asyncio.run(serve())
    assert len(loaded) == 3


def test_a_server_is_not_idle_while_a_client_may_reconnect(monkeypatch):
    serving, seen = server.PolicyServer(None, None, 1), []
    monkeypatch.setattr(serving, "_converse", lambda _: at_once(lambda: seen.append(serving.is_idle())))
    assert serving.is_idle()
    asyncio.run(serving._attend(None))
    assert (seen, serving.is_idle()) == ([False], False)
    monkeypatch.setattr(server, "_SECONDS_TO_COME_BACK", 0)
    assert serving.is_idle()


def test_a_server_outlives_its_compiler(warm, monkeypatch):
    (policy, request), warnings = warm, []
    compiler_that_runs(monkeypatch, "raise RuntimeError('Failed to find C compiler')")
    monkeypatch.setattr(kernels.console, "warn", warnings.append)

    async def serve():
        async with kernels.compiled_when_ready(policy, at_once, lambda: True):
            await until(lambda: warnings)

    asyncio.run(serve())
    assert "C compiler" in warnings[0] and not policy.sampling.is_compiled
    assert null_gpu.counted(request)["graphs"] == 1


def test_a_server_that_stops_ends_its_compiler(warm, monkeypatch):
    compiler_that_runs(monkeypatch, "import time; time.sleep(600)")
    start, started = asyncio.create_subprocess_exec, []

    async def noting(*arguments, **options):
        started.append(await start(*arguments, **options))
        return started[0]

    monkeypatch.setattr(asyncio, "create_subprocess_exec", noting)

    async def serve():
        async with kernels.compiled_when_ready(warm[0], at_once, lambda: True):
            await until(lambda: started)

    asyncio.run(serve())
    assert started[0].returncode == -9
