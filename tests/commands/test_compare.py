"""`egopipe compare` on each kind of evidence, and the calibration of its verdicts."""

import json
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats

from egopipe import load_policy, open_store
from egopipe.base.errors import InputError
from egopipe.base.hashes import FileDigests
from egopipe.commands.compare.evidence import Measured, read_candidates
from egopipe.commands.compare.run import verdicts
from egopipe.commands.compare.simulator import shared_settings
from egopipe.commands.serve.responder import Responder
from egopipe.policy.inference import policy_of
from egopipe.policy.model_file import model_id, open_model, read_model_file, write_model_file
from egopipe.stages.compare.abtest.closed_loop import compare_starts
from tests.support.browsing import MARKUP, assert_sound, texts
from tests.support.lerobot import edit_tables, write_lerobot
from tests.support.projects import SMALL, Project
from tests.support.rollouts import TOY, add_toy_env, plain_toy_episodes, write_toy_model


def toy_model(path, seed, **provenance):
    """Write a model whose weights and identity follow from `seed`."""
    content = read_model_file(write_toy_model(path))
    generator = torch.Generator().manual_seed(seed)
    weights = {
        key: each + 0.01 * torch.randn(each.shape, generator=generator) if each.is_floating_point() else each
        for key, each in content.state_dict.items()
    }
    content = replace(
        content, state_dict=weights, provenance={**content.provenance, "step": seed, **provenance}
    )
    write_model_file(path, content)
    return model_id(content)


@pytest.fixture
def home(tmp_path):
    """A folder that is no project, with three models."""
    home = Project(tmp_path)
    home.ids = [toy_model(tmp_path / f"{name}.ckpt", seed) for seed, name in enumerate("xyz")]
    return home


def compared(project, *arguments):
    printed = project.say("compare", *arguments, "--out", "out", "--threads", 1)
    result = json.loads((project.root / "out/compare.json").read_bytes())
    assert result["summary"] in printed
    return result


def refusal(project, *arguments):
    printed = project.say("compare", *arguments, "--out", "out", status=2)
    assert not (project.root / "out/compare.json").exists()
    return printed


@pytest.mark.parametrize(("wins", "losses"), [(0.1, 0.1), (0.25, 0.05), (0.02, 0.0), (0.5, 0.5)])
def test_the_interval_of_paired_successes_covers_the_truth(wins, losses):
    """Sums over all outcomes of 20 episodes, so nothing is sampled."""
    covered = alarms = 0
    for won, lost in product(range(21), repeat=2):
        if (
            won + lost <= 20
            and (
                chance := stats.multinomial.pmf(
                    [won, lost, 20 - won - lost], 20, [wins, losses, 1 - wins - losses]
                )
            )
            > 1e-5
        ):
            a, b = [0] * won + [1] * (20 - won), [1] * won + [0] * lost + [1] * (20 - won - lost)
            found = compare_starts(a, b, 0.05, is_rate=True)
            covered += chance * (found.difference.low <= wins - losses <= found.difference.high)
            alarms += chance * (found.verdict == "worse" or (found.verdict == "better" and wins == losses))
    assert covered > 0.945 and alarms < 0.05


@pytest.mark.parametrize(
    ("won", "lost", "both", "verdict"),
    [
        (5, 0, 0, "inconclusive"),
        (6, 0, 0, "better"),
        (4, 20, 76, "worse"),
        (3, 3, 494, "equivalent"),
        (1, 0, 0, "inconclusive"),
    ],
)
def test_verdicts_on_paired_successes(won, lost, both, verdict):
    a, b = [0] * won + [1] * (lost + both), [1] * won + [0] * lost + [1] * both
    assert compare_starts(a, b, 0.05, is_rate=True).verdict == verdict


