"""egopipe's lean pi0.5 against transformers' plain one, which computes all that egopipe leaves out."""

import pytest
import torch

from egopipe.models.pi05.weights import load_weights
from tests.support.pi05 import (
    ALOHA,
    gradients,
    random_batch,
    random_model,
    random_published_tensors,
    relative_error,
    write_weights,
)

TOLERANCE = 1e-5
MIXED = {"cam_high": [1, 0, 0], "cam_left_wrist": [0, 1, 0], "cam_right_wrist": [1, 1, 0]}
# Which samples have each camera, and whether the peer keeps masked tokens for the absent ones.
CASES = {
    "all cameras": (None, False),
    "one camera masked": ({"cam_high": [1, 1, 1], "cam_right_wrist": [1, 1, 1]}, True),
    "cameras dropped per sample": (MIXED, False),
    "cameras masked per sample": (MIXED, True),
}


@pytest.fixture(scope="module")
def transformers_pi05():
    pytest.importorskip("transformers")
    from tests.support import pi05_peer

    return pi05_peer


@pytest.fixture(scope="module", params=["tiny", pytest.param("small", marks=pytest.mark.long)])
def models(request, tmp_path_factory, transformers_pi05):
    """Both read one file, in which even the tensors that egopipe skips are random."""
    folder = tmp_path_factory.mktemp("weights")
    model = random_model(size=request.param, weights=str(folder), tokenizer="bytes")
    write_weights(folder, random_published_tensors(model))
    load_weights(model.settings, model)
    return model, transformers_pi05.load_peer(model, folder, ALOHA.horizon)


@pytest.fixture(params=CASES)
def inputs(request, models, transformers_pi05):
    present, keep_gaps = CASES[request.param]
    batch = random_batch(models[0], present=present)
    observation = transformers_pi05.peer_observation(models[0], batch, ALOHA.cameras, 200, keep_gaps)
    return batch, observation, transformers_pi05.peer_answer(batch.example)


def test_losses_and_gradients_agree(models, inputs):
    model, peer = models
    batch, observation, answer = inputs
    peer.zero_grad()
    output = peer(**observation, **answer)
    output.loss.backward()

    expected_losses = (output.logits - (answer["noise"] - answer["actions"])).square().mean(dim=(1, 2))
    torch.testing.assert_close(batch.losses(model), expected_losses, rtol=TOLERANCE, atol=0)

    # Random tensors are told apart by their first values, with no need for egopipe's own table of names.
    def identity(parameter):
        return tuple(parameter.flatten()[:3].tolist())

    expected = {identity(each): each.grad for each in peer.parameters() if each.grad is not None}
    found = gradients(model, batch)
    assert len(found) == len(expected) == len(list(model.parameters()))
    for name, gradient in found.items():
        if name.endswith("key.bias"):  # shifts all of a query's logits alike, so its gradient is rounding
            assert gradient.norm() < TOLERANCE * found[name.replace("key", "query")].norm()
        else:
            assert relative_error(gradient, expected[identity(model.get_parameter(name))]) < TOLERANCE, name


def test_sampled_actions_agree(models, inputs):
    model, peer = models
    batch, observation, answer = inputs
    expected = peer.sample_actions(**observation, noise=answer["noise"])[:, :, : ALOHA.action_dim]
    assert relative_error(batch.actions(model), expected) < TOLERANCE
