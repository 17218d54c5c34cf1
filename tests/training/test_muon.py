"""Muon beside torch's own, and in the trainer."""

import copy

import pytest
import torch

from egopipe.training.initial_model import randomize_zero_layers
from egopipe.training.muon import Muon, orthogonalized
from egopipe.training.world import World
from tests.support.training import largest_difference, make_trainer


def test_updates_equal_those_of_torchs_muon():
    torch.manual_seed(0)
    shapes = {"wide": (8, 24), "twin": (8, 24), "tall": (24, 8), "convolution": (8, 3, 2, 2)}
    start = {name: torch.randn(shape) for name, shape in shapes.items()}
    ours = {name: torch.nn.Parameter(weight.clone()) for name, weight in start.items()}
    theirs = {name: torch.nn.Parameter(weight.flatten(1).clone()) for name, weight in start.items()}
    muon = Muon(ours, 0.3, torch.float32, World(torch.device("cpu")))
    reference = torch.optim.Muon(theirs.values(), 0.1, weight_decay=0.3, adjust_lr_fn="match_rms_adamw")
    for _ in range(4):
        for name, weight in ours.items():
            weight.grad = torch.randn_like(weight)
            theirs[name].grad = weight.grad.flatten(1).clone()
        muon.step(0.1)
        reference.step()
    for name, weight in ours.items():
        # torch iterates in bfloat16. Without momentum or decay the difference is over 0.03.
        torch.testing.assert_close(weight.flatten(1), theirs[name], atol=5e-3, rtol=0)


@pytest.mark.parametrize("shape", [(12, 30), (30, 12)])
def test_two_iterations_come_close_to_the_nearest_orthogonal_matrix(shape):
    matrices = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    # In the basis of the singular vectors, the nearest orthogonal matrix is the identity.
    found = left.mT @ orthogonalized(1e3 * matrices, 2) @ right.mT
    values = found.diagonal(dim1=1, dim2=2)
    torch.testing.assert_close(found, values.diag_embed())
    assert values.min() > 0.65 and values.max() < 1.25
    assert not orthogonalized(torch.zeros(1, *shape), 2).any()


@pytest.mark.setting("runs.*.train.muon_iterations")
def test_more_iterations_lift_more_singular_values(project):
    lifted = []
    for iterations in 1, 5:
        trainer = make_trainer(project, "train.optimizer=muon", f"train.muon_iterations={iterations}")
        randomize_zero_layers(trainer.model)  # or no gradient reaches the weight
        weight = trainer.model.get_parameter("prefix.blocks.0.mlp.up.weight")
        before = weight.detach().clone()
        trainer.step(0, *trainer.inputs(0, 1))
        values = torch.linalg.svdvals(weight.detach() - before)
        lifted.append(int((values > values[0] / 2).sum()))
    assert lifted[1] > 2 * lifted[0]


@pytest.mark.setting("runs.*.train.optimizer")
@pytest.mark.parametrize(
    ("run", "inner", "outer"),
    [
        ("pi05", "expert.blocks.0.mlp.up.weight", "expert.action_out.weight"),
        ("hpt", "heads.0.blocks.0.self_output.weight", "heads.0.action_out.weight"),
    ],
)
def test_inner_matrices_get_orthogonal_updates_and_the_others_adamws(project, run, inner, outer):
    updates = {}
    for optimizer in "adamw", "muon":
        trainer = make_trainer(project, f"train.optimizer={optimizer}", run=run)
        before = copy.deepcopy(trainer.model.state_dict())
        trainer.step(0, *trainer.inputs(0, 1))
        updates[optimizer] = {name: now - before[name] for name, now in trainer.model.state_dict().items()}
    assert torch.equal(updates["muon"][outer], updates["adamw"][outer])
    spectrum, adamws = (torch.linalg.svdvals(updates[name][inner]) for name in ("muon", "adamw"))
    assert spectrum[0] / spectrum[5] < min(1.7, adamws[0] / adamws[5])


def test_a_checkpoints_tensors_resume_it_exactly(project):
    whole, resumed = (make_trainer(project, "train.optimizer=muon", run="hpt") for _ in range(2))
    whole.timed(range(2), whole.inputs(0, 2))
    for name, tensor in resumed.tensors().items():
        tensor.copy_(whole.tensors()[name])
    for trainer in whole, resumed:
        trainer.step(2, *trainer.inputs(2, 3))
    assert largest_difference(whole.model.state_dict(), resumed.model.state_dict()) == 0


def test_float32_keeps_the_iteration_out_of_bfloat16_on_a_cpu_that_has_it(project, monkeypatch):
    def weights(has_it, precision):
        monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_it)
        trainer = make_trainer(project, "train.optimizer=muon", f"train.precision={precision}", run="hpt")
        trainer.step(0, *trainer.inputs(0, 1))
        return trainer.model.state_dict()

    plain = weights(False, "auto")
    assert largest_difference(plain, weights(True, "float32")) == 0
    assert 0 < largest_difference(plain, weights(True, "auto")) < 1e-3
