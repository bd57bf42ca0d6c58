"""Decides when the CPU backend may skip the parser, because a face has barely changed.

It compares blocks of the warped images and no scores, so it is the same for every label set.
"""

import functools
from typing import NamedTuple

import cv2
import numpy as np

from rtparse.core.geometry import get_grid_centers

MAX_SKIPPED_FRAMES = 5
# The difference of any block, in 8-bit intensity, from which an output is not reused as it is, and
# from which it is not propagated along the flow. Both are under one warped pixel of motion.
_REUSE_THRESHOLD, _PROPAGATION_THRESHOLD = 8, 10
# A dim face changes little even when it blinks, so both fall in proportion under this contrast.
_MIN_FULL_CONTRAST = 30
# The half-width and half-height of the brows, eyes, nose and mouth, and the height of their center,
# in warped coordinates. Only these parts change quickly, so both thresholds rise outside them.
_PARTS_HALF_SIZE, _PARTS_CENTER_Y = np.array([0.45, 0.47]), 0.1
# The factors of the thresholds, by distance from the parts. The outermost blocks alias.
_PART_DISTANCES, _THRESHOLD_FACTORS = (0.0, 0.2, 0.4, 0.5), (1, 2.5, 2.5, 8)


@functools.cache
def _make_block_weights(size: int) -> np.ndarray:
    """[size, size, 3] uint8: 255 divided by the factor of each block's thresholds."""
    x = y = get_grid_centers(size)
    x_distances, y_distances = np.abs([x, y - _PARTS_CENTER_Y]) - _PARTS_HALF_SIZE[:, None]
    distances = np.maximum.outer(y_distances, x_distances)
    factors = np.interp(distances, _PART_DISTANCES, _THRESHOLD_FACTORS)
    return np.dstack([255 / factors] * 3).astype(np.uint8)


class Blocks(NamedTuple):
    """The colors of a warped image, low-pass filtered to half the size of a dense map."""

    colors: np.ndarray

    @classmethod
    def from_image(cls, image: np.ndarray) -> "Blocks":
        """`image` has the size of a dense map."""
        return cls(cv2.pyrDown(image))

    def _matches(self, other: "Blocks", threshold: float) -> bool:
        differences = cv2.absdiff(self.colors, other.colors)
        weights = _make_block_weights(len(differences))
        difference = cv2.norm(cv2.multiply(differences, weights, scale=1 / 255), cv2.NORM_INF)
        if difference >= threshold:
            return False
        margin = len(self.colors) // 3
        contrast = cv2.meanStdDev(self.colors[margin:-margin, margin:-margin])[1].max()
        return difference <= threshold * float(contrast) / _MIN_FULL_CONTRAST

    def allows_reuse(self, previous: "Blocks") -> bool:
        return self._matches(previous, _REUSE_THRESHOLD)

    def allows_propagation(self, keyframe_image: np.ndarray) -> bool:
        """`keyframe_image` is already warped along the flow."""
        return self._matches(Blocks.from_image(keyframe_image), _PROPAGATION_THRESHOLD)
