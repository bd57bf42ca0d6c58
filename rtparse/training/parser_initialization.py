"""The configurations that can be trained, and the networks that a run starts from."""

import dataclasses
import itertools
from pathlib import Path

from torch import nn
from torch.nn import functional

from rtparse.core.label_set import CELEBAMASK
from rtparse.errors import InputError, UsageError
from rtparse.nets.checkpoint import get_variant_path, load_checkpoint
from rtparse.nets.config import CONFIGS, HybridConfig
from rtparse.nets.hybrid import HybridNet
from rtparse.nets.shared_trunk import have_equal_trunks
from rtparse.training.loop import TrainingConfig, load_initial_network

PARSER_CONFIGS = CONFIGS | {
    "small": HybridConfig(input_size=160, roi_size=16),
    "accurate": HybridConfig(
        input_size=448,
        backbone="resnet18",
        fpn_channels=64,
        roi_size=32,
        part_channels=(64, 32),
        dense_channels=(48,),
    ),
}
# Weights carry over between configurations that differ only in these fields.
_RESIZABLE_FIELDS = {"input_size", "roi_size"}
# The stride of the features that the "flat" box head reads.
_BOX_GRID_STRIDE = 32
# The dense head for CelebAMask-HQ predicts 11 maps, against HELEN's 3.
_MIN_CELEBAMASK_DENSE_CHANNELS = (32, 32)


def _describe_config(config: HybridConfig) -> str:
    names = [name for name, known_config in PARSER_CONFIGS.items() if known_config == config]
    return f"the configuration {names[0]!r}" if names else "a custom configuration"


def resize_parser(net: HybridNet, target: HybridConfig) -> HybridNet:
    """`net` with the `input_size` and `roi_size` of `target`. The box head's grid is pooled."""
    sizes = {name: getattr(target, name) for name in _RESIZABLE_FIELDS}
    resized, state_dict = HybridNet(dataclasses.replace(net.config, **sizes)), net.state_dict()
    old_side, side = (item.input_size // _BOX_GRID_STRIDE for item in (net.config, target))
    for name, layer in resized.box_head.named_modules(prefix="box_head"):
        key = f"{name}.weight"
        if isinstance(layer, nn.Linear) and layer.weight.shape != state_dict[key].shape:
            grids = state_dict[key].unflatten(1, (-1, old_side, old_side))
            # The factor preserves each sum over the grid.
            grids = functional.adaptive_avg_pool2d(grids, side) * (old_side / side) ** 2
            state_dict[key] = grids.flatten(1)
    resized.load_state_dict(state_dict)
    return resized.eval()


def load_initial_parser(config: HybridConfig | None, training_config: TrainingConfig) -> HybridNet:
    """The parser to train. `config` defaults to that of the start checkpoint, or else `fast`."""
    net = load_initial_network(lambda: HybridNet(config or CONFIGS["fast"]), training_config)
    checkpoint_path = training_config.find_start_checkpoint()
    if not isinstance(net, HybridNet):
        raise InputError(f"{checkpoint_path} is a detector, not a parser")
    if not config or config == net.config:
        return net
    names = [field.name for field in dataclasses.fields(config)]
    differences = [name for name in names if getattr(config, name) != getattr(net.config, name)]
    if checkpoint_path != training_config.weights_path and set(differences) <= _RESIZABLE_FIELDS:
        return resize_parser(net, config)
    raise UsageError(
        f"{_describe_config(config)} was requested, but the checkpoint {checkpoint_path} has "
        f"{_describe_config(net.config)} (they differ in {', '.join(differences)}); "
        "omit --config, or start from another checkpoint"
    )


def _load_variant(path: Path, start_path: Path, config: HybridConfig) -> HybridNet:
    """Only the sizes and the layers of the dense head may differ from `config`."""
    variant = load_checkpoint(path)
    if isinstance(variant, HybridNet):
        variant = resize_parser(variant, config)
        if variant.config == dataclasses.replace(
            config, dense_channels=variant.config.dense_channels
        ):
            return variant
    raise InputError(f"{path} must have the configuration of {start_path}, for 'celebamask'")


def load_celebamask_parser(net: HybridNet, training_config: TrainingConfig) -> HybridNet:
    """The parser in NAME-19.npz beside the start checkpoint, or else one with new heads."""
    channel_pairs = itertools.zip_longest(
        net.config.dense_channels, _MIN_CELEBAMASK_DENSE_CHANNELS, fillvalue=0
    )
    config = dataclasses.replace(
        net.config, label_set=CELEBAMASK, dense_channels=tuple(map(max, channel_pairs))
    )
    start_path = training_config.find_start_checkpoint()
    if not start_path or not (path := get_variant_path(start_path, CELEBAMASK)).exists():
        return HybridNet(config)
    variant = _load_variant(path, start_path, config)
    # state.pt replaces both networks, so a run that stopped between saving the two can resume.
    if not training_config.state_path.exists() and not have_equal_trunks(net, variant):
        raise InputError(
            f"{path} and {start_path} have different trunks; to train new heads, "
            "copy the latter to another directory"
        )
    return variant
