"""`compact` with a text encoder takes a new prompt for the nearest of its tasks."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from egopipe import InputError, load_policy
from egopipe.models import prompts
from egopipe.models.compact.entailment import Entailment
from egopipe.models.compact.settings import CompactSettings
from egopipe.models.compact.tasks import Tasks
from tests.support.models import make_robot, random_noise, random_observation, write_model

MEANINGS = {"lift": 0, "raise": 0, "drop": 1, "pen": 2, "pencil": 2, "cup": 3, "sing": 4}
MEANINGS |= {"lower": 0, "it": 4}  # as real encoders do, this one takes a word for its opposite
OPPOSITES = [{"lift", "lower"}, {"raise", "lower"}]


def write(folder, tasks, encoder):
    robot = make_robot(tasks=sorted(tasks), cameras={"top": (16, 16)})
    assets = CompactSettings(text_encoder=encoder).pretrained_parts().fetch_assets(robot.tasks)
    return write_model(folder / "model.ckpt", [robot], name="compact", assets=assets, text_encoder=encoder)


def act(policy, prompt):
    observation = random_observation(policy.robot) | {"prompt": prompt}
    return policy.infer(observation, random_noise(policy.noise_shape))["actions"]


def judge(prompt, tasks):
    """Find a contradiction in opposite words, and entailment in words of the same meanings otherwise."""
    words = set(prompt.split())
    contradicts = torch.tensor(
        [any(pair <= words | set(task.split()) for pair in OPPOSITES) for task in tasks]
    )
    alike = torch.tensor([meanings(task) == meanings(prompt) for task in tasks])
    return (alike & ~contradicts).float().expand(2, -1), contradicts.float().expand(2, -1)


def meanings(prompt):
    return [MEANINGS[word] for word in prompt.split()]


@pytest.fixture
def file(tmp_path, monkeypatch):
    """A model whose encoder gives words of one meaning the same vector. HPT's tests cover real encoders."""

    def encode(prompt):
        return torch.eye(5)[meanings(prompt)]

    real = prompts._TextEncoder
    monkeypatch.setattr(prompts, "_TextEncoder", lambda source: encode)
    monkeypatch.setattr("egopipe.models.compact.tasks.Entailment", lambda source: judge)
    path = write(tmp_path, ["lift pen", "drop pen", "lift cup"], "owner/encoder")
    return SimpleNamespace(path=path, real_encoder=real)


@pytest.mark.setting("runs.*.model.text_encoder")
def test_a_rewording_acts_as_its_task_and_says_so(file, capsys):
    policy = load_policy(file.path)
    np.testing.assert_array_equal(act(policy, "raise pencil"), act(policy, "lift pen"))
    assert not np.allclose(act(policy, "drop pencil"), act(policy, "lift pen"))
    assert "'drop pen'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("prompt", "reason"),
    [("sing", "resembles none"), ("lower cup", "contradict.*'lift cup'"), ("lift it", "'lift .*' or 'lift ")],
)
def test_a_prompt_that_is_unlike_opposite_or_ambiguous_is_refused(file, prompt, reason):
    with pytest.raises(InputError, match=reason):
        act(load_policy(file.path), prompt)


def test_opposites_are_told_apart_and_wordings_of_one_task_are_no_tie(file, tmp_path):
    (tmp_path / "other").mkdir()
    policy = load_policy(write(tmp_path / "other", ["lift pen", "lift pencil", "lower pen"], "owner/encoder"))
    np.testing.assert_array_equal(act(policy, "lower pencil"), act(policy, "lower pen"))
    raised = act(policy, "raise pen")
    assert any(np.array_equal(raised, act(policy, task)) for task in ("lift pen", "lift pencil"))
    assert not np.allclose(raised, act(policy, "lower pen"))


@pytest.mark.setting("runs.*.model.entailment_model")
def test_the_entailment_model_is_read_by_its_labels(file, tmp_path, monkeypatch, capfd):
    import transformers

    def tasks_with(labels):
        """Save a classifier that always gives its last label."""
        sizes = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
        config = transformers.BertConfig(vocab_size=6, id2label=dict(enumerate(labels)), **sizes)
        classifier, folder = transformers.BertForSequenceClassification(config), tmp_path / labels[-1]
        classifier.classifier.bias.data[-1] = 20
        classifier.save_pretrained(folder)
        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "pen"]
        transformers.BertTokenizer({word: n for n, word in enumerate(words)}).save_pretrained(folder)
        settings = CompactSettings(text_encoder="owner/encoder", entailment_model=str(folder))
        tasks = Tasks(settings, settings.pretrained_parts().fetch_assets(["drop cup", "lift pen"]))
        tasks.allow_rewordings()
        return tasks

    monkeypatch.setattr("egopipe.models.compact.tasks.Entailment", Entailment)
    assert tasks_with(["CONTRADICTION", "neutral", "ENTAILMENT"]).row("raise pen") == 1
    with pytest.raises(InputError, match="contradict"):
        tasks_with(["entailment", "neutral", "contradiction"]).row("raise pen")
    with pytest.raises(InputError, match=r"model\.entailment_model.*natural language inference"):
        tasks_with(["negative", "positive"]).row("raise pen")
    assert "Loading weights" not in capfd.readouterr().err


def test_fetch_gets_the_entailment_model_with_the_encoder(file, tmp_path, monkeypatch):
    loaded = []
    monkeypatch.setattr("egopipe.models.compact.entailment.Entailment", loaded.append)
    for encoder, names in (None, []), (str(tmp_path), ["owner/judge"]):
        parts = CompactSettings(text_encoder=encoder, entailment_model="owner/judge").pretrained_parts()
        parts.download()
        assert parts.hub_names() == loaded == names


def test_without_the_extra_only_a_new_prompt_is_refused(file, monkeypatch):
    expected = act(load_policy(file.path), "lift cup")
    monkeypatch.setattr(prompts, "_TextEncoder", file.real_encoder)
    monkeypatch.setitem(sys.modules, "transformers", None)
    policy = load_policy(file.path)
    np.testing.assert_array_equal(act(policy, "lift cup"), expected)
    with pytest.raises(InputError, match=r"egopipe\[text\]"):
        act(policy, "raise cup")
