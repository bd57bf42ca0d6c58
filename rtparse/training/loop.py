"""The resumable training loop that every network uses."""

import argparse
import collections
import dataclasses
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset

from rtparse.nets.checkpoint import Network, get_variant_path, load_checkpoint, save_checkpoint
from rtparse.nets.shared_trunk import SharedTrunkNet
from rtparse.training.data_parallel import broadcast_value, join_process_group
from rtparse.training.state import OPTIMIZERS, TrainingState
from rtparse.training.tensors import move_to_device

# Yields batches without end, each a list or named tuple of tensors, which may be nested.
BatchGenerator = Callable[[np.random.Generator], Iterator[Any]]
# Maps a batch on the device and the progress, from 0 to 1, to named loss terms.
LossFunction = Callable[[Any, float], dict[str, Tensor]]
# Writes a network and notes on its training to a path.
WeightsWriter = Callable[[Any, Path, dict[str, Any]], None]

_MIN_SHARD_SIZE = 50
_WARMUP_STEP_COUNT = 100
_SAVE_INTERVAL_SECONDS = 120
# A longer step means that the process was suspended, so it is not counted as training time.
# The first steps are exempt, since they include starting the loader's workers.
_MAX_STEP_SECONDS, _STARTUP_STEP_COUNT = 30, 2


@dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    output_directory: Path
    minutes: float = 0.0
    # Overrides `minutes`. Use it for runs that are compared, since system load does not affect it.
    step_count: int | None = None
    initial_checkpoint: Path | None = None
    batch_size: int = 16
    learning_rate: float = 4e-3
    optimizer_name: str = "adamw"
    device: str = "cpu"
    use_bfloat16: bool = False
    thread_count: int = 1
    worker_count: int = 0
    seed: int = 0

    @property
    def weights_path(self) -> Path:
        return self.output_directory / "weights.npz"

    @property
    def state_path(self) -> Path:
        return self.output_directory / "state.pt"

    def find_start_checkpoint(self) -> Path | None:
        """The run's own weights if it has saved any, else `initial_checkpoint`."""
        return self.weights_path if self.weights_path.exists() else self.initial_checkpoint

    def compute_progress(self, state: TrainingState) -> float:
        if self.step_count:
            return state.step / self.step_count
        return state.elapsed_seconds / (60 * self.minutes)


def add_training_options(argument_parser: argparse.ArgumentParser) -> None:
    """Add one option for each field of `TrainingConfig`."""
    add_argument = argument_parser.add_argument
    add_argument("output_directory", type=Path, help="stores the run; the same command resumes it")
    length = argument_parser.add_mutually_exclusive_group(required=True)
    length.add_argument(
        "--minutes", type=float, default=TrainingConfig.minutes, help="the total training time"
    )
    length.add_argument("--steps", dest="step_count", type=int, help="the total number of batches")
    add_argument(
        "--init",
        dest="initial_checkpoint",
        type=Path,
        help="start from this checkpoint instead of a pretrained backbone",
    )
    add_argument("--batch", dest="batch_size", type=int, default=TrainingConfig.batch_size)
    add_argument("--learning-rate", type=float, default=TrainingConfig.learning_rate)
    add_argument(
        "--optimizer",
        dest="optimizer_name",
        choices=OPTIMIZERS,
        default=TrainingConfig.optimizer_name,
    )
    add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    add_argument(
        "--bfloat16",
        dest="use_bfloat16",
        action="store_true",
        help="faster on GPUs and on CPUs with AVX-512 BF16",
    )
    add_argument("--threads", dest="thread_count", type=int, default=torch.get_num_threads())
    add_argument(
        "--workers", dest="worker_count", type=int, default=0, help="data loader processes"
    )
    add_argument("--seed", type=int, default=0)


def parse_training_config(args: argparse.Namespace) -> TrainingConfig:
    fields = dataclasses.fields(TrainingConfig)
    return TrainingConfig(**{field.name: getattr(args, field.name) for field in fields})


def load_initial_network(create_network: Callable[[], Network], config: TrainingConfig) -> Network:
    """The network in the start checkpoint, or else a new one with a pretrained backbone."""
    torch.manual_seed(config.seed)
    if checkpoint_path := config.find_start_checkpoint():
        return load_checkpoint(checkpoint_path)
    net = create_network()
    net.backbone.load_pretrained()
    return net


def get_worker_shard[T](items: Sequence[T]) -> Sequence[T]:
    """The items for this loader worker, so that only one worker decodes and caches each image."""
    worker = torch.utils.data.get_worker_info()
    if worker is None or len(items) < _MIN_SHARD_SIZE * worker.num_workers:
        return items
    return items[worker.id :: worker.num_workers]