def test_the_luckiest_of_many_equal_models_is_not_called_better():
    random, alarms = np.random.default_rng(0), 0
    for scores in random.normal(size=(100, 5, 200)):

        def compare(a, b, confidence, scores=scores):
            found = compare_starts(scores[a], scores[b], 1e-6, False, confidence)
            return {"verdict": found.verdict, "difference": None}

        result = verdicts(
            "abcde", Measured("score", "", [{"value": own.mean()} for own in scores], compare, "")
        )
        alarms += any(pair["verdict"] != "inconclusive" for pair in result["pairs"])
    assert alarms <= 7  # about 30 without the correction


def trials(ids, *counts):
    """Return a file of trials with these successes and failures of each model. All have the default arm."""
    rows = [
        f"a,{success},{id_},0"
        for id_, own in zip(ids, counts, strict=False)
        for success, count in zip("10", own, strict=True)
        for _ in range(count)
    ]
    return "\n".join(["arm,success,model,takeovers", *rows, ""])


def test_trials_are_matched_to_the_files_in_any_order(home):
    (home.root / "robot").mkdir()
    helped = f"a,1,{home.ids[1]},2\n"
    (home.root / "robot/trials.csv").write_text(trials(home.ids, (56, 14), (48, 31), (30, 0)) + helped)
    result = compared(home, "y.ckpt", "x.ckpt", "--trials", "robot")
    assert [(each["value"], each["count"]) for each in result["models"]] == [(48 / 80, 80), (56 / 70, 70)]
    # Newcombe (1998), "Interval estimation for the difference between independent proportions", example (a).
    assert result["difference"] == pytest.approx({"mean": 0.2, "low": 0.0524, "high": 0.3339}, abs=1e-4)
    assert (result["verdict"], result["best"], len(result["warnings"])) == ("better", "b", 2)
    assert compared(home, "x.ckpt", "y.ckpt", "--trials", "robot")["verdict"] == "worse"

    result = compared(home, "y.ckpt", "x.ckpt", "z.ckpt", "--trials", "robot")
    assert (result["challenger"], result["verdict"], result["ranking"]) == ("c", "better", ["c", "b", "a"])
    assert result["pairs"][0]["difference"]["low"] < 0.0524 - 0.01


def test_trials_without_a_model_go_by_their_arm(home):
    (file := home.root / "notes.csv").write_text("Arm;Success\nA;yes\nB;no\nB;yes\n")
    assert [each["value"] for each in compared(home, "x.ckpt", "y.ckpt", "--trials", file)["models"]] == [
        1,
        0.5,
    ]
    file.write_text(f"arm,success,model\na,1,{home.ids[0]}\nb,1,{home.ids[1]}\nb,0\n")
    assert [each["value"] for each in compared(home, "y.ckpt", "x.ckpt", "--trials", file)["models"]] == [
        0.5,
        1,
    ]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("x.ckpt", ["2 to 26"]),
        ("x.ckpt w.ckpt", ["w.ckpt"]),
        ("x.ckpt y.ckpt", ["x.ckpt", "--dataset", "--env", "--trials"]),
        ("x.ckpt y.ckpt --episodes 5", ["no simulator", "--env"]),
        ("x.ckpt y.ckpt --env pusht --trials t.csv", ["--env and --trials"]),
        ("x.ckpt y.ckpt --trials u.csv", ["u.csv"]),
        ("x.ckpt y.ckpt --trials t.csv", ["Line 3", "'c'", "a, b"]),
        ("x.ckpt y.ckpt z.ckpt --trials t.csv", ["no trial of y.ckpt", "b in `arm`"]),
    ],
)
def test_mistakes_are_named(home, arguments, words):
    (home.root / "t.csv").write_text("arm,success\na,1\nc,0\n")
    printed = refusal(home, *arguments.split())
    assert all(word in printed for word in words), printed


def test_the_server_announces_the_id_that_trials_are_matched_by(home):
    trained = open_model(home.root / "y.ckpt")
    assert Responder(trained, policy_of(trained, "cpu", 0)).metadata["model_id"] == home.ids[1] != home.ids[0]


