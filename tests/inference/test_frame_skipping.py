import itertools

import cv2
import numpy as np
import pytest

from rtparse.core.label_set import HELEN
from rtparse.diagnostics.synthetic import render_portrait
from rtparse.inference.frame_skipping import MAX_SKIPPED_FRAMES, Blocks
from rtparse.models.cpu_sessions import ParserSession


def render_frame(index):
    """A face that moves by 0.7 px in each frame."""
    return render_portrait(400, 400, (200 + 0.7 * index, 200), 1.6)


@pytest.fixture
def network_calls(monkeypatch):
    calls, run = [], ParserSession.run
    monkeypatch.setattr(ParserSession, "run", lambda *args: calls.append(args) or run(*args))
    return calls


def test_slow_motion_is_tracked_with_few_network_runs(cpu_parser, network_calls):
    stream, call_counts, positions_px = cpu_parser.open_stream(), [], []
    for index in range(20):
        positions_px.append(stream.track(render_frame(index), index / 30).faces[0].landmarks[:, 0])
        call_counts.append(len(network_calls))
    assert call_counts[-1] - call_counts[0] <= 10
    assert (
        max(len(list(run)) for _, run in itertools.groupby(call_counts)) <= MAX_SKIPPED_FRAMES + 1
    )
    assert np.ptp(np.mean(positions_px, 1) - 0.7 * np.arange(20)) < 1.5


def test_blink_of_a_moving_face_runs_the_network_in_its_own_frame(cpu_parser, network_calls):
    stream = cpu_parser.open_stream()
    for index in range(2):
        labels = stream.track(render_frame(index), index / 30).labels
    is_eye = np.isin(labels, HELEN.get_class_ids(["eyes"]))
    blink = cv2.inpaint(render_frame(2), cv2.dilate(is_eye.view(np.uint8), None), 3, cv2.INPAINT_NS)
    network_calls.clear()
    stream.track(blink, 2 / 30)
    assert network_calls


def test_fp32_runs_the_network_on_every_moving_frame(fp32_parser, network_calls):
    stream = fp32_parser.open_stream()
    for index in range(0, 10, 2):
        network_calls.clear()
        stream.track(render_frame(index), index / 30)
        assert network_calls


@pytest.mark.parametrize("size", [80, 128])
@pytest.mark.parametrize(
    ("position", "change", "expected"),
    [((0.45, 0.38), 14, False), ((0.1, 0.5), 14, True), ((0.1, 0.5), 40, False)],
    ids=["eye", "hair", "object in front of the hair"],
)
def test_thresholds_rise_outside_the_parts(size, position, change, expected):
    image = cv2.resize(np.random.default_rng(0).integers(0, 200, (8, 8, 3), np.uint8), (size, size))
    changed, (row, column) = image.copy(), np.multiply(position, size).astype(int)
    changed[row - 3 : row + 3, column - 3 : column + 3] += change
    assert Blocks.from_image(changed).allows_propagation(image) == expected
