import pytest
import torch
from torch import nn

from egopipe.models.convolutions import speed_up_convolutions


@pytest.mark.parametrize(
    ("layer", "shape", "by_matrices"),
    [
        (nn.Conv2d(3, 64, 3, stride=2, padding=1, bias=False), (2, 3, 5, 6), True),
        (nn.Conv2d(3, 64, (1, 3), padding=(0, 2), dilation=2), (2, 3, 4, 5), True),
        (nn.Conv1d(4, 64, 5, padding=2), (3, 4, 8), True),
        (nn.Conv1d(4, 64, 3, stride=2, padding=1), (3, 4, 8), True),
        (nn.Conv2d(3, 8, 3), (2, 3, 9, 9), False),
        (nn.Conv2d(4, 64, 3, groups=2), (1, 4, 3, 3), False),
    ],
)
def test_outputs_and_gradients_equal_torchs(layer, shape, by_matrices):
    inputs = torch.randn(shape, requires_grad=True)

    def passes():
        outputs = layer(inputs)
        return outputs, torch.autograd.grad(outputs.sin().sum(), [inputs, *layer.parameters()])

    expected, expected_gradients = passes()
    speed_up_convolutions(layer)
    found, gradients = passes()
    assert ("Im2Col" in found.grad_fn.name()) == by_matrices
    assert torch.equal(found, expected)
    torch.testing.assert_close(gradients, expected_gradients, rtol=1e-4, atol=1e-4)
