"""The warning for prompts that say nothing."""

from types import SimpleNamespace

import pytest

from egopipe.base.errors import InputError
from egopipe.models.compact.settings import CompactSettings
from egopipe.models.hpt.settings import HptSettings
from egopipe.models.pi05.settings import Pi05Settings
from egopipe.stages.train.checks import warn_of_empty_prompts


@pytest.mark.parametrize(
    ("model", "tasks", "words"),
    [
        (
            Pi05Settings(),
            [["fold"], [], ["fold", " "]],
            "2 of 3 episodes of arm, such as 1, have an empty task",
        ),
        (Pi05Settings(), [["fold"], ["debug the robot"]], None),
        (HptSettings(text_encoder="lab/text"), [["debug"]], "EgoVerse's placeholder"),
        (HptSettings(), [[]], None),
        (CompactSettings(), [[], [""]], None),
        (CompactSettings(), [["fold"], []], "datasets.arm.task"),
    ],
)
def test_only_a_model_that_would_be_misled_is_warned(capsys, model, tasks, words):
    episodes = [SimpleNamespace(id=str(number), tasks=each) for number, each in enumerate(tasks)]
    warn_of_empty_prompts(model, {"arm": episodes})
    printed = capsys.readouterr().err
    assert words in printed if words else printed == ""


def test_a_training_warns_before_it_begins(project, monkeypatch):
    def refuse(*_):
        raise InputError("Not trained.")

    monkeypatch.setattr("egopipe.stages.train.run.run_training", refuse)
    printed = project.say(
        "train", "--run=pi05", "--set=datasets.coded.task=debug", status=InputError.exit_status
    )
    assert "have the task 'debug'" in printed
