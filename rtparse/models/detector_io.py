"""The detector's tensors: from an image to input tiles, and from dense outputs to detections.

The network finds faces of about 12 to 96 px. It runs on every second level of the image pyramid,
so a face that is too large for one level is in range on the next.
"""

import functools
import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

import cv2
import numpy as np

from rtparse.core import geometry
from rtparse.core.box import Box
from rtparse.core.face import Detection
from rtparse.core.image import FrameImage

STRIDE = 8
OUTPUT_CHANNEL_COUNT = 15
# Centers are predicted in these units, and sizes as logarithms of their ratio to it.
UNIT_PX = 32.0
SIDE_MULTIPLE = 16
# A larger pyramid level is split into tiles, which bounds the network's memory.
MAX_TILE_SIDE = 2048
# A GPU backend runs tiles up to this side in batches of up to `MAX_TILE_BATCH`.
MAX_BATCHED_TILE_SIDE, MAX_TILE_BATCH = 1024, 4
# The context around a tile's core, which covers the network's effective receptive field.
_TILE_MARGIN_PX = 128
_MIN_LEVEL_SIDE = 14
# Candidates over the first IoU are averaged. Of two faces over the second, the weaker is dropped.
CLUSTER_IOU, MAX_FACE_IOU = 0.5, 0.35


class Tile(NamedTuple):
    """One input of the detector. Both boxes are in the pixels of the pyramid level."""

    level: int
    box: Box
    # The part of `box` whose outputs are used. The cores of a level partition it.
    core: Box

    @property
    def input_shape(self) -> tuple[int, int]:
        """The height and width of `box` after padding."""
        height, width = self.box.shape
        return _round_up_side(height), _round_up_side(width)


class TileRequest(NamedTuple):
    image: FrameImage
    tile: Tile


def get_cell_centers_px(cells: np.ndarray) -> np.ndarray:
    return cells * STRIDE + (STRIDE - 1) / 2


def _round_up_side(side: float) -> int:
    return math.ceil(side / SIDE_MULTIPLE) * SIDE_MULTIPLE


def pad_image(rgb: np.ndarray) -> np.ndarray:
    """Pad with black, below and on the right, to multiples of `SIDE_MULTIPLE`."""
    below, right = (_round_up_side(side) - side for side in rgb.shape[:2])
    return cv2.copyMakeBorder(rgb, 0, below, 0, right, cv2.BORDER_CONSTANT)


def select_pyramid_levels(height: int, width: int, first_level: int) -> list[int]:
    """The levels to search. If `first_level` is too small for a face, the last that is not."""
    last_level = (min(height, width) // _MIN_LEVEL_SIDE).bit_length() - 1
    return list(range(max(0, min(first_level, last_level)), last_level + 1, 2))


def _split_axis(length: int) -> list[tuple[int, int, int, int]]:
    """The start and end of each tile, then of its core. The tiles have one padded length."""
    padded_length, overlap = _round_up_side(length), 2 * _TILE_MARGIN_PX
    count = max(1, math.ceil((padded_length - overlap) / (MAX_TILE_SIDE - overlap)))
    side = _round_up_side((padded_length + (count - 1) * overlap) / count)
    starts = [min(index * (side - overlap), padded_length - side) for index in range(count)]
    core_edges = [0, *(start + _TILE_MARGIN_PX for start in starts[1:]), padded_length]
    return [
        (start, min(start + side, length), *core)
        for start, core in zip(starts, itertools.pairwise(core_edges), strict=True)
    ]


@functools.lru_cache(maxsize=64)
def plan_tiles(height: int, width: int, first_level: int) -> tuple[Tile, ...]:
    """Every input that the detector needs for an image."""
    return tuple(
        Tile(level, Box(x0, y0, x1, y1), Box(core_x0, core_y0, core_x1, core_y1))
        for level in select_pyramid_levels(height, width, first_level)
        for y0, y1, core_y0, core_y1 in _split_axis(height >> level)
        for x0, x1, core_x0, core_x1 in _split_axis(width >> level)
    )


def _decode_tile(tile: Tile, output: np.ndarray, threshold: float) -> np.ndarray:
    """One tile's rows of `decode_candidates`.

    The channels are the score's logit, the center's offset from the cell, the logarithms of width
    and height, and each landmark's offset from the center in units of the face's size.
    """
    output = output[:, *tile.core.get_slices(tile.box, STRIDE)]
    rows, columns = np.nonzero(output[0] > math.log(threshold / (1 - threshold)))
    if not len(rows):
        return np.zeros((0, OUTPUT_CHANNEL_COUNT))
    cells = output[:, rows, columns].T.astype(float)
    cell_centers = get_cell_centers_px(np.column_stack([columns, rows])) + tile.core[:2]
    centers = cell_centers + cells[:, 1:3] * UNIT_PX
    sides = np.exp(cells[:, 3:5].clip(-3, 3)) * UNIT_PX
    offsets = cells[:, 5:].reshape(-1, 5, 2) * np.sqrt(sides.prod(1))[:, None, None]
    points = centers[:, None] + np.hstack([-sides[:, None] / 2, sides[:, None] / 2, offsets])
    points = (points + 0.5) * 2**tile.level - 0.5
    return np.column_stack([1 / (1 + np.exp(-cells[:, 0])), points.reshape(-1, 14)])


def decode_candidates(outputs: Iterable[tuple[Tile, np.ndarray]], threshold: float) -> np.ndarray:
    """For each cell over `threshold`: its score, two corners and five landmarks, in frame px."""
    rows = [_decode_tile(tile, output, threshold) for tile, output in outputs]
    return np.vstack([np.zeros((0, OUTPUT_CHANNEL_COUNT)), *rows])


def transform_candidates(cells: np.ndarray, frame_from_view: np.ndarray) -> np.ndarray:
    """Rows of `decode_candidates`. A box is not rotated, since it is that of the upright face."""
    points = cells[:, 1:].reshape(-1, 7, 2)
    moved = geometry.transform_points(frame_from_view, points)
    half_sides = (points[:, 1] - points[:, 0]) / 2 * geometry.get_scale(frame_from_view)
    centers = moved[:, :2].mean(1)
    moved[:, 0], moved[:, 1] = centers - half_sides, centers + half_sides
    return np.column_stack([cells[:, 0], moved.reshape(-1, 14)])


def merge_candidates(
    candidates: np.ndarray, max_iou: float = MAX_FACE_IOU, *, keeps_nested: bool = False
) -> list[Detection]:
    """Weighted non-maximum suppression: the mean of each cluster, by descending score.

    A candidate that contains a higher-scoring face, or lies in one, needs `keeps_nested`.
    """
    candidates = candidates[np.argsort(-candidates[:, 0], kind="stable")]
    detections = []
    while len(candidates):
        boxes = candidates[:, 1:5]
        iou = geometry.compute_iou(boxes[0], boxes)[0]
        cluster = candidates[iou > CLUSTER_IOU]
        mean = np.average(cluster[:, 1:], axis=0, weights=cluster[:, 0] ** 2)
        detections.append(Detection(mean[:4], mean[4:].reshape(5, 2), float(candidates[0, 0])))
        is_distinct = iou <= max_iou
        if not keeps_nested:
            is_distinct &= geometry.compute_containment(boxes[0], boxes)[0] < 0.7
        candidates = candidates[is_distinct]
    return detections


def decode_detections(
    outputs: Iterable[tuple[Tile, np.ndarray]], threshold: float
) -> list[Detection]:
    """The faces in the network's output for each tile, by descending score."""
    return merge_candidates(decode_candidates(outputs, threshold))