@pytest.fixture
def settings(tmp_path):
    """Returns the section that is played by models with these provenances."""

    def of(*provenances, env=None, robot=None, sets=("delay=1",)):
        files = [tmp_path / f"{number}.ckpt" for number in range(len(provenances))]
        for file, own in zip(files, provenances, strict=True):
            toy_model(file, 0, **own)
        return shared_settings(read_candidates(files, FileDigests()), {"env": env, "robot": robot}, sets)

    return of


def trained_on(**sources):
    return {"datasets": {name: {"settings": {"source": source}} for name, source in sources.items()}}


def test_the_files_choose_one_simulator_for_all(settings):
    pusht = {"rollout": {"env": "pusht", "episodes": 7, "seed": 5, "delay": 3}}
    found = settings({}, pusht)
    assert (found.env, found.episodes, found.seed, found.delay) == ("pusht", 7, 900_000, 1)
    reach, every = trained_on(arm="sim:metaworld?tasks=reach"), trained_on(arm="sim:metaworld")
    assert settings(every, reach).tasks == settings(pusht, reach, env="metaworld").tasks == ("reach",)
    with pytest.raises(InputError, match=r"pusht, metaworld.*--env"):
        settings(pusht, reach)
    with pytest.raises(InputError, match="no simulator"):  # a file does not get to import a module
        settings({}, {"rollout": {"env": "toy_env:Swirl-v0"}})


def test_models_see_the_rendering_that_they_were_trained_on(settings, capsys):
    fast, stock = trained_on(arm="sim:metaworld"), trained_on(arm="sim:metaworld?rendering=stock")
    recorded = trained_on(arm="lerobot/metaworld_mt50")
    assert settings(fast, fast).options == {}
    assert settings(stock, stock).options == {"rendering": "stock"}
    assert settings(trained_on(arm="sim:metaworld?rendering=fast"), fast).options == {"rendering": "fast"}
    assert settings(recorded, recorded, env="metaworld").options == {"rendering": "stock"}
    assert not capsys.readouterr().err
    assert settings(recorded, fast).options == {"rendering": "stock"}  # or each would see its own
    said = " ".join(capsys.readouterr().err.split())
    assert "1.ckpt" in said and "0.ckpt" not in said and "options.rendering" in said
    assert settings(recorded, fast, sets=["options.rendering=fast"]).options == {"rendering": "fast"}
    assert not capsys.readouterr().err


def test_models_play_all_the_tasks_that_they_share(settings, tmp_path):
    push, hammer, reach = (f"sim:metaworld?tasks={task}" for task in ("push", "hammer", "reach"))
    (name,) = read_model_file(write_toy_model(tmp_path / "toy.ckpt")).robot_names
    listed = trained_on(**{name: [push, hammer]})
    with_people = trained_on(**{name: [hammer, push], "people": f"{reach}&by=people"})
    assert set(settings(listed, listed).tasks) == {"push", "hammer"}
    assert set(settings(with_people, with_people, robot=name).tasks) == {"push", "hammer", "reach"}
    assert set(settings(with_people, listed, robot=name).tasks) == {"push", "hammer"}
    with pytest.raises(InputError, match=r"none in common.*tasks="):
        settings(listed, trained_on(arm=reach))
    assert settings(listed, trained_on(arm=reach), sets=["tasks=[reach]"]).tasks == ("reach",)


@pytest.mark.slow
def test_in_a_simulator(home):
    add_toy_env(home.root)
    sets = [f"--set={key}={json.dumps(TOY[key])}" for key in ("state", "execute", "batch")]
    flags = ["--env", TOY["env"], "--episodes", 5, "--seed", 40, *sets]
    result = compared(home, "x.ckpt", "y.ckpt", *flags)
    plain = [
        np.mean(
            [
                each["success"]
                for each in plain_toy_episodes(lambda seed, file=file: load_policy(file, seed=seed))
            ]
        )
        for file in (home.root / "x.ckpt", home.root / "y.ckpt")
    ]
    assert [each["value"] for each in result["models"]] == plain and result["evidence"] == "simulator"
    assert result["difference"]["mean"] == pytest.approx(plain[1] - plain[0])
    assert all((home.root / "out" / each["page"]).is_file() for each in result["models"])

    played = home.say("compare", "y.ckpt", "x.ckpt", "x.ckpt", "--out", "out", *flags)
    assert "rollout x.ckpt" not in played and "rollout y.ckpt" not in played and "+0.0 points" in played


