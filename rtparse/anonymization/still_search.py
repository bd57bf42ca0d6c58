"""Searches several views of a still image, which has no adjacent frames to fill a miss from."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np

from rtparse.anonymization.search import Candidate, merge_cells, plan_all_levels
from rtparse.core import geometry
from rtparse.core.image import FrameImage, Image
from rtparse.inference.redetection import generate_quarter_turns
from rtparse.models.detector_io import (
    CLUSTER_IOU,
    Tile,
    TileRequest,
    decode_candidates,
    plan_tiles,
    transform_candidates,
)
from rtparse.stream import Stream

# An image up to this area is also searched at twice its size, for faces from about 8 px.
_MAX_ENLARGED_AREA_PX = 2**20
# The mirrored view has at most this many pixels on a side, and then this border.
_MIRRORED_SIDE_PX, _MIRRORED_BORDER_PX = 384, 48
# A face in it counts if it has this size in the image, and its center is within this fraction of
# that from an edge. Small symmetric patterns often resemble a face.
_MIN_MIRRORED_SIDE_PX, _MAX_EDGE_DISTANCE = 32, 0.25


class _View(NamedTuple):
    image: Image
    tiles: list[Tile]
    frame_from_view: np.ndarray
    # Of its scores, in a candidate's support.
    weight: float = 0.25
    is_mirrored: bool = False


def _resize_image(rgb: np.ndarray, factor: float) -> tuple[np.ndarray, np.ndarray]:
    """Also returns the transform from the new pixels to the old."""
    interpolation = cv2.INTER_CUBIC if factor > 1 else cv2.INTER_AREA
    resized = cv2.resize(rgb, None, fx=factor, fy=factor, interpolation=interpolation)
    return resized, geometry.downscale_transform(np.eye(2, 3), factor)


def _generate_views(rgb: np.ndarray) -> Iterator[_View]:
    if math.prod(rgb.shape[:2]) <= _MAX_ENLARGED_AREA_PX:
        enlarged, frame_from_view = _resize_image(rgb, 2)
        tiles = [tile for tile in plan_tiles(*enlarged.shape[:2], 0) if tile.level == 0]
        yield _View(Image((enlarged,)), tiles, frame_from_view, weight=0.5)
    # Its mirror image completes a face that an edge, such as a panorama's seam, cuts in half.
    factor = min(1, max(_MIRRORED_SIDE_PX / max(rgb.shape[:2]), 1 / min(rgb.shape[:2])))
    reduced, frame_from_view = _resize_image(rgb, factor)
    border = _MIRRORED_BORDER_PX
    image = Image(
        (cv2.copyMakeBorder(reduced, border, border, border, border, cv2.BORDER_REFLECT),)
    )
    frame_from_view[:, 2] -= border / factor
    yield _View(image, plan_all_levels(image), frame_from_view, is_mirrored=True)
    for rotated, frame_from_view in generate_quarter_turns(rgb, np.eye(2, 3)):
        image = Image((rotated,))
        yield _View(image, plan_all_levels(image), frame_from_view)


def _select_cells_on_edges(cells: np.ndarray, image: FrameImage) -> np.ndarray:
    centers, sides = (cells[:, 1:3] + cells[:, 3:5]) / 2, cells[:, 3:5] - cells[:, 1:3]
    # Negative outside the image.
    depths = np.minimum(centers, image.shape[::-1] - centers) / sides
    is_on_edge = np.abs(depths.min(1)) <= _MAX_EDGE_DISTANCE
    return cells[is_on_edge & (sides.min(1) >= _MIN_MIRRORED_SIDE_PX)]


def search_still_image(stream: Stream, image: FrameImage, threshold: float) -> list[Candidate]:
    all_cells, weights = [], []
    for view in _generate_views(image.to_host().to_rgb()):
        loaded_image = stream.backend.load_image(view.image)
        requests = [TileRequest(loaded_image, tile) for tile in view.tiles]
        outputs = (
            future.result() for future in stream.backend.detect_faces(requests, stream.timer)
        )
        cells = decode_candidates(zip(view.tiles, outputs, strict=True), threshold)
        cells = transform_candidates(cells, view.frame_from_view)
        all_cells.append(_select_cells_on_edges(cells, image) if view.is_mirrored else cells)
        weights += [view.weight] * len(all_cells[-1])
    return merge_cells(np.vstack(all_cells), np.array(weights), CLUSTER_IOU)
