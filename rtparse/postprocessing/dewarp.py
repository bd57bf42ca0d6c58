"""From warped scores to labels in frame coordinates, on the host, inside each face's box."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import cv2
import numpy as np

from rtparse.core import geometry
from rtparse.core.box import EMPTY_BOX, Box
from rtparse.core.geometry import MAX_FACE_U, MAX_FACE_V
from rtparse.models.parser_io import FaceOutput

# Left, top, right and bottom of the area that a map covers, in warped coordinates.
Window = Sequence[float]
_FULL_WINDOW = (-1.0, -1.0, 1.0, 1.0)
# A part score under this cannot change a label and barely affects a matte, so it is not sampled.
_MIN_PART_SCORE = 0.04
# Dense maps whose cells span this many pixels are sampled at every second pixel and upsampled.
_MIN_SUBSAMPLED_CELL_PX = 3.0
# A label needs a foreground score over 0.5. The margin leaves graph cut room to move a boundary.
_MIN_CROP_FOREGROUND = 0.25
# `cv2.remap` takes grids of fewer than 2**15 columns.
_MAX_GRID_COLUMNS = 30000
_X_AXIS, _Y_AXIS = np.eye(2)[:, :, None]


class LabelCrop(NamedTuple):
    """One face's labels inside its box."""

    box: Box
    labels: np.ndarray


class _Part(NamedTuple):
    class_id: int
    scores: np.ndarray
    window: Window
    box: Box  # the pixels where its score matters


# Labels for `LabelCrop.box`, given a face's crop and its network output.
LabelRefiner = Callable[[LabelCrop, FaceOutput], np.ndarray]


