"""Runs the detector again around uncertain detections, at its best face size and at quarter turns.

The detector is most accurate on upright faces, so the best view corrects the roll. A false positive
seldom survives rotation, so the mean score of the views is more reliable than the original score.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import cv2
import numpy as np

from rtparse.core import geometry
from rtparse.core.face import Detection
from rtparse.core.image import FrameImage, Image
from rtparse.inference.backend import Backend
from rtparse.models import detector_io
from rtparse.utils.timing import StageTimer

# The side of a view, and the square root of the area of the detection's box in it.
_VIEW_SIDE_PX, _FACE_SIDE_PX = 96, 44
_TILE = detector_io.plan_tiles(_VIEW_SIDE_PX, _VIEW_SIDE_PX, 0)[0]
_VIEW_CENTER_PX = np.full(2, (_VIEW_SIDE_PX - 1) / 2)
_FACE_BOX = np.hstack([_VIEW_CENTER_PX - _FACE_SIDE_PX / 2, _VIEW_CENTER_PX + _FACE_SIDE_PX / 2])
_MAX_SUPERSAMPLING = 4
_MIN_CELL_SCORE = 0.02

type _View = tuple[np.ndarray, np.ndarray]


def _generate_views(image: FrameImage, box: np.ndarray) -> Iterator[_View]:
    """The RGB and the `frame_from_view` of the surroundings of `box`, at each quarter turn."""
    step_px = math.sqrt(geometry.compute_areas(box)) / _FACE_SIDE_PX
    origin_px = (box[:2] + box[2:]) / 2 - step_px * _VIEW_CENTER_PX
    frame_from_view = geometry.make_similarity(step_px, 0, origin_px)
    factor = min(max(round(step_px), 1), _MAX_SUPERSAMPLING)
    view_from_grid = geometry.downscale_transform(np.eye(2, 3), factor)
    frame_from_grid = geometry.compose_transforms(frame_from_view, view_from_grid)
    rgb = image.sample_grid(frame_from_grid, (factor * _VIEW_SIDE_PX,) * 2)
    rgb = cv2.resize(rgb, (_VIEW_SIDE_PX,) * 2, interpolation=cv2.INTER_AREA)
    return generate_quarter_turns(rgb, frame_from_view)


def generate_quarter_turns(rgb: np.ndarray, frame_from_view: np.ndarray) -> Iterator[_View]:
    """`rgb` and its three rotations, each with the transform from its pixels to the frame's."""
    yield rgb, frame_from_view
    for _ in range(3):
        previous_from_view = np.array([(0, -1, rgb.shape[1] - 1), (1, 0, 0)], float)
        frame_from_view = geometry.compose_transforms(frame_from_view, previous_from_view)
        rgb = cv2.rotate(rgb, cv2.ROTATE_90_COUNTERCLOCKWISE)
        yield rgb, frame_from_view


def _find_central_face(output: np.ndarray, frame_from_view: np.ndarray) -> Detection | None:
    cells = detector_io.decode_candidates([(_TILE, output)], _MIN_CELL_SCORE)
    cells = cells[geometry.compute_iou(_FACE_BOX, cells[:, 1:5])[0] > detector_io.MAX_FACE_IOU]
    cells = detector_io.transform_candidates(cells, frame_from_view)
    return next(iter(detector_io.merge_candidates(cells)), None)


def _remove_duplicates(faces: Sequence[Detection]) -> list[Detection]:
    """Unlike `merge_candidates`, it does not average them: their rolls may be far apart."""
    distinct: list[Detection] = []
    for face in sorted(faces, key=lambda face: -face.score):
        boxes = np.array([other.box for other in distinct])
        if not geometry.has_overlap(face.box, boxes, detector_io.MAX_FACE_IOU):
            distinct.append(face)
    return distinct


def redetect_faces(
    backend: Backend, image: FrameImage, detections: Sequence[Detection], timer: StageTimer
) -> list[Detection]:
    """The faces found again, by descending mean score.

    Each has its best view's box and landmarks, if the views score higher or correct its roll.
    """
    views = [view for detection in detections for view in _generate_views(image, detection.box)]
    images = [backend.load_image(Image((rgb,))) for rgb, _ in views]
    futures = backend.detect_faces([detector_io.TileRequest(view, _TILE) for view in images], timer)
    faces = [
        _find_central_face(future.result(), frame_from_view)
        for future, (_, frame_from_view) in zip(futures, views, strict=True)
    ]
    redetected = []
    for original, faces_by_turn in zip(detections, itertools.batched(faces, 4), strict=True):
        if found := list(filter(None, faces_by_turn)):
            mean_score = sum(face.score for face in found) / len(faces_by_turn)
            best = max(found, key=lambda face: face.score)
            keeps_pose = original.score >= mean_score and original.has_similar_roll(best)
            redetected.append(replace(original if keeps_pose else best, score=mean_score))
    return _remove_duplicates(redetected)
