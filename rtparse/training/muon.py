"""Muon (Jordan et al. 2024): momentum whose matrices are orthogonalized before each update."""

import math
from typing import Any

import torch
from timm.optim.muon import zeropower_via_newtonschulz
from torch import Tensor

_MOMENTUM = 0.95
_ITERATION_COUNT, _COEFFICIENTS = 5, [(3.4445, -4.775, 2.0315)]
# The RMS of AdamW's updates (Liu et al. 2025), so that one learning rate suits both optimizers.
_UPDATE_RMS = 0.2


def _is_dense_weight(parameter: Tensor) -> bool:
    """False for a bias, a normalization parameter, a depthwise kernel and an embedding."""
    return parameter.ndim > 1 and min(parameter.shape[:2]) > 1


class Muon(torch.optim.AdamW):
    """Muon for the weights of dense layers, and AdamW for the other parameters.

    The Muon of PyTorch and that of timm compute in bfloat16, which most CPUs emulate slowly.
    """

    def _update_dense_weight(self, weight: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        state = self.state[weight]
        if not state:
            # `load_state_dict` needs a step for every parameter.
            state.update(step=torch.tensor(0.0), momentum=torch.zeros_like(weight))
        nesterov = gradient.lerp(state["momentum"].lerp_(gradient, 1 - _MOMENTUM), _MOMENTUM)
        update = zeropower_via_newtonschulz(
            nesterov.flatten(1), _ITERATION_COUNT, _COEFFICIENTS, dtype=torch.float32
        )
        step_size = group["lr"] * _UPDATE_RMS * math.sqrt(max(update.shape))
        weight.mul_(1 - group["lr"] * group["weight_decay"])
        weight.sub_(update.reshape(weight.shape), alpha=step_size)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in filter(_is_dense_weight, group["params"]):
                if weight.grad is not None:
                    self._update_dense_weight(weight, weight.grad, group)
                    # AdamW skips a parameter without a gradient.
                    weight.grad = None
        super().step()
