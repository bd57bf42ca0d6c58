"""Temporal metrics: flicker, lag and id switches."""

import collections
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

from rtparse.core import geometry
from rtparse.datasets import photometric
from rtparse.datasets.segmentation import AnnotatedFace
from rtparse.evaluation.corruptions import align_annotated_face, warp_annotated_face
from rtparse.evaluation.metrics import Row, SegmentationMetrics, Table
from rtparse.parser import Parser
from rtparse.pipeline.video import parse_video
from rtparse.result import InferenceResult, Result

_SOURCE_SIZE_PX, _FRAME_SIZE_PX = 640, 400
MAX_LAG_FACE_PX = 140
_FRAME_COUNT, _FRAME_RATE = 24, 30
# In these frames the eyes are nearly closed and the mouth is open wider, without a transition.
_EXPRESSION_FRAME_INDICES = (12, 13, 19)
_LAG_COLUMNS = ("eyes", "inner mouth", "mouth", "skin", "hair", "overall", "mean F1")
_MIN_FACE_WIDTH_PX = 32
_MAX_FRAME_DISTANCE = 3


def _make_pixel_grid(shape: tuple[int, ...]) -> np.ndarray:
    """[H, W, 2]: the x and y coordinates of each pixel."""
    return np.dstack(np.meshgrid(np.arange(shape[1]), np.arange(shape[0])))


class FlickerMeter:
    """Counts foreground pixels whose label differs from the motion-compensated previous frame."""

    def __init__(self) -> None:
        self.changed_count = self.foreground_count = 0
        self._previous_labels: np.ndarray | None = None

    def add_frame(self, labels: np.ndarray, previous_positions: np.ndarray | None) -> None:
        """`previous_positions` is [H, W, 2] float32: each pixel's x and y in the previous frame."""
        if self._previous_labels is not None and previous_positions is not None:
            map_x, map_y = np.unstack(previous_positions, axis=2)
            warped = cv2.remap(self._previous_labels, map_x, map_y, cv2.INTER_NEAREST)
            self.changed_count += int(np.count_nonzero(warped != labels))
            self.foreground_count += int(np.count_nonzero(warped | labels))
        self._previous_labels = labels

    @property
    def percent(self) -> float:
        return 100 * self.changed_count / max(1, self.foreground_count)


def measure_flicker(parser: Parser, clip: Path, frame_count: int) -> Row:
    """Motion is OpenCV's DIS optical flow between whole frames, which the parser does not use."""
    flow = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    per_frame, tracked = FlickerMeter(), FlickerMeter()
    previous_gray = previous_positions = None
    for result in itertools.islice(parse_video(clip, parser), frame_count):
        gray = cv2.cvtColor(result.image, cv2.COLOR_RGB2GRAY)
        if previous_gray is not None:
            motion_px = flow.calc(gray, previous_gray, None)  # type: ignore[call-overload]
            previous_positions = _make_pixel_grid(gray.shape).astype(np.float32) + motion_px
        tracked.add_frame(result.labels, previous_positions)
        per_frame.add_frame(parser.parse(result.image).labels, previous_positions)
        previous_gray = gray
    ratio = per_frame.percent / max(tracked.percent, 1e-9)
    return {"per frame %": per_frame.percent, "tracked %": tracked.percent, "ratio": ratio}


def _change_expression(face: AnnotatedFace) -> AnnotatedFace:
    """Scale the height of the eyes by 1/3, and that of the mouth by 1.5."""
    labels, landmarks_px, scale_px = face.get_labels(), face.landmarks_px, face.scale_px
    x, y = np.unstack(_make_pixel_grid(labels.shape), axis=2)
    source_y = y.astype(float)
    for (center_x, center_y), gain, width, height in (
        (landmarks_px[0], 2.0, 0.16, 0.05),
        (landmarks_px[1], 2.0, 0.16, 0.05),
        (landmarks_px[3:].mean(0), -0.33, 0.25, 0.16),
    ):
        offset_x, offset_y = x - center_x, y - center_y
        exponent = (offset_x / (width * scale_px)) ** 4 + (offset_y / (height * scale_px)) ** 2
        source_y += gain * offset_y * np.exp(-exponent)
    grid = x.astype(np.float32), source_y.astype(np.float32)
    rgb = cv2.remap(face.rgb, *grid, cv2.INTER_LINEAR)
    return replace(face, rgb=rgb, labels=cv2.remap(labels, *grid, cv2.INTER_NEAREST))


