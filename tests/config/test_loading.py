from pathlib import Path

import pytest

from egopipe import InputError
from egopipe.config.layers import Layer
from egopipe.config.loading import load_config
from egopipe.layout import packaged_project

WHOLE = """\
datasets:
  mine: {source: recordings}
runs:
  first:
    datasets: mine
    model: {name: hpt}
    train: &shared
      lr: 3e-4
"""


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load(*texts, assignments=(), encoding="utf-8"):
    files = [Path(f"{number}.yaml") for number in range(len(texts))]
    for file, text in zip(files, texts, strict=True):
        file.write_bytes(text.encode(encoding))
    return load_config(files, assignments).config


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it(encoding):
    config = load(WHOLE.replace("recordings", "données").replace("\n", "\r\n"), encoding=encoding)
    assert config.dataset("mine").source == "données"
    assert config.run("first").train.lr == 0.0003


def test_text_that_yaml_would_turn_into_something_else_stays_text():
    config = load("datasets: {2024: {source: 2026-01-01, task: no, episodes: {exclude: [010, 12:30, 7]}}}")
    dataset = config.dataset("2024")
    assert (dataset.source, dataset.task, dataset.episodes.exclude) == (
        "2026-01-01",
        "no",
        ("010", "12:30", "7"),
    )


def test_later_layers_win_key_by_key():
    later = "runs: {first: {train: {lr: 1e-2, steps: 5}}}"
    train = load(WHOLE, later, assignments=["runs.first.train.steps=7"]).run("first").train
    assert (train.lr, train.steps) == (0.01, 7)


def test_a_whole_config_stands_alone_and_a_part_lies_on_the_default():
    assert list(load(WHOLE).runs) == ["first"]
    partial = load("runs: {pi05: {train: {steps: 9}}}").run("pi05").train
    assert (partial.steps, partial.batch_size) == (9, 16)


def test_a_mix_is_replaced_whole_unless_one_weight_is_set():
    real = "datasets: {real: {source: x}}\n"
    assert load(real + "runs: {pi05: {datasets: {real: 1}}}").run("pi05").shares == {"real": 1}
    added = load(real, assignments=["runs.pi05.datasets.real=3"])
    assert added.run("pi05").shares == {"aloha_pen": 0.25, "real": 0.75}
    assert load(WHOLE, real, assignments=["runs.first.datasets.real=3"]).run("first").shares["mine"] == 0.25


def test_anchors_and_empty_headings():
    second = """
  second:
    datasets: [mine]
    model: {name: pi05}
    augment:
    train: {<<: *shared, seed: 1}
"""
    run = load(WHOLE + second + "abtests:\n").run("second")
    assert (run.train.lr, run.train.seed, run.augment.rotation) == (3e-4, 1, 5)


