"""`python -m tests.null_gpu MODULE [ARGUMENTS]` runs a module, such as pytest, on the null device."""

import hashlib
import os
import re
import runpy
import subprocess
import sys
import tempfile
from importlib import metadata, util
from pathlib import Path

from tests import null_gpu

SOURCE = Path(__file__).with_name("device.c")
_CUDA_CALL = re.compile(r"^\s+U (_*cuda\w+|cublas\w+|cu[A-Z]\w+)", re.MULTILINE)
_LEFT_TO_THE_REAL_LIBRARIES = re.compile("cuFile|cudaGetError|RuntimeGetVersion|LtGetVersion")
_CALLS_OF_TRITON = (
    "cuInit cuCtxGetLimit cuCtxSetLimit cuOccupancyMaxActiveClusters cuTensorMapEncodeIm2col cuDeviceGetCount"
)


def build(folder):
    packages = Path(util.find_spec("torch").origin).parent.parent
    headers = packages / "nvidia/cu13/include"
    if not headers.is_dir():
        sys.exit("The null device needs Linux and a build of torch for CUDA 13.")
    names = ("torch_cuda", "c10_cuda", "torch_python", "torch_cpu", "caffe2_nvrtc")
    libraries = [packages / f"torch/lib/lib{name}.so" for name in names]
    undefined = subprocess.check_output(["nm", "-D", "--undefined-only", *libraries], text=True)
    defined = re.findall(r"(?:^int |^void \*|MAKES\(|LAUNCHES\()(\w+)", SOURCE.read_text(), re.MULTILINE)
    others = {*_CUDA_CALL.findall(undefined), *_CALLS_OF_TRITON.split()} - set(defined)
    folder.mkdir(mode=0o700, exist_ok=True)
    (folder / "other_calls.h").write_text(
        "".join(f"SUCCEEDS({name})\n" for name in others if not _LEFT_TO_THE_REAL_LIBRARIES.search(name))
    )
    flags = ["-O1", "-w", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{folder}", f"-I{headers}"]
    flags.append(f"-I{packages}/triton/backends/nvidia/include")  # for the compiler's own headers
    subprocess.run(["gcc", *flags, SOURCE, "-o", folder / "libcuda.so.1"], check=True)


def environment():
    made_for = f"{sys.prefix} {metadata.version('torch')} {SOURCE.read_text()}"
    folder = Path(tempfile.gettempdir(), f"null-gpu-{hashlib.sha256(made_for.encode()).hexdigest()[:12]}")
    if not (folder / "libcuda.so.1").exists():
        build(folder)
    paths = [str(SOURCE.with_name("children")), str(SOURCE.parents[2])]
    return os.environ | {
        "NULL_GPU": "1",
        "PYTHONPATH": os.pathsep.join(filter(None, [*paths, os.environ.get("PYTHONPATH")])),
        "LD_PRELOAD": str(folder / "libcuda.so.1"),
        "TRITON_LIBCUDA_PATH": str(folder),
        # What is tuned here is tuned on nothing, and must never reach a real device.
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        "TRITON_CACHE_DIR": str(folder / "triton"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "JAX_PLATFORMS": "cpu",
        "OMP_NUM_THREADS": "1",
    }


if not null_gpu.is_present():
    os.execve(sys.executable, [sys.executable, "-m", "tests.null_gpu", *sys.argv[1:]], environment())

from tests.null_gpu import stand_ins  # noqa: E402

stand_ins.install()
sys.argv = sys.argv[1:]
runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
