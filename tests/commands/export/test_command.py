"""Where `egopipe export` writes, and what it builds first."""

import pytest
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from egopipe.models.pi05.export import openpi
from tests.support.exports import export, export_file, read
from tests.support.lerobot import write_lerobot


@pytest.fixture
def file(published):
    return published(ema=True)


@pytest.fixture
def out(file):
    return file.parent / "for openpi"


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def assert_refused(file, capsys, message, *options, status=2):
    before = contents(file.parent)
    export_file(file, "openpi", *options, status=status)
    assert message in capsys.readouterr().err
    assert contents(file.parent) == before


def test_a_folder_with_other_things_is_left_alone(file, out, capsys):
    out.mkdir()
    (out / ".notes").write_text("mine")
    assert_refused(file, capsys, "already holds other things, such as .notes")


def test_a_file_is_left_alone(file, out, capsys):
    out.write_text("mine")
    assert_refused(file, capsys, "is a file")
    assert_refused(file, capsys, "is a file, so", "--out", out / "inside")


def test_the_current_folder_is_not_swapped_away(file, out, capsys, monkeypatch):
    out.mkdir()
    monkeypatch.chdir(out)
    assert_refused(file, capsys, "Name a folder inside it", "--out=.")


def test_an_empty_folder_behind_a_link_is_filled_with_ordinary_files(file, out):
    (real := file.parent / "real").mkdir()
    out.symlink_to(real)
    export_file(file, "openpi")
    assert out.is_symlink()
    assert (real / "model.safetensors").stat().st_mode == (real / "config.json").stat().st_mode


def test_repeating_an_export_writes_nothing_and_any_other_is_refused(file, out, capsys, published):
    export_file(file, "openpi")
    written = (out / "model.safetensors").stat().st_mtime_ns
    export_file(file, "openpi")
    assert (out / "model.safetensors").stat().st_mtime_ns == written
    assert_refused(file, capsys, "differs in ema", "--no-ema")
    (out / "config.json").write_text("{}")
    assert_refused(file, capsys, "config.json was changed")
    assert_refused(published(ema=True, sampling_steps=4), capsys, "differs in checkpoint_sha256")
    (out / "egopipe_export.json").write_text("[]")
    assert_refused(file, capsys, "egopipe did not write it")


def test_a_full_disk_leaves_nothing_behind(file, capsys, monkeypatch):
    def fill_the_disk(*_):
        raise SafetensorError("No space left on device")

    monkeypatch.setattr("egopipe.models.exporting.save_file", fill_the_disk)
    assert_refused(file, capsys, "No space left on device", status=1)


def test_the_folder_appears_only_when_whole_and_never_over_a_newcomer(file, out, capsys, monkeypatch):
    write = openpi.OpenpiExport.write

    def write_while_another_arrives(subject, folder):
        notes = write(subject, folder)
        out.mkdir()
        (out / "theirs").touch()
        return notes

    monkeypatch.setattr(openpi.OpenpiExport, "write", write_while_another_arrives)
    export_file(file, "openpi", status=2)
    assert "Cannot put the export" in capsys.readouterr().err
    assert sorted(contents(file.parent)) == [out, out / "theirs", file]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ((), "either --run NAME or --checkpoint FILE"),
        (("--run=pi05", "--checkpoint=x"), "either --run NAME or --checkpoint FILE"),
        (("--checkpoint=x",), "apply to --run"),
        (("--run=pi05",), "model.size is tiny"),
        (("--run=hpt",), "has no hpt model"),
        (("--run=pi05", "--nonstandard", "--format=lerobot"), "gripper formula"),
        (("--run=pi05", "--nonstandard", "--set=datasets.aloha_pen.stats.per_step=true"), "step to step"),
        (("--run=pi05", "--nonstandard", "--set=datasets.aloha_pen.images.crop=[0,0,1,0.5]"), "images.crop"),
        (("--run=pi05", "--nonstandard", "--ema", "--set=runs.pi05.train.ema=null"), "no moving average"),
        (("--run=pi05", "--nonstandard", "--robot=aloha"), "Did you mean 'aloha_pen'"),
        (("--run=pi05", "--nonstandard", "--out", __file__), "is a file"),
    ],
)
def test_what_cannot_succeed_is_refused_before_any_training(options, message, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    export("--format=openpi", "--out=out", "--results=results", *options, status=2)
    assert message in capsys.readouterr().err
    assert not contents(tmp_path)


@pytest.mark.long
def test_a_stale_run_is_trained_first_and_its_export_starts_another(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = write_lerobot(tmp_path / "recordings")
    common = ["--run=pi05", "--dataset=own", f"--set=datasets.own.source={source}", "--nonstandard"]
    common += [f"--set=runs.pi05.train.{setting}" for setting in ("steps=2", "batch_size=2")]
    export(*common, "--format=lerobot", "--out=first", "--no-ema")
    trained = torch.load("results/pi05/model.ckpt", weights_only=True)["state_dict"][
        "expert.action_in.weight"
    ]
    assert torch.equal(load_file("first/model.safetensors")["model.action_in_proj.weight"], trained)
    assert read(tmp_path / "first/egopipe_export.json")["dataset"] == "own"

    from_first = ["model.weights=first", "model.tokenizer=bytes", "train.lr=1e-7", "train.seed=1"]
    export(*common, *(f"--set=runs.pi05.{each}" for each in from_first), "--format=openpi", "--out=second")
    barely_trained = load_file("second/model.safetensors")["action_in_proj.weight"]
    torch.testing.assert_close(barely_trained, trained, rtol=0, atol=1e-6)
