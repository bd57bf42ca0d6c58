from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from support.training import read_parameters, read_sample_count

from rtparse.core.geometry import TEMPLATE
from rtparse.core.label_set import CELEBAMASK, HELEN
from rtparse.datasets.occlusion import render_hand_photo
from rtparse.datasets.segmentation import correct_ear_sides, list_labeled_paths
from rtparse.errors import InputError
from rtparse.nets.checkpoint import load_checkpoint, save_checkpoint
from rtparse.nets.config import CONFIGS
from rtparse.nets.hybrid import HybridNet
from rtparse.nets.shared_trunk import SharedTrunkNet, have_equal_trunks
from rtparse.training.labeled_source import (
    LabeledSource,
    compute_sampling_weights,
    list_labeled_sources,
)
from rtparse.training.loop import TrainingConfig
from rtparse.training.parser_loss import compute_parser_losses
from rtparse.training.parser_rendering import render_batch
from rtparse.training.parser_sampler import ParserSampler
from rtparse.training.parser_trainer import fit_parser, train_parser

SIZE = 64


def create_nets(config_name="fast"):
    torch.manual_seed(0)
    config = replace(CONFIGS[config_name], input_size=SIZE, roi_size=8, part_channels=(16, 16))
    return [HybridNet(replace(config, label_set=label_set)) for label_set in (HELEN, CELEBAMASK)]


@pytest.fixture
def spec(labeled_directory, celebamask_directory):
    sources = list_labeled_sources(
        [(HELEN, [labeled_directory]), (CELEBAMASK, [celebamask_directory])]
    )
    return next(ParserSampler(SIZE, np.random.default_rng(0), sources).generate_batches(5))


@pytest.mark.parametrize("config_name", ["fast", "teacher"])
@pytest.mark.usefixtures("shallow_transformer")
def test_loss_falls_for_both_heads_and_trunks_stay_equal(config_name, spec, tmp_path):
    nets, batch = create_nets(config_name), render_batch(spec, SIZE, [HELEN, CELEBAMASK])
    shared_net = SharedTrunkNet(nets)
    initial_losses = compute_parser_losses(nets, batch)
    config = TrainingConfig(output_directory=tmp_path, step_count=25, learning_rate=0.1)
    fit_parser(shared_net, lambda _: iter([spec] * 26), config)
    final_losses = compute_parser_losses(nets, batch)
    for name in ("helen/dense", "helen/parts", "celebamask/dense", "celebamask/parts"):
        assert final_losses[name] < 0.9 * initial_losses[name], name
    saved_nets = [load_checkpoint(tmp_path / name) for name in ("weights.npz", "weights-19.npz")]
    assert [net.config.label_set for net in saved_nets] == [HELEN, CELEBAMASK]
    assert have_equal_trunks(*saved_nets)


def test_hair_only_samples_train_only_the_hair_of_both_heads(labeled_directory):
    sources = [LabeledSource(list_labeled_paths(labeled_directory))]
    spec = next(ParserSampler(SIZE, np.random.default_rng(0), sources).generate_batches(3))
    batch = render_batch(spec, SIZE, [HELEN])._replace(label_counts=[0, 0, 2])
    losses = compute_parser_losses(SharedTrunkNet(create_nets()).nets, batch)
    assert {name for name in losses if "/" in name} == {"helen/hair", "celebamask/hair"}


def test_pair_of_checkpoints_resumes(labeled_directory, celebamask_directory, tmp_path):
    save_checkpoint(create_nets()[0], initial_path := tmp_path / "initial.npz")
    config = TrainingConfig(
        output_directory=tmp_path, initial_checkpoint=initial_path, batch_size=3
    )
    parameters = []
    for step_count in (1, 2):
        config = replace(config, step_count=step_count)
        train_parser(
            None, [labeled_directory], config, celebamask_directories=[celebamask_directory]
        )
        parameters.append(read_parameters(tmp_path / "weights-19.npz"))
    assert read_sample_count(tmp_path / "weights-19.npz") == 6
    assert (parameters[0] - parameters[1]).abs().max() < 0.01
    with pytest.raises(InputError, match="other label sets"):
        train_parser(None, [labeled_directory], config)


def test_pair_with_different_trunks_is_rejected(labeled_directory, celebamask_directory, tmp_path):
    for net, name in zip(create_nets(), ("initial.npz", "initial-19.npz"), strict=True):
        save_checkpoint(net, tmp_path / name)
    config = TrainingConfig(
        output_directory=tmp_path, step_count=1, initial_checkpoint=tmp_path / "initial.npz"
    )
    with pytest.raises(InputError, match="different trunks"):
        train_parser(
            None, [labeled_directory], config, celebamask_directories=[celebamask_directory]
        )


def test_faces_with_a_rare_class_have_more_weight(tmp_path):
    paths = [tmp_path / f"{index}.png" for index in range(4)]
    for path, name in zip(paths, ("glasses", "skin", "hair", "skin"), strict=True):
        Image.new("L", (2, 2), CELEBAMASK.get_class_id(name)).save(path)
    source = LabeledSource([(path, path) for path in paths], CELEBAMASK)
    assert compute_sampling_weights(source).tolist() == [2, 1, 1, 1]


def test_rare_class_of_a_few_pixels_adds_no_weight(tmp_path):
    paths = [tmp_path / f"{index}.png" for index in range(4)]
    for path, pixel_count in zip(paths, (50, 5, 0, 0), strict=True):
        labels = np.zeros((100, 100), np.uint8)
        labels[0, :pixel_count] = CELEBAMASK.get_class_id("necklace")
        Image.fromarray(labels).save(path)
    source = LabeledSource([(path, path) for path in paths], CELEBAMASK)
    assert compute_sampling_weights(source).tolist() == [2, 1, 1, 1]


def test_ears_are_labeled_by_their_side_of_the_nose():
    left_id, right_id = map(CELEBAMASK.get_class_id, ("left_ear", "right_ear"))
    expected = np.zeros((40, 40), np.uint8)
    expected[15:25, :4], expected[15:25, -4:] = left_id, right_id
    labels = (expected > 0) * np.uint8(right_id)
    assert (correct_ear_sides(labels, TEMPLATE * 30 + 20, CELEBAMASK) == expected).all()


def test_hand_photo_loses_its_white_background():
    photo = np.full((60, 80, 3), 255, np.uint8)
    photo[20:40, 30:50] = (120, 90, 70)
    center_px, rng = np.array([32, 32]), np.random.default_rng(0)
    _, alpha = render_hand_photo(photo, np.full(3, 100), center_px, SIZE, rng)
    assert alpha[32, 32] == 255
    assert (alpha > 0).mean() < 0.06
