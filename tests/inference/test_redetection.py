import math
from dataclasses import replace

import numpy as np
import pytest

from rtparse.core import geometry
from rtparse.core.face import Detection
from rtparse.core.image import Image
from rtparse.datasets.images import read_rgb
from rtparse.diagnostics.synthetic import render_portrait
from rtparse.inference.redetection import generate_quarter_turns, redetect_faces


def redetect(parser, rgb, boxes):
    stream = parser.open_stream()
    detections = [replace(Detection.from_box(np.array(box)), score=0.3) for box in boxes]
    image = stream.backend.load_image(Image.from_rgb(rgb))
    return redetect_faces(stream.backend, image, detections, stream.timer)


def test_transform_of_each_quarter_turn_maps_its_pixels_to_the_original():
    rgb = np.random.default_rng(0).integers(0, 256, (5, 8, 3), np.uint8)
    views = list(generate_quarter_turns(rgb, np.eye(2, 3)))
    assert len({view.tobytes() for view, _ in views}) == 4
    for view, frame_from_view in views:
        rows, columns = map(np.arange, view.shape[:2])
        x, y = np.array(geometry.make_remap_grid(frame_from_view, columns, rows), int)
        np.testing.assert_array_equal(rgb[y, x], view)


@pytest.mark.parametrize("seed", range(6))
def test_roll_and_position_are_recovered_from_an_upright_box(cpu_parser, seed):
    rng = np.random.default_rng(seed)
    zoom, roll = math.exp(rng.uniform(-1, 1.3)), rng.uniform(-math.pi, math.pi)
    rgb = render_portrait(900, 700, (450, 350), zoom, roll)
    (expected,) = cpu_parser.parse(rgb).faces
    offset_px = np.tile(rng.uniform(-8, 8, 2) * zoom, 2)
    (face,) = redetect(cpu_parser, rgb, [expected.box + offset_px])
    assert face.score > 0.8
    assert np.abs(face.landmarks_px - expected.landmarks).max() < 18 * zoom


def test_pose_is_kept_if_the_views_score_lower_and_agree_on_the_roll(cpu_parser):
    stream, rgb = cpu_parser.open_stream(), render_portrait(300, 300, (150, 150), 1)
    original = Detection.from_box(cpu_parser.parse(rgb).faces[0].box + 4)
    (face,) = redetect_faces(stream.backend, Image.from_rgb(rgb), [original], stream.timer)
    assert face.score < original.score
    np.testing.assert_array_equal(face.landmarks_px, original.landmarks_px)


def test_two_boxes_on_one_face_give_one_detection_and_an_empty_area_none(cpu_parser):
    rgb = np.zeros((300, 600, 3), np.uint8)
    rgb[:, :300] = render_portrait(300, 300, (150, 150), 1)
    box = cpu_parser.parse(rgb).faces[0].box
    (face,) = redetect(cpu_parser, rgb, [box - 9, box + 9, box + np.array([330, 0, 330, 0])])
    assert geometry.compute_iou(face.box, box) > 0.6


def test_gpu_backend_redetects_as_the_cpu_does(gpu_parser, fp32_parser):
    rgb = render_portrait(400, 400, (200, 200), 1.5, 2.0)
    box = fp32_parser.parse(rgb).faces[0].box
    (actual,), (expected,) = (redetect(parser, rgb, [box]) for parser in (gpu_parser, fp32_parser))
    np.testing.assert_allclose(actual.landmarks_px, expected.landmarks_px, atol=1)


def test_cut_face_with_conflicting_rolls_is_parsed_upright(cpu_parser, reference_data):
    (face,) = cpu_parser.parse(read_rgb(reference_data / "cases/cut_by_edge.png")).faces
    np.testing.assert_allclose(face.landmarks[:2], [(266, 268), (386, 264)], atol=15)
