"""`egopipe runs`."""

import json
import re
from datetime import UTC, datetime

import pytest

from tests.support.training import stop, train

pytestmark = pytest.mark.usefixtures("no_report")


def listed(project, *options):
    return json.loads(project.say("runs", "--json", *options))


def test_every_training_is_listed_with_its_results_and_what_sets_it_apart(small, mishaps):
    started = datetime.now(UTC).replace(microsecond=0)
    _, earlier = train(small, "train.lr=0.001", run="small")
    small.say("evaluate", "--run=small", "--set=runs.small.train.lr=0.001")
    error = json.loads((small.root / "results/small/eval.json").read_text())["datasets"]["coded"]["errors"]
    train(small, run="small")
    mishaps[3] = stop
    train(small, "train.lr=0.002", run="small", status=1)
    train(small, "train.lr=1e30", run="small", status=1)

    by_rate = {each["differences"]["train.lr"]: each for each in listed(small, "--run=small")}
    assert {rate: each["state"] for rate, each in by_rate.items()} == {
        0.001: "history",
        0.006: "published",
        0.002: "stopped",
        1e30: "diverged",
    }
    assert all(each["differences"].keys() == {"train.lr"} for each in by_rate.values())
    assert (by_rate[0.002]["step"], by_rate[0.002]["steps"], by_rate[0.002]["model"]) == (3, 10, None)
    assert by_rate[1e30]["heldout_loss"] is None
    first = by_rate[0.001]
    assert (first["heldout_loss"], first["action_error"]) == (
        earlier["heldout_loss"][10],
        error["policy"]["mean"],
    )
    assert by_rate[0.006]["action_error"] is None
    assert started <= datetime.fromisoformat(first["date"]) <= datetime.now(UTC)
    assert first["bytes"] == sum(
        file.stat().st_size for file in (small.root / first["folder"]).rglob("*") if file.is_file()
    )

    table = small.say("runs")
    assert re.search(r"^small .* stopped .* 3/10 .*compact on coded, train.lr=0.002$", table, re.MULTILINE)
    assert re.search(r"^pi05 .* published .* pi05 on coded$", table, re.MULTILINE)


def test_a_training_that_is_under_way_is_running(small, mishaps):
    seen = []
    mishaps[5] = lambda _: seen.extend(listed(small, "--run=small"))
    train(small, "train.save_every=2", run="small")
    assert [(each["state"], each["step"]) for each in seen] == [("running", 4)]


def test_a_run_that_left_the_config_is_still_found_and_a_misspelt_one_is_named(small):
    train(small, run="small")
    small.edit("runs", {})
    assert sorted(each["run"] for each in listed(small)) == ["pi05", "small"]
    assert "small" in small.say("runs", "--run=smal", status=2).split("'smal'")[1]
    assert "Nothing was trained" in small.say("runs", "--results=empty")


def test_a_damaged_record_hides_no_other_training(small):
    train(small, run="small")
    for name in ("training.json", "metrics.csv"):
        next(small.root.glob(f"results/small/history/*/{name}")).write_bytes(b"\xff{")
    assert [each["state"] for each in listed(small)] == ["published", "published"]
