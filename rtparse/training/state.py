"""The state of a training run: network, optimizer and weight average, and its file `state.pt`."""

import collections
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from rtparse.errors import InputError
from rtparse.nets.checkpoint import migrate_optimizer_state, migrate_state_dict
from rtparse.nets.detector import DetectorNet
from rtparse.nets.hybrid import HybridNet
from rtparse.training.data_parallel import average_gradients
from rtparse.training.muon import Muon
from rtparse.utils.files import write_atomically

FORMAT_VERSION = 2
OPTIMIZERS = {"adamw": torch.optim.AdamW, "muon": Muon}
_WEIGHT_DECAY = 0.05
_MAX_GRADIENT_NORM = 5.0
_AVERAGING_INTERVAL_STEPS = 8


def _get_learning_rate_scale(parameter_name: str) -> float:
    """Pretrained parameters get a lower learning rate, and a transformer's the lowest."""
    if ".transformer." in parameter_name:
        return 0.015
    return 0.35 if "backbone." in parameter_name else 1.0


def _create_optimizer(net: nn.Module, optimizer_name: str) -> torch.optim.Optimizer:
    groups = collections.defaultdict(list)
    for name, parameter in net.named_parameters():
        # Biases and normalization parameters have no weight decay.
        weight_decay = _WEIGHT_DECAY if parameter.ndim > 1 else 0.0
        groups[_get_learning_rate_scale(name), weight_decay].append(parameter)
    parameter_groups = [
        {"params": parameters, "learning_rate_scale": scale, "weight_decay": weight_decay}
        for (scale, weight_decay), parameters in groups.items()
    ]
    return OPTIMIZERS[optimizer_name](parameter_groups, betas=(0.9, 0.99), fused=True)


def _update_moving_averages(
    averages: Sequence[Tensor], latest_values: Sequence[Tensor], update_count: Tensor | int
) -> None:
    """An exponential average of about 50 updates, or early in a run of the last tenth of them."""
    weight = max(0.02, 10 / (int(update_count) + 10))
    for average, latest in zip(averages, latest_values, strict=True):
        average.copy_(average.lerp(latest, weight) if latest.is_floating_point() else latest)


class TrainingState:
    def __init__(self, net: nn.Module, optimizer_name: str = "adamw"):
        self._net, self._optimizer = net, _create_optimizer(net, optimizer_name)
        self._optimizer_name = optimizer_name
        self._average = AveragedModel(net, multi_avg_fn=_update_moving_averages, use_buffers=True)
        self.step, self.elapsed_seconds = 0, 0.0

    @property
    def averaged_net(self) -> nn.Module:
        return self._average.module

    def apply_gradient_step(self, loss: Tensor, learning_rate: float) -> None:
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate * group["learning_rate_scale"]
        self._optimizer.zero_grad()
        loss.backward()
        average_gradients(self._net.parameters())
        torch.nn.utils.clip_grad_norm_(self._net.parameters(), _MAX_GRADIENT_NORM, foreach=True)
        self._optimizer.step()
        if self.step % _AVERAGING_INTERVAL_STEPS == 0:
            with torch.no_grad():
                self._average.update_parameters(self._net)
        self.step += 1

    def save(self, path: Path) -> None:
        # Checked here, because a check in each step would make the host wait for the device.
        if not all(parameter.isfinite().all() for parameter in self._net.parameters()):
            raise FloatingPointError(
                f"the weights are not finite at step {self.step}, so {path} was not updated; "
                "resume with a lower --learning-rate"
            )
        stored = {
            "format_version": FORMAT_VERSION,
            "net": self._net.state_dict(),
            "optimizer": self._optimizer.state_dict(),
            "optimizer_name": self._optimizer_name,
            "average": self._average.state_dict(),
            "step": self.step,
            "seconds": self.elapsed_seconds,
        }
        with write_atomically(path, overwrite=True) as temporary_path:
            torch.save(stored, temporary_path)

    def load(self, path: Path, device: str) -> None:
        stored = torch.load(path, device, weights_only=True)
        version = stored.get("format_version", 1)
        if version > FORMAT_VERSION:
            raise InputError(f"{path} was written by a newer rtparse; upgrade to resume it")
        if version == 1:
            stored = self._migrate_version_1(stored)
        if stored["net"].keys() != self._net.state_dict().keys():
            raise InputError(f"{path} is the state of another network or of other label sets")
        if (name := stored.get("optimizer_name", "adamw")) != self._optimizer_name:
            raise InputError(f"{path} can only be resumed with --optimizer {name}")
        self._net.load_state_dict(stored["net"])
        self._optimizer.load_state_dict(stored["optimizer"])
        self._average.load_state_dict(stored["average"])
        self.step, self.elapsed_seconds = stored["step"], stored["seconds"]

    def _migrate_version_1(self, stored: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(self._net, HybridNet | DetectorNet):
            raise InputError("a state.pt of format version 1 cannot resume several label sets")
        optimizer_state = migrate_optimizer_state(
            stored["optimiser"], stored["net"], self._net, self._optimizer
        )
        for group in optimizer_state["param_groups"]:
            group["learning_rate_scale"] = group.pop("pace")
        return stored | {
            "net": migrate_state_dict(stored["net"], self._net.config),
            "optimizer": optimizer_state,
            "average": migrate_state_dict(stored["average"], self._net.config),
        }