def _warp_pixels(face_from_frame: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """[2, R, C]: positions from 0 to 1 in the warped image, of [2, R] points plus [2, C] offsets.

    A face coordinate is a + b, with a from the point and b from the offset, and
    (tanh(a + b) + 1) / 2 = 1 / (1 + exp(-2a) exp(-2b)): an outer product, with no tanh.
    """
    exponents = -2 * face_from_frame
    row_factors = np.exp(exponents[:, :2] @ rows + exponents[:, 2:]).astype(np.float32)
    column_factors = np.exp(exponents[:, :2] @ columns).astype(np.float32)
    positions = row_factors[:, :, None] * column_factors[:, None]
    positions += 1
    return np.divide(1, positions, out=positions)


def _unwarp_coordinate(warped: float, limit: float) -> float:
    return math.atanh(warped) if abs(warped) < math.tanh(limit) else math.copysign(limit, warped)


def _exceeds_face_range(face_from_frame: np.ndarray, box: Box) -> bool:
    axes = zip(face_from_frame.tolist(), (MAX_FACE_U, MAX_FACE_V), strict=True)
    corners = itertools.product(box[::2], box[1::2], axes)
    return any(abs(a * x + b * y + c) > limit for x, y, ((a, b, c), limit) in corners)


def _project_cells(
    frame_from_face: list[list[float]], cells: Box, size: int, window: Window, frame_box: Box
) -> Box:
    """The box of the pixels that interpolate `cells`, of a map that has `size` cells a side."""
    if cells.is_empty:
        return EMPTY_BOX
    cell_width, cell_height = ((window[axis + 2] - window[axis]) / size for axis in range(2))
    # Bilinear interpolation extends half a cell beyond each side.
    columns, rows = (cells.x0 - 0.5, cells.x1 + 0.5), (cells.y0 - 0.5, cells.y1 + 0.5)
    us = [_unwarp_coordinate(window[0] + cell_width * x, MAX_FACE_U) for x in columns]
    vs = [_unwarp_coordinate(window[1] + cell_height * y, MAX_FACE_V) for y in rows]
    xs, ys = ([a * u + b * v + c for u in us for v in vs] for a, b, c in frame_from_face)
    return Box.from_corners(min(xs), min(ys), max(xs), max(ys), frame_box)


def find_dense_box(output: FaceOutput, class_ids: Sequence[int] | None, frame_box: Box) -> Box:
    """A box that contains all pixels of `class_ids`, or of every class. It downloads no scores."""
    layout = output.scores.layout
    channels = layout.label_set.get_dense_channels(class_ids or layout.label_set.dense_class_ids)
    cells = output.scores.find_dense_bounds(channels)
    frame_from_face = output.frame_from_face.tolist()
    return _project_cells(frame_from_face, cells, layout.dense_size, _FULL_WINDOW, frame_box)


class ScoreSampler:
    """Samples one face's score maps at the frame's pixels."""

    def __init__(self, output: FaceOutput, frame_box: Box):
        self.maps, self.label_set = output.scores.maps, output.scores.layout.label_set
        self._output, self._frame_box = output, frame_box
        # As lists: for so few numbers, NumPy's overhead is most of the cost.
        self._frame_from_face = output.frame_from_face.tolist()
        self._face_from_frame = geometry.invert_transform(output.frame_from_face)

    def sample_dense(self, maps: np.ndarray, box: Box) -> list[np.ndarray]:
        """Maps of the whole warped image, over `box`. They are zero out of the face's range."""
        size, (height, width) = maps.shape[-1], box.shape
        cell_px = 2 * geometry.get_scale(self._output.frame_from_face) / size
        step = 2 if cell_px >= _MIN_SUBSAMPLED_CELL_PX else 1
        rows, columns = _make_axes(box, step)
        positions = _warp_pixels(self._face_from_frame, rows + (step - 1) / 2, columns)
        sampled = list(_sample_maps(list(maps), positions))
        if step > 1:
            sampled = [cv2.resize(m, None, fx=step, fy=step)[:height, :width] for m in sampled]
        if _exceeds_face_range(self._face_from_frame, box):
            axes = np.arange(box.x0, box.x1), np.arange(box.y0, box.y1)
            u, v = geometry.make_remap_grid(self._face_from_frame, *axes)
            is_in_range = (np.abs(u) <= MAX_FACE_U) & (np.abs(v) <= MAX_FACE_V)
            sampled = [scores * is_in_range for scores in sampled]
        return sampled

    def _locate_parts(self, box: Box, class_ids: Sequence[int] | None = None) -> list[_Part]:
        """Each of `class_ids`, or of all parts, whose score matters somewhere in `box`."""
        parts, part_ids = [], self.label_set.part_class_ids
        for class_id in part_ids if class_ids is None else class_ids:
            index = part_ids.index(class_id)
            scores, window = self.maps.part_scores[index], self.maps.part_boxes[index].tolist()
            cells = Box.from_mask(scores > _MIN_PART_SCORE)
            part_box = _project_cells(self._frame_from_face, cells, len(scores), window, box)
            if not part_box.is_empty:
                parts.append(_Part(class_id, scores, window, part_box))
        return parts

    def sample_parts(
        self, box: Box, class_ids: Sequence[int] | None = None
    ) -> list[tuple[int, Box, np.ndarray]]:
        """The class id, box and scores of each of `class_ids`, or of all parts, inside `box`."""
        if not (parts := self._locate_parts(box.intersect(self._frame_box), class_ids)):
            return []
        union = Box.from_union(part.box for part in parts)
        u, v = _warp_pixels(self._face_from_frame, *_make_axes(union))
        sampled = []
        for class_id, scores, (left, top, right, bottom), part_box in parts:
            slices = part_box.get_slices(union)
            x_scale, y_scale = len(scores) / (right - left), len(scores) / (bottom - top)
            x = u[slices] * (2 * x_scale) - ((left + 1) * x_scale + 0.5)
            y = v[slices] * (2 * y_scale) - ((top + 1) * y_scale + 0.5)
            sampled.append((class_id, part_box, cv2.remap(scores, x, y, cv2.INTER_LINEAR)))
        return sampled

    def find_class_box(self, class_ids: Sequence[int]) -> Box:
        """A box that contains all pixels of `class_ids`."""
        if set(class_ids) <= set(self.label_set.part_class_ids):
            return Box.from_union(
                part.box for part in self._locate_parts(self._frame_box, class_ids)
            )
        return find_dense_box(self._output, class_ids, self._frame_box)


def _pack_class_ids(scores: np.ndarray, class_ids: np.ndarray | int) -> np.ndarray:
    """`scores` as int32, in place, with `class_ids` in their lowest byte.

    Positive floats sort as their bits do, so a maximum then gives the argmax, far faster than
    `np.argmax`.
    """
    packed = scores.view(np.int32)
    packed &= -256
    packed |= class_ids
    return packed


def _make_axes(box: Box, step: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """The `rows` and `columns` of `_warp_pixels` for every `step`-th pixel of `box`."""
    rows = np.arange(0, box.y1 - box.y0, step) * _Y_AXIS + np.reshape(box[:2], (2, 1))
    return rows, np.arange(0, box.x1 - box.x0, step) * _X_AXIS


def _sample_maps(maps: Sequence[np.ndarray], positions: np.ndarray) -> np.ndarray:
    """Dense maps at the [2, R, C] `positions` of `_warp_pixels`."""
    x, y = positions * len(maps[0]) - 0.5
    sampled = np.empty((len(maps), *x.shape), np.float32)
    for scores, output in zip(maps, sampled, strict=True):
        cv2.remap(scores, x, y, cv2.INTER_LINEAR, output, cv2.BORDER_REPLICATE)
    return sampled


class _FaceLabeler:
    """Finds the class with the highest score at each pixel of one face."""

    def __init__(self, output: FaceOutput, frame_box: Box):
        layout, dense_scores = output.scores.layout, output.scores.maps.dense_scores
        self._sampler = ScoreSampler(output, frame_box)
        self._face_from_frame = geometry.invert_transform(output.frame_from_face)
        foreground = dense_scores.sum(0)
        # Most faces have no hat, glasses or jewelry, and those maps need no sampling.
        indices = np.flatnonzero(dense_scores.max((1, 2)) > layout.min_dense_score)
        self._maps = [1 - foreground, *(dense_scores[index] for index in indices)]
        class_ids = [0, *(layout.label_set.dense_class_ids[index] for index in indices)]
        self._class_ids = np.array(class_ids, np.int32)[:, None, None]
        cells = Box.from_mask(foreground > _MIN_CROP_FOREGROUND)
        matrix, size = output.frame_from_face.tolist(), layout.dense_size
        self._box = _project_cells(matrix, cells, size, _FULL_WINDOW, frame_box)
        self._is_clipped = _exceeds_face_range(self._face_from_frame, self._box)
        # A block is about one cell, so no region of the maps fits between its corners.
        self._block_px = max(1, round(2 * geometry.get_scale(output.frame_from_face) / size + 0.4))

    def _find_dense_labels(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        positions = _warp_pixels(self._face_from_frame, rows, columns)
        packed = _pack_class_ids(_sample_maps(self._maps, positions), self._class_ids)
        labels = packed.max(0).astype(np.uint8)
        if self._is_clipped:
            tanh_u, tanh_v = np.abs(2 * positions - 1)
            labels *= (tanh_u <= math.tanh(MAX_FACE_U)) & (tanh_v <= math.tanh(MAX_FACE_V))
        return labels

    def _label_dense_classes(self) -> np.ndarray:
        """Label the corners of square blocks, then each pixel of the blocks on a boundary."""
        box, step = self._box, self._block_px
        if step == 1:
            return self._find_dense_labels(*_make_axes(box))
        corner_box = box._replace(x1=box.x1 + step, y1=box.y1 + step)
        corners = self._find_dense_labels(*_make_axes(corner_box, step))
        first = corners[:-1, :-1]
        is_mixed = (first != corners[1:, :-1]) | (first != corners[:-1, 1:])
        is_mixed |= first != corners[1:, 1:]
        labels = first.repeat(step, 1).repeat(step, 0)
        offsets = np.indices((step, step)).reshape(2, -1)[::-1]
        block_indices = np.flatnonzero(is_mixed)
        for start in range(0, len(block_indices), _MAX_GRID_COLUMNS):
            rows, columns = np.divmod(block_indices[start:][:_MAX_GRID_COLUMNS], first.shape[1])
            origins = np.array([columns, rows]) * step
            strides = 1, labels.shape[1]
            pixel_indices = np.add.outer(strides @ offsets, strides @ origins)
            block_labels = self._find_dense_labels(offsets + np.reshape(box[:2], (2, 1)), origins)
            labels.ravel()[pixel_indices] = block_labels
        return np.ascontiguousarray(labels[box.get_slices(box)])

    def _label_parts(self, labels: np.ndarray) -> None:
        """Relabel skin where a part has a higher score than every other part and than skin."""
        if not (parts := self._sampler.sample_parts(self._box)):
            return
        box = Box.from_union(part_box for _, part_box, _ in parts)
        total, highest = np.zeros(box.shape, np.float32), np.zeros(box.shape, np.int32)
        for class_id, part_box, scores in parts:
            slices = part_box.get_slices(box)
            total[slices] += scores
            np.maximum(highest[slices], _pack_class_ids(scores, class_id), out=highest[slices])
        # Skin's score is 1 less the sum of the parts'.
        total += highest.view(np.float32)
        region = labels[box.get_slices(self._box)]
        is_part = (total > 1) & (region == self._sampler.label_set.dense_class_ids[0])
        cv2.copyTo(highest.astype(np.uint8), is_part.view(np.uint8), region)

    def compute_crop(self) -> LabelCrop:
        if self._box.is_empty:
            return LabelCrop(self._box, np.zeros(self._box.shape, np.uint8))
        labels = self._label_dense_classes()
        self._label_parts(labels)
        return LabelCrop(self._box, labels)


def _sample_foreground(output: FaceOutput, box: Box) -> np.ndarray:
    positions = _warp_pixels(geometry.invert_transform(output.frame_from_face), *_make_axes(box))
    return _sample_maps([output.scores.maps.dense_scores.sum(0)], positions)[0]


def _resolve_overlaps(crops: Sequence[LabelCrop], outputs: Sequence[FaceOutput]) -> list[LabelCrop]:
    """Assign each pixel to the face with the highest foreground score (Lin et al. 2019, 4.3)."""
    labels = [crop.labels for crop in crops]
    for (i, first), (j, second) in itertools.combinations(enumerate(crops), 2):
        if not first.box.overlaps(second.box):
            continue
        overlap = first.box.intersect(second.box)
        is_shared = first.labels[overlap.get_slices(first.box)] > 0
        is_shared &= second.labels[overlap.get_slices(second.box)] > 0
        if (bounds := Box.from_mask(is_shared)).is_empty:
            continue
        is_shared, (x, y) = is_shared[bounds.get_slices()], overlap[:2]
        box = Box(x + bounds.x0, y + bounds.y0, x + bounds.x1, y + bounds.y1)
        is_second_higher = _sample_foreground(outputs[j], box) > _sample_foreground(outputs[i], box)
        labels[i], labels[j] = labels[i].copy(), labels[j].copy()
        labels[i][box.get_slices(first.box)][is_shared & is_second_higher] = 0
        labels[j][box.get_slices(second.box)][is_shared & ~is_second_higher] = 0
    return [LabelCrop(crop.box, own) for crop, own in zip(crops, labels, strict=True)]


def compute_label_crops(
    outputs: Sequence[FaceOutput], frame_box: Box, refine: LabelRefiner | None = None
) -> list[LabelCrop]:
    """The labels of each face of a frame. No two crops label the same pixel."""
    for output in outputs:
        if "labels" not in output.scores.cache:
            crop = _FaceLabeler(output, frame_box).compute_crop()
            if refine and not crop.box.is_empty:
                crop = LabelCrop(crop.box, refine(crop, output))
            output.scores.cache["labels"] = crop
    return _resolve_overlaps([output.scores.cache["labels"] for output in outputs], outputs)
