import re
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from support.training import DETECTOR_CHECKPOINT, PARSER_CHECKPOINT

from rtparse.errors import InputError
from rtparse.nets.checkpoint import load_checkpoint
from rtparse.training.detector_trainer import train_detector
from rtparse.training.loop import TrainingConfig, get_worker_shard
from rtparse.training.parser_trainer import train_parser
from rtparse.training.state import FORMAT_VERSION, TrainingState

VERSION_1_NAMES = {
    r"(blocks\.[01]\.\d)\.bn1": r"\1.bn",
    "lateral_c3": "fine",
    "lateral_c4": "coarse",
    "fpn": "pyramid",
    "dense_head": "outer_head",
    "part_heads.conv1": "part_heads.first",
    "part_heads.conv2": "part_heads.second",
    "classifier": "classify",
}


def rename_to_version_1(state_dict):
    for pattern, replacement in VERSION_1_NAMES.items():
        state_dict = {re.sub(pattern, replacement, key): value for key, value in state_dict.items()}
    return state_dict


def convert_to_version_1(state_path):
    state = torch.load(state_path)
    for group in state["optimizer"]["param_groups"]:
        group["pace"] = group.pop("learning_rate_scale")
    version_1_state = {
        "net": rename_to_version_1(state["net"]),
        "optimiser": state["optimizer"],
        "average": rename_to_version_1(state["average"]),
        "step": state["step"],
        "seconds": state["seconds"],
    }
    torch.save(version_1_state, state_path)


@pytest.mark.parametrize(
    "checkpoint_path", [PARSER_CHECKPOINT, DETECTOR_CHECKPOINT], ids=["parser", "detector"]
)
def test_version_1_state_resumes_exactly(checkpoint_path, labeled_directory, annotations, tmp_path):
    def train_until(step_count, name):
        run_config = replace(config, output_directory=tmp_path / name, step_count=step_count)
        if checkpoint_path == PARSER_CHECKPOINT:
            train_parser(None, [labeled_directory], run_config)
        else:
            train_detector(annotations, [], run_config)
        return torch.load(run_config.state_path)

    config = TrainingConfig(
        output_directory=tmp_path, initial_checkpoint=checkpoint_path, batch_size=3
    )
    train_until(2, "current")
    shutil.copytree(tmp_path / "current", tmp_path / "version_1")
    convert_to_version_1(tmp_path / "version_1/state.pt")
    expected, actual = train_until(3, "current"), train_until(3, "version_1")
    assert (actual["format_version"], actual["step"]) == (FORMAT_VERSION, 3)
    assert actual["optimizer"]["param_groups"] == expected["optimizer"]["param_groups"]
    torch.testing.assert_close(
        [actual["net"], actual["average"], actual["optimizer"]["state"]],
        [expected["net"], expected["average"], expected["optimizer"]["state"]],
        rtol=0,
        atol=0,
    )


def test_state_resumes_only_with_its_optimizer(annotations, tmp_path):
    config = TrainingConfig(
        output_directory=tmp_path,
        initial_checkpoint=DETECTOR_CHECKPOINT,
        batch_size=3,
        optimizer_name="muon",
    )
    for step_count in (1, 2):
        train_detector(annotations, [], replace(config, step_count=step_count))
    assert torch.load(config.state_path)["step"] == 2
    with pytest.raises(InputError, match="--optimizer muon"):
        train_detector(annotations, [], replace(config, step_count=3, optimizer_name="adamw"))


def test_newer_state_format_is_rejected(tmp_path):
    torch.save({"format_version": FORMAT_VERSION + 1}, state_path := tmp_path / "state.pt")
    with pytest.raises(InputError, match="newer rtparse"):
        TrainingState(load_checkpoint(DETECTOR_CHECKPOINT)).load(state_path, "cpu")


@pytest.mark.parametrize("item_count", [1, 149, 150, 1000])
def test_worker_shards_are_nonempty_and_cover_all_items(item_count, monkeypatch):
    worker, shards = SimpleNamespace(num_workers=3), []
    monkeypatch.setattr(torch.utils.data, "get_worker_info", lambda: worker)
    for index in range(3):
        worker.id = index
        shards.append(get_worker_shard(range(item_count)))
    assert all(shards)
    assert set().union(*shards) == set(range(item_count))
    assert sum(map(len, shards)) == (item_count if item_count >= 150 else 3 * item_count)
