import copy

import pytest
import torch
from torch import nn

from rtparse.training.muon import Muon


@pytest.mark.parametrize("shape", [(8, 40), (40, 8), (16, 8, 3, 3)])
@pytest.mark.parametrize("gradient_scale", [1e-3, 1e3])
def test_update_is_a_nearly_orthogonal_descent_direction(shape, gradient_scale):
    torch.manual_seed(0)
    weight = nn.Parameter(torch.zeros(shape))
    row_scales = torch.logspace(0, -1, shape[0])[:, None]
    weight.grad = gradient = (gradient_scale * row_scales * torch.randn(shape).flatten(1)).view(
        shape
    )
    Muon([weight], lr=1.0).step()
    singular_values = torch.linalg.svdvals(weight.detach().flatten(1))
    assert singular_values.max() < 2 * singular_values.min()
    assert weight.detach().square().mean().sqrt() == pytest.approx(0.2, rel=0.25)
    assert (weight * gradient).sum() < 0


def test_depthwise_kernels_and_biases_follow_adamw():
    torch.manual_seed(0)
    actual = nn.Conv2d(4, 4, 3, groups=4)
    expected, images = copy.deepcopy(actual), torch.randn(2, 4, 5, 5)
    for layer, optimizer_class in ((actual, Muon), (expected, torch.optim.AdamW)):
        layer(images).square().sum().backward()
        optimizer_class(layer.parameters(), lr=0.1).step()
    torch.testing.assert_close(actual.state_dict(), expected.state_dict())