def _downscale_face(face: AnnotatedFace, factor: float) -> AnnotatedFace:
    size = (round(_FRAME_SIZE_PX * factor),) * 2
    return AnnotatedFace(
        cv2.resize(face.rgb, size, interpolation=cv2.INTER_AREA),
        face.landmarks_px * factor,
        cv2.resize(face.get_labels(), size, interpolation=cv2.INTER_NEAREST_EXACT),
    )


def _generate_moving_frames(
    face: AnnotatedFace, face_px: int, rng: np.random.Generator
) -> Iterator[AnnotatedFace]:
    """`face` in sinusoidal motion at a log-uniform speed, with noise and compression."""
    source_center = np.full(2, _SOURCE_SIZE_PX / 2)
    source_from_face = geometry.make_similarity(200, 0, source_center)
    neutral = align_annotated_face(face, source_from_face, (_SOURCE_SIZE_PX, _SOURCE_SIZE_PX))
    expressive = _change_expression(neutral)
    speed, phases = math.exp(rng.uniform(-3, 1.5)), rng.uniform(0, 7, 4)
    for index in range(_FRAME_COUNT):
        angles = phases + speed * index / _FRAME_RATE * np.array([1, 1.3, 0.8, 0.6])
        x, y, roll, zoom = np.sin(angles)
        center_px = _FRAME_SIZE_PX / 2 + np.array([45 * x, 20 * y])
        matrix = geometry.make_similarity(0.7 + 0.07 * zoom, 0.25 * roll, center_px)
        matrix[:, 2] -= matrix[:, :2] @ source_center
        source = expressive if index in _EXPRESSION_FRAME_INDICES else neutral
        frame = warp_annotated_face(source, matrix, (_FRAME_SIZE_PX, _FRAME_SIZE_PX))
        frame = _downscale_face(frame, face_px / MAX_LAG_FACE_PX)
        noisy = photometric.add_noise(frame.rgb, 3, rng)
        yield replace(frame, rgb=photometric.compress_jpeg(noisy, quality=60))


def measure_lag(
    parser: Parser, faces: Iterable[AnnotatedFace], face_px: int = MAX_LAG_FACE_PX
) -> Table:
    """F1 on synthetic clips: over all frames, and over those where the expression changes."""
    rng = np.random.default_rng(0)
    metrics_by_row = collections.defaultdict[str, SegmentationMetrics](
        lambda: SegmentationMetrics(parser.label_set)
    )
    for face in faces:
        stream = parser.open_stream()
        for index, frame in enumerate(_generate_moving_frames(face, face_px, rng)):
            subsets = ["all frames"]
            if (index in _EXPRESSION_FRAME_INDICES) != (index - 1 in _EXPRESSION_FRAME_INDICES):
                subsets.append("expression changes")
            results = {
                "per frame": parser.parse(frame.rgb),
                "tracked": stream.track(frame.rgb, index / _FRAME_RATE),
            }
            for subset, (mode, result) in itertools.product(subsets, results.items()):
                metrics_by_row[f"{subset}, {mode}"].add_result(frame.get_labels(), result)
    return {name: metrics.compute_row(_LAG_COLUMNS) for name, metrics in metrics_by_row.items()}


def count_id_changes(results: Iterable[Result]) -> Row:
    """Count id switches and dropouts among faces at least `_MIN_FACE_WIDTH_PX` wide.

    A dropout is a gap of one or two frames in a track. A switch is a new id on a face that had
    another up to three frames earlier, except at a scene cut.
    """
    last_frame_indices: dict[int, int] = {}
    last_boxes: dict[int, np.ndarray] = {}
    face_count = dropout_count = switch_count = 0
    for index, result in enumerate(results):
        is_scene_cut = isinstance(result, InferenceResult) and result.is_scene_cut
        present_ids = {face.id for face in result.faces}
        lost_boxes = [
            last_boxes[face_id]
            for face_id, last_index in last_frame_indices.items()
            if face_id not in present_ids and index - last_index <= _MAX_FRAME_DISTANCE
        ]
        for face in result.faces:
            if face.box[2] - face.box[0] >= _MIN_FACE_WIDTH_PX:
                face_count += 1
                if face.id in last_frame_indices:
                    dropout_count += 1 < index - last_frame_indices[face.id] <= _MAX_FRAME_DISTANCE
                elif not is_scene_cut:
                    iou = geometry.compute_iou(face.box, np.array(lost_boxes))
                    switch_count += bool((iou > 0.5).any())
            last_frame_indices[face.id], last_boxes[face.id] = index, face.box
    return {
        "faces": face_count,
        "ids": len(last_boxes),
        "id switches": switch_count,
        "dropouts": dropout_count,
    }
