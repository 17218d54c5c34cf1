import pytest
import torch

from egopipe.base.errors import InputError
from egopipe.models.pi05.model import TOKENIZER_ASSET
from egopipe.models.pi05.prompt import prompt_ids, reachable_ids
from tests.support.pi05 import ALOHA, TASKS, random_batch, random_model, sentencepiece_model


@pytest.mark.parametrize(("bfloat16", "tolerance"), [(False, 1e-4), (True, 0.1)])
@torch.no_grad()
def test_the_lean_sampler_gives_the_plain_actions(bfloat16, tolerance):
    model = random_model(size="tiny", sampling_steps=4).eval()
    example = random_batch(model).example
    observation, noise = example.observation, example.draws["noise"]
    assert len(set(observation.context["lengths"].tolist())) > 1
    expected = model.sample_actions(observation, noise)
    if bfloat16:
        model.store_in_bfloat16()
    lean = model.lean_sampler()
    with torch.autocast("cpu", enabled=bfloat16):
        for sampler in lean, model.sample_actions:
            torch.testing.assert_close(sampler(observation, noise), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("assets", [{}, {TOKENIZER_ASSET: sentencepiece_model()}], ids=["bytes", "pieces"])
def test_no_state_reaches_a_token_that_does_not_train(assets):
    tokenizer = random_model(size="tiny", assets=assets).tokenizer
    states = torch.empty(300, 14).uniform_(-1.2, 1.2, generator=torch.Generator().manual_seed(0)).numpy()
    used = {token for task in TASKS for state in states for token in prompt_ids(tokenizer, task, state)}
    assert used <= reachable_ids(tokenizer, TASKS)


def test_a_token_that_does_not_train_is_an_error_and_not_another_row():
    model = random_model(size="tiny")
    model.train_token_rows(["wait"])
    with pytest.raises(InputError, match="fast_paths: false"):
        model.host_context(ALOHA.name, ["jump"], torch.zeros(1, 14).numpy(), {})
