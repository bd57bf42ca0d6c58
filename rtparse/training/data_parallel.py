"""Data-parallel training under `torchrun`. In a single process, each function has no effect.

`DistributedDataParallel` does not apply, because the losses call methods other than `forward`.
"""

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import distributed, nn


@contextlib.contextmanager
def join_process_group() -> Iterator[tuple[int, int]]:
    """Yields the rank of this process, and the number of processes."""
    if not distributed.is_torchelastic_launched():
        yield 0, 1
        return
    distributed.init_process_group("gloo")
    try:
        yield distributed.get_rank(), distributed.get_world_size()
    finally:
        distributed.destroy_process_group()


def average_gradients(parameters: Iterable[nn.Parameter]) -> None:
    """A parameter that the batch of one process did not use has a zero gradient there."""
    if not distributed.is_initialized():
        return
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    gradients = []
    for parameter in trained:
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        gradients.append(parameter.grad)
    total = torch.cat([gradient.flatten() for gradient in gradients])
    distributed.all_reduce(total)
    means = total.div_(distributed.get_world_size()).split([item.numel() for item in gradients])
    for gradient, mean in zip(gradients, means, strict=True):
        gradient.copy_(mean.view(gradient.shape))


def broadcast_value(value: float) -> float:
    """The `value` of rank 0."""
    if not distributed.is_initialized():
        return value
    tensor = torch.tensor(value, dtype=torch.float64)
    distributed.broadcast(tensor, 0)
    return tensor.item()
