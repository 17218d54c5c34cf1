import os
import sys

import pytest

from egopipe.cli import main
from egopipe.commands.doctor import installation as doctor


def problems(findings):
    return [finding.text for finding in findings if finding.is_problem]


def install(site, name, version="1.0", files=None, requires=()):
    """A wheel as pip leaves it. `files` gives each path's hash."""
    info = site / f"{name.replace('-', '_')}-{version}.dist-info"
    info.mkdir()
    headers = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {each}" for each in requires)]
    (info / "METADATA").write_text("\n".join(headers))
    files = files or {}
    (info / "RECORD").write_text("".join(f"{path},sha256={digest},1\n" for path, digest in files.items()))
    for path in files:
        (site / path).parent.mkdir(parents=True, exist_ok=True)
        (site / path).touch()


@pytest.fixture
def site(tmp_path, monkeypatch):
    """The only place where packages are installed."""
    standard_library = [
        path for path in sys.path if path.startswith(sys.base_prefix) and "-packages" not in path
    ]
    monkeypatch.setattr(sys, "path", [str(tmp_path), *standard_library])
    return tmp_path


def test_wheels_that_overwrite_each_others_libraries_are_named(site):
    cudnn, shared = "nvidia/cudnn/lib/libcudnn.so.9", {"nvidia/__init__.py": "a", "nvidia/libsame.so": "s"}
    install(site, "nvidia-cudnn-cu13", files={cudnn: "new"} | shared)
    install(site, "nvidia-cublas-cu12", files={"nvidia/cublas/lib/libcublas.so.12": "b"} | shared)
    assert [finding.text for finding in doctor.cuda_wheels()] == ["2 installed, for CUDA 12 and 13"]
    install(site, "nvidia_cudnn_cu12", files={cudnn: "old"})
    (problem,) = problems(doctor.cuda_wheels())
    assert problem.startswith(f"nvidia-cudnn-cu12 and nvidia-cudnn-cu13 both install {site / cudnn}")


def test_two_jax_plugins_clash(site):
    install(site, "jax-cuda12-plugin")
    assert not problems(doctor.cuda_wheels())
    install(site, "jax-cuda13-plugin")
    assert "plugins for CUDA 12 and 13" in problems(doctor.cuda_wheels())[0]


def test_missing_and_outdated_dependencies_are_problems(site):
    install(site, "egopipe", requires=["av>=15", "zarr>=3", "torch>=2.11", "wandb; extra == 'wandb'"])
    install(site, "zarr", "2.18")
    install(site, "torch", "2.12.0+cpu")
    assert problems(doctor.versions()) == [
        "av is not installed. Run: pip install 'av>=15'",
        "zarr 2.18 does not fit. Run: pip install 'zarr>=3'",
    ]


def test_broken_libraries_are_reported_and_the_checks_go_on(tmp_path, monkeypatch, capsys):
    (tmp_path / "torch.py").write_text("raise ImportError('libcudnn.so.9: cannot open shared object file')")
    (tmp_path / "jax.py").write_text("import os; os.kill(os.getpid(), 9)")
    (tmp_path / "av.py").write_text(
        "import types\ncodecs_available = ['h264', 'av1']\n"
        "Codec = lambda name, _: types.SimpleNamespace(name=name)"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(SystemExit) as ended:
        main(["doctor"])
    report = capsys.readouterr().out
    assert ended.value.code == 1
    assert "PROBLEM: Cannot use torch" in report and "ImportError: libcudnn.so.9" in report
    assert "PROBLEM: Cannot use JAX" in report and "signal 9" in report
    assert "  H.264 is decoded by h264" in report
    assert "PROBLEM: AV1 cannot be decoded" in report
    assert "PROBLEM: The generated sample" in report and "libx264" in report
    assert "  C++: no no-such-compiler" in report
    assert "CUDA wheels" in report


@pytest.mark.long
def test_this_installation_is_healthy(capsys):
    import torch

    with pytest.raises(SystemExit) as ended:
        main(["doctor"])
    report = capsys.readouterr().out
    assert ended.value.code == 0, report
    for expected in (
        f"torch {torch.__version__}, built for",
        "JAX uses",
        "AV1 is decoded",
        "No problems found.",
    ):
        assert expected in report