class _BatchDataset(IterableDataset[Any]):
    def __init__(self, generate_batches: BatchGenerator, seed: tuple[int, ...]):
        self._generate_batches, self._seed = generate_batches, seed

    def __iter__(self) -> Iterator[Any]:
        cv2.setNumThreads(1)
        worker = torch.utils.data.get_worker_info()
        rng = np.random.default_rng([*self._seed, worker.id if worker else 0])
        return self._generate_batches(rng)


def _compute_schedule_factor(step: int, progress: float) -> float:
    """Linear warmup, multiplied by cosine decay."""
    return min(1.0, (step + 1) / _WARMUP_STEP_COUNT) * (1 + math.cos(math.pi * progress)) / 2


def _save_checkpoints(net: Network | SharedTrunkNet, path: Path, notes: dict[str, Any]) -> None:
    if isinstance(net, SharedTrunkNet):
        net, *variants = net.nets
        for variant in variants:
            save_checkpoint(variant, get_variant_path(path, variant.config.label_set), notes)
    save_checkpoint(net, path, notes)


def _create_loader(
    generate_batches: BatchGenerator, seed: tuple[int, ...], config: TrainingConfig
) -> DataLoader[Any]:
    return DataLoader(
        _BatchDataset(generate_batches, seed),
        batch_size=None,
        num_workers=config.worker_count,
        pin_memory=config.device != "cpu",
        # A forked worker would deadlock on OpenCV's thread pool, which it does not inherit.
        multiprocessing_context="spawn" if config.worker_count else None,
    )


def _run_steps(
    loader: DataLoader[Any],
    compute_losses: LossFunction,
    state: TrainingState,
    config: TrainingConfig,
) -> Iterator[dict[str, float]]:
    """Train to the configured length. Yields the mean losses whenever a save is due."""
    device_type = torch.device(config.device).type
    loss_history: dict[str, list[Tensor]] = collections.defaultdict(list)
    step_started_at, saved_at_seconds = time.monotonic(), state.elapsed_seconds
    for batch in loader:
        progress = config.compute_progress(state)
        if progress >= 1:
            break
        with torch.autocast(device_type, torch.bfloat16, enabled=config.use_bfloat16):
            losses = compute_losses(move_to_device(batch, config.device), progress)
        learning_rate = config.learning_rate * _compute_schedule_factor(state.step, progress)
        state.apply_gradient_step(torch.stack(list(losses.values())).sum(), learning_rate)
        for name, loss in losses.items():
            loss_history[name].append(loss.detach())

        now = time.monotonic()
        # All processes must agree on the learning rate and on the last step.
        step_seconds, step_started_at = broadcast_value(now - step_started_at), now
        if step_seconds < _MAX_STEP_SECONDS or state.step <= _STARTUP_STEP_COUNT:
            state.elapsed_seconds += step_seconds
        is_save_due = state.elapsed_seconds - saved_at_seconds > _SAVE_INTERVAL_SECONDS
        if is_save_due or config.compute_progress(state) >= 1:
            yield {name: torch.stack(item).mean().item() for name, item in loss_history.items()}
            saved_at_seconds = state.elapsed_seconds
            loss_history.clear()


def train_network(
    net: nn.Module,
    generate_batches: BatchGenerator,
    compute_losses: LossFunction,
    config: TrainingConfig,
    write_weights: WeightsWriter = _save_checkpoints,
) -> None:
    """Train or resume until the configured length. Averaged weights go to `weights_path`."""
    torch.set_num_threads(config.thread_count)
    torch.backends.cudnn.benchmark = True
    config.output_directory.mkdir(parents=True, exist_ok=True)
    net.to(config.device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
    state = TrainingState(net, config.optimizer_name)
    if config.state_path.exists():
        state.load(config.state_path, config.device)

    with join_process_group() as (rank, process_count):
        loader = _create_loader(generate_batches, (config.seed, state.step, rank), config)
        for mean_losses in _run_steps(loader, compute_losses, state, config):
            if rank > 0:
                continue
            state.save(config.state_path)
            minutes = round(state.elapsed_seconds / 60, 1)
            notes = {"pictures": state.step * config.batch_size * process_count, "minutes": minutes}
            write_weights(state.averaged_net, config.weights_path, notes)
            terms = (f"{name} {loss:.4f}" for name, loss in mean_losses.items())
            print(f"{minutes:.1f} min", f"step {state.step}", *terms, sep="  ", flush=True)
