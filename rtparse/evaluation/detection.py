"""The detector's recall, with YuNet as the reference."""

import collections
import math
import time
from collections.abc import Iterable, Sequence

import cv2
import numpy as np

from rtparse.core import geometry
from rtparse.core.face import Detection, Face
from rtparse.core.image import Image
from rtparse.datasets.yunet import YuNet
from rtparse.evaluation.metrics import Row, Table
from rtparse.parser import Parser
from rtparse.tracking.tracker import CONFIDENT_THRESHOLD

# YuNet's scores are high: OpenCV's default threshold for it is 0.9.
YUNET_THRESHOLD = 0.8
_MIN_FACE_WIDTH_PX = 32
_MATCH_IOU = 0.3
_MAX_ROLL_ERROR_RADIANS = math.radians(45)


def _detect_faces(parser: Parser, rgb: np.ndarray) -> list[Detection]:
    image = Image.from_rgb(rgb)
    return parser.open_stream().detect_faces(image, first_level=1, threshold=CONFIDENT_THRESHOLD)


def _remove_small_boxes(boxes: np.ndarray) -> np.ndarray:
    return boxes[boxes[:, 2] - boxes[:, 0] >= _MIN_FACE_WIDTH_PX]


def _count_matches(reference_boxes: np.ndarray, faces: Sequence[Detection | Face]) -> int:
    iou = geometry.compute_iou(reference_boxes, np.array([face.box for face in faces]))
    return int((iou > _MATCH_IOU).any(1).sum())


def _create_recall_row(reference_count: int, match_counts: dict[str, int]) -> Row:
    return {"YuNet's faces": reference_count} | {
        f"{name} %": 100 * count / reference_count if reference_count else math.nan
        for name, count in match_counts.items()
    }


def measure_recall(parser: Parser, yunet: YuNet, images: Iterable[np.ndarray]) -> Row:
    """The recall of YuNet's faces, and the CPU time of each detector for one image."""
    reference_count, match_counts = 0, collections.Counter[str]()
    durations_seconds = []
    for rgb in images:
        timestamps = [time.process_time()]
        detections = _detect_faces(parser, rgb)
        timestamps.append(time.process_time())
        reference_boxes = _remove_small_boxes(yunet.detect_faces(rgb).boxes)
        timestamps.append(time.process_time())
        yunet.detect_faces(cv2.resize(rgb, None, fx=0.5, fy=0.5))
        durations_seconds.append(np.diff([*timestamps, time.process_time()]))
        reference_count += len(reference_boxes)
        match_counts["detected"] += _count_matches(reference_boxes, detections)
        match_counts["parsed"] += _count_matches(reference_boxes, parser.parse(rgb).faces)
    columns = ("rtparse ms", "YuNet ms", "YuNet half-size ms")
    durations_ms = dict(zip(columns, 1000 * np.mean(durations_seconds, axis=0), strict=True))
    return _create_recall_row(reference_count, match_counts) | durations_ms


def _rotate_boxes(boxes: np.ndarray, image_width: int) -> np.ndarray:
    """The boxes after `np.rot90` of their image: a quarter turn counterclockwise."""
    x0, y0, x1, y1 = boxes.T
    return np.column_stack([y0, image_width - 1 - x1, y1, image_width - 1 - x0])


def _has_roll(face: Face, expected_radians: float) -> bool:
    roll_radians = geometry.get_roll(geometry.estimate_face_transform(face.landmarks))
    return abs(math.remainder(roll_radians - expected_radians, math.tau)) < _MAX_ROLL_ERROR_RADIANS


def measure_rotated_recall(parser: Parser, yunet: YuNet, images: Iterable[np.ndarray]) -> Table:
    """The recall at each counterclockwise quarter turn, of YuNet's faces in the upright image.

    A parsed face counts as oriented if its roll is within 45 degrees of the image's rotation.
    """
    reference_count = 0
    match_counts = {degrees: collections.Counter[str]() for degrees in (0, 90, 180, 270)}
    for rgb in images:
        reference_boxes = _remove_small_boxes(yunet.detect_faces(rgb).boxes)
        reference_count += len(reference_boxes)
        for degrees, counts in match_counts.items():
            faces = parser.parse(rgb).faces
            # Roll is positive clockwise, since the y axis points down.
            oriented_faces = [face for face in faces if _has_roll(face, -math.radians(degrees))]
            counts["detected"] += _count_matches(reference_boxes, _detect_faces(parser, rgb))
            counts["parsed"] += _count_matches(reference_boxes, faces)
            counts["oriented"] += _count_matches(reference_boxes, oriented_faces)
            reference_boxes = _rotate_boxes(reference_boxes, rgb.shape[1])
            rgb = cv2.rotate(rgb, cv2.ROTATE_90_COUNTERCLOCKWISE)
    return {
        f"{degrees}°": _create_recall_row(reference_count, counts)
        for degrees, counts in match_counts.items()
    }