@pytest.mark.long
def test_on_recordings_that_no_model_has_seen(tmp_path):
    project = Project.create(tmp_path / "project")
    write_lerobot(project.root / "many", [9] * 8)
    for name, held_out, steps in (("short", "0-3", 1), ("long", "1-5", 60)):
        project.edit(
            f"datasets.{name}",
            {"source": "many", "actions": {"horizon": 4}, "episodes": {"holdout": [held_out]}},
        )
        project.edit(f"runs.{name}", SMALL | {"datasets": name, "train": SMALL["train"] | {"steps": steps}})
        project.say("train", "--run", name)
    files = [project.root / f"results/{name}/model.ckpt" for name in ("short", "long")]
    project.say(
        "train",
        "--run",
        "long",
        "--set",
        "train.steps=1",
        "--set",
        "rollout={env: pusht, execute: 2}",
        "--results",
        "other",
    )
    recorded = read_candidates([files[0], project.root / "other/long/model.ckpt"], FileDigests())
    assert shared_settings(recorded, {"env": None, "robot": None}, []).execute == 2
    trained = project.finished_work()

    result = compared(project, *files)
    assert (result["evidence"], result["details"]["episodes"]) == ("recordings", ["1", "2", "3"])
    project.say("evaluate", "--checkpoint", files[0], "--dataset", "short", "--out", "alone")
    alone = json.loads((project.root / "alone/eval.json").read_bytes())["datasets"]["short"]
    a, b = (each["per_episode"] for each in result["models"])
    assert a == pytest.approx(alone["errors"]["policy"]["per_episode"][1:], rel=1e-4)
    ratio = result["pairs"][0]["ratio"]
    assert [ratio["low"], ratio["high"]] == pytest.approx(
        np.exp(stats.ttest_rel(np.log(b), np.log(a)).confidence_interval())
    )
    assert trained.items() <= project.finished_work().items()

    (elsewhere := Project(tmp_path / "elsewhere")).root.mkdir()
    assert compared(elsewhere, *files)["pairs"] == result["pairs"]
    assert open_store(elsewhere.root / "out/recordings/data/short").episodes
    assert [each.name for each in elsewhere.root.iterdir()] == ["out"]
    new = write_lerobot(tmp_path / "new", {20: 9, 21: 9, 22: 9, 23: 9})
    edit_tables(
        new,
        lambda table: table.update(
            intervention=[None if each < 23 else False for each in table["episode_index"]]
        ),
    )
    assert compared(elsewhere, *files, "--source", new)["details"]["episodes"] == ["20", "21", "22"]

    (elsewhere.root / "out/compare.json").unlink()
    assert "Every episode" in refusal(elsewhere, *files, "--source", write_lerobot(tmp_path / "seen", {7: 9}))
    (project.root / "many").rename(tmp_path / "moved")
    assert "--source" in refusal(elsewhere, *files)


@pytest.mark.long
def test_the_page(home, browser):
    name = f"{MARKUP.replace('/', '')}.ckpt"
    (home.root / "z.ckpt").rename(home.root / name)
    (home.root / "t.csv").write_text(trials(home.ids, (20, 20), (24, 16), (38, 2)))
    result = compared(home, "x.ckpt", "y.ckpt", name, "--trials", "t.csv")
    browser.get(Path(home.root / "out/compare.html").as_uri())
    assert texts(browser, ".finding.good") == [result["summary"]] and name in result["summary"]
    assert result["best"] == "c"
    assert_sound(browser)
