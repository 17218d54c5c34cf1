"""CUDA accounting, on a trace in Kineto's format whose answers are known."""

import pytest

from egopipe.config.runs import ProfileSettings
from egopipe.stages.profile import diagnosis
from egopipe.stages.profile.trace import Trace, account, peak_bytes, sync_lines

MAIN, AUTOGRAD, PREFETCH, STREAM, SIDE_STREAM = 100, 101, 102, 7, 13


def event(category, name, thread, start, duration, **args):
    return {
        "ph": "X",
        "cat": category,
        "name": name,
        "pid": 1,
        "tid": thread,
        "ts": start,
        "dur": duration,
        "args": args,
    }


def one_step(at):
    def call(name, thread, start, correlation, category="cuda_runtime"):
        return event(category, name, thread, at + start, 10, correlation=at + correlation)

    def on_device(category, name, stream, start, duration, correlation, **args):
        return event(category, name, stream, at + start, duration, correlation=at + correlation, **args)

    memory = {"Device Type": 1, "Total Allocated": 5000}
    return [
        event("user_annotation", "forward", MAIN, at, 1000),
        event("user_annotation", "backward", MAIN, at + 1000, 2000),
        event("gpu_user_annotation", "forward", STREAM, at + 500, 9000),
        event("cpu_op", "aten::linear", MAIN, at + 100, 100),
        event("cpu_op", "aten::addmm", MAIN, at + 100, 90),
        call("cudaLaunchKernel", MAIN, 110, 1),
        call("cuLaunchKernel", MAIN, 300, 2, "cuda_driver"),  # as Triton launches
        call("cudaFuncGetAttributes", MAIN, 320, 3),
        event("python_function", "egopipe/models/x.py(12): forward", MAIN, at + 390, 200),
        event("python_function", "torch/_tensor.py(9): __bool__", MAIN, at + 395, 100),
        event("cpu_op", "aten::item", MAIN, at + 400, 50),
        call("cudaMemcpyAsync", MAIN, 410, 4),
        call("cudaStreamSynchronize", MAIN, 430, 5),
        event("cpu_op", "autograd::engine::evaluate_function: AddmmBackward0", AUTOGRAD, at + 1100, 300),
        event("cpu_op", "aten::mm", AUTOGRAD, at + 1110, 100),
        call("cudaLaunchKernelExC", AUTOGRAD, 1120, 6),
        call("cudaEventSynchronize", PREFETCH, 1200, 7),
        call("cudaMemcpyAsync", PREFETCH, 1300, 8),
        call("cudaDeviceSynchronize", MAIN, 8000, 9),  # between steps
        # Kernels run long after their launches, while the host is in another phase.
        on_device("kernel", "gemm", STREAM, 1500, 1000, 1),
        on_device("kernel", "triton_poi_fused_add", STREAM, 2500, 400, 2),
        on_device("gpu_memcpy", "Memcpy DtoH (Device -> Pinned)", STREAM, 2900, 100, 4, bytes=4),
        on_device("kernel", "gemm", STREAM, 4000, 2000, 6),
        on_device("gpu_memcpy", "Memcpy HtoD (Pinned -> Device)", SIDE_STREAM, 5500, 1000, 8, bytes=4096),
        {
            "ph": "i",
            "cat": "cpu_instant_event",
            "name": "[memory]",
            "tid": MAIN,
            "ts": at + 105,
            "args": memory,
        },
        {"ph": "s", "cat": "ac2g", "name": "ac2g", "id": 1, "tid": MAIN, "ts": at + 110},
        {"ph": "M", "name": "thread_name", "tid": MAIN, "args": {"name": "python"}},
    ]


def test_device_work_is_charged_to_the_phase_that_launched_it():
    figures = account(Trace({"traceEvents": one_step(0) + one_step(10_000)}), steps=2, on_cuda=True)
    keys = (
        "kernel_launches_per_step",
        "ops_per_step",
        "syncs_per_step",
        "host_ms",
        "device_ms",
        "bytes_to_device",
    )
    assert [figures[key] for key in keys] == [3, 3, 1, 3.0, 4.0, 4096]
    assert [figures["phases"]["forward"][key] for key in keys] == [2, 2, 1, 1.0, 1.5, 0]
    assert [figures["phases"]["backward"][key] for key in keys] == [1, 1, 0, 2.0, 2.0, 0]
    assert [figures["phases"]["data"][key] for key in keys] == [0, 0, 0, 0.0, 1.0, 4096]
    assert figures["top_kernels"][0] == {"name": "gemm", "calls_per_step": 2, "ms_per_step": 3.0}


def test_the_line_that_syncs_and_the_peak_memory():
    trace = Trace({"traceEvents": one_step(0)})
    assert sync_lines(trace, True) == [
        {"line": "egopipe/models/x.py(12): forward", "phase": "forward", "count": 1}
    ]
    assert peak_bytes(trace, True)["forward"] == 5000
    assert peak_bytes(trace, False)["forward"] is None


@pytest.mark.parametrize(
    ("device_ms", "waiting", "bound"),
    [(30, 0.5, "data"), (30, 0.01, "launches"), (85, 0.01, "compute"), (98, 0.3, "compute")],
)
def test_the_bound(device_ms, waiting, bound):
    figures = {"step_ms": 100, "device_ms": device_ms, "computing_ms": device_ms, "data_wait_share": waiting}
    assert diagnosis.bound(figures) == bound


@pytest.mark.parametrize(
    ("compiled_ms", "steps", "payback", "verdict"),
    [(75, 9000, 2400, "true"), (75, 300, 2400, "false"), (110, 9000, None, "false")],
)
def test_when_compiling_pays_back(compiled_ms, steps, payback, verdict):
    eager = {"step_ms": 100, "bound": "launches", "sync_lines": [], "compilation": None}
    compiled = {"step_ms": compiled_ms, "compilation": {"seconds": 60, "payback_step": payback}}
    assert diagnosis.payback_step(compiled, eager) == payback
    assert diagnosis.advice("batched", {"batched": eager, "compiled": compiled}, steps)[-1].endswith(
        f"be {verdict}."
    )


@pytest.mark.setting("runs.*.profile.max_launches")
def test_a_launch_budget():
    figures = {"kernel_launches_per_step": 1501, "ops_per_step": 9}
    assert diagnosis.broken_budgets(figures, ProfileSettings(max_launches=1501)) == []
    (broken,) = diagnosis.broken_budgets(figures, ProfileSettings(max_launches=1500))
    assert "1,501 kernels" in broken


def test_a_trace_without_the_gpus_work_counts_nothing_and_breaks_a_launch_budget():
    on_host = [each for each in one_step(0) if each.get("cat") in ("user_annotation", "cpu_op")]
    figures = account(Trace({"traceEvents": on_host}), steps=1, on_cuda=True)
    assert [figures[key] for key in ("kernel_launches_per_step", "syncs_per_step", "device_ms")] == [None] * 3
    assert diagnosis.bound(figures) == "unknown"
    (broken,) = diagnosis.broken_budgets(figures, ProfileSettings(max_launches=10**6))
    assert "cannot be checked" in broken