@pytest.mark.setting("runs.*.model.name")
def test_each_model_brings_its_own_defaults():
    config = load()
    lora = load(assignments=["runs.pi05.model.mode=lora"])
    assert [run.train.ema for run in (config.run("pi05"), config.run("hpt"), lora.run("pi05"))] == [
        0.99,
        None,
        None,
    ]
    assert config.run("hpt").train.betas == (0.9, 0.999)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "runs:\n  pi05:\n    train:\n      lr: 1\n      lr: 2\n",
            "0.yaml, line 5.*'lr'.*already set on line 4",
        ),
        ("runs:\n\tpi05: {}", "line 2.*spaces, not tabs"),
        ("dataset: {}", "0.yaml: dataset: .*Did you mean 'datasets'"),
        ("runs: {pi05: {train: {bacth_size: 1}}}", "runs.pi05.train.bacth_size: .*Did you mean 'batch_size'"),
        ("runs: {pi05: {lr: 1}}", "Did you mean 'train.lr'"),
        ("runs: {pi05: {model: {sise: tiny}}}", "runs.pi05.model.sise: .*Did you mean 'size'"),
        ("runs: {pi05: {model: {name: pi0.5}}}", "Did you mean 'pi05'"),
        ("runs: {pi50: {train: {lr: 1}}}", "Did you mean 'pi05'"),
        ("runs: {pi05: {datasets: {aloha: 1}}}", "runs.pi05.datasets: .*Did you mean 'aloha_pen'"),
        ("datasets: {aloha_pn: {holdout: 0.2}}", "Did you mean 'aloha_pen'"),
        ("runs: {pi05: {train: {lr: -1}}}", "train.lr:.*greater than 0, not -1"),
        ("runs: {pi05: {train: {lr: .nan}}}", "train.lr"),
        ("runs: {pi05: {train: {steps: true}}}", "steps: it should be a number"),
        ("runs: {pi05: {train: {compile: true}}}", "compile:.*`key: value`"),
        ("runs: {data: {datasets: aloha_pen, model: {name: hpt}}}", "cannot be called 'data'"),
        ("runs: !!python/object/apply:os.getcwd []", "line 1:.*constructor"),
        ("- a list", "is not a config"),
        ("runs:\n  pi05:\xa0\n    train: {lr: 1}\n", "no-break spaces"),
        ("abtests: {augs: {seeds: 1001}}", "abtests.augs.seeds:.*equal to 1000"),
        ("runs: {pi05: {train: {seed: 18446744073709551616}}}", "train.seed: it should be less than"),
    ],
)
def test_a_mistake_is_refused_with_its_place_and_remedy(text, message):
    with pytest.raises(InputError, match=message):
        load(text).run("pi05")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("train.lr", "'runs.pi05.train.lr' or 'runs.hpt.train.lr'"),
        ("lr", "'runs.pi05.train.lr' or 'runs.hpt.train.lr'"),
        ("runs.train.lr", "'runs.pi05.train.lr' or 'runs.hpt.train.lr'"),
        ("hpt.train.lr", "'runs.hpt.train.lr'"),
        ("horizon", "'datasets.aloha_pen.actions.horizon'"),
    ],
)
def test_a_key_without_its_start_is_completed(typed, meant):
    with pytest.raises(InputError, match=f"Did you mean {meant}\\?$"):
        load(assignments=[f"{typed}=1e-4"])


def test_an_assignment_needs_a_value():
    with pytest.raises(InputError, match=r"dotted\.key=value"):
        load(assignments=["runs.pi05.train.lr"])


@pytest.mark.setting("results")
def test_results_moves_every_output():
    assert load_config([], ["results=/scratch/out"]).layout.run("pi05") == Path("/scratch/out/pi05")


def test_the_full_config_takes_nothing_from_the_default():
    config = load_config([packaged_project() / "config/full.yaml"]).config
    assert config.dataset("aloha_pen").source.startswith("hf://")
    assert [config.run(name).model.size for name in config.runs] == ["base", "default"]


def test_the_full_config_has_the_values_of_openpi_s_pen_uncap_recipe():
    config = load_config([packaged_project() / "config/full.yaml"]).config
    run = config.run("pi05")
    train = {"steps": 20_000, "batch_size": 64, "seed": 42, "ema": 0.99, "clip": 1, "weight_decay": 1e-10}
    train |= {"lr": 2.5e-5, "warmup_steps": 1000, "decay_steps": 30_000, "final_lr_share": 0.1}
    augment = {"jitter_share": 0.5, "brightness": 0.3, "contrast": 0.4, "saturation": 0, "hue": 0.1}
    assert run.train.model_dump(include=set(train)) == train
    assert run.augment.model_dump(include=set(augment)) == augment
    assert (run.augment.rotation, config.dataset("aloha_pen").holdout) == (5, 0)


def test_the_push_t_config_hides_the_blocks_pose_from_the_policy():
    config = load_config([packaged_project() / "config/pusht.yaml"]).config
    assert {"pusht", "pusht_improved", "pusht_hpt", "pusht_pi05"} <= set(config.runs)
    assert {config.dataset(name).state for name in config.datasets} == {("state[0:2]",)}


def test_a_snapshot_gives_back_any_text(tmp_path):
    task = "a\x85b\x7f\u2028 \U0001f916 \ufeff"
    given = [Layer("test", {"results": str(tmp_path), "datasets": {"aloha_pen": {"task": task}}})]
    assert load_config([load_config(given).snapshot()]).config.dataset("aloha_pen").task == task
