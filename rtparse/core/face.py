"""A face as the detector finds it, and as a result reports it."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rtparse.core import geometry

# Beyond this many in a frame, the smallest faces are reported with a box and no labels.
MAX_PARSED_FACES = 255
# A typical upright face's box in face coordinates: its center, and the square root of its area.
_BOX_CENTER, _BOX_SIZE = np.array([0.0, 0.055]), 1.195
_BOX_SIDE_RATIOS = np.array([0.865, 1 / 0.865])
_MAX_ROLL_DIFFERENCE_RADIANS = math.radians(45)


class Face(NamedTuple):
    """A face in one frame."""

    id: int
    landmarks: np.ndarray  # 5x2 px: eye centers, nose center, mouth corners; viewer's left first
    box: np.ndarray  # x0, y0, x1, y1 px; it may extend beyond the frame
    score: float
    parsed: bool  # False: a box, but no labels


def get_box_scale(box: np.ndarray) -> float:
    """The pixels in one face unit that a face's box implies."""
    return float(np.sqrt((box[2:] - box[:2]).prod())) / _BOX_SIZE


@dataclass(frozen=True)
class Detection:
    box: np.ndarray  # x0, y0, x1, y1; its size is that of the face when upright
    landmarks_px: np.ndarray
    score: float

    @classmethod
    def from_box(cls, box: np.ndarray) -> "Detection":
        """An upright face that fills `box`."""
        scale = get_box_scale(box)
        origin = (box[:2] + box[2:]) / 2 - scale * _BOX_CENTER
        return cls(box, origin + scale * geometry.TEMPLATE, 1.0)

    @classmethod
    def from_landmarks(cls, landmarks_px: np.ndarray) -> "Detection":
        frame_from_face = geometry.estimate_face_transform(landmarks_px)
        center = geometry.transform_points(frame_from_face, _BOX_CENTER)
        half_sides = geometry.get_scale(frame_from_face) * _BOX_SIZE / 2 * _BOX_SIDE_RATIOS
        return cls(np.hstack([center - half_sides, center + half_sides]), landmarks_px, 1.0)

    @property
    def frame_from_face(self) -> np.ndarray:
        """The transform that fits the landmarks, with its scale clamped to near the box's."""
        box_scale = get_box_scale(self.box)
        return estimate_clamped_transform(self.landmarks_px, 0.85 * box_scale, 1.2 * box_scale)

    def has_similar_roll(self, other: "Detection") -> bool:
        roll, other_roll = (geometry.get_roll(item.frame_from_face) for item in (self, other))
        return abs(math.remainder(roll - other_roll, math.tau)) < _MAX_ROLL_DIFFERENCE_RADIANS


def estimate_clamped_transform(
    landmarks_px: np.ndarray, min_scale: float, max_scale: float
) -> np.ndarray:
    """`frame_from_face` for the landmarks, with a scale from `min_scale` to `max_scale`."""
    fitted = geometry.estimate_face_transform(landmarks_px)
    scale = min(max(geometry.get_scale(fitted), min_scale), max_scale)
    return geometry.make_centered_transform(scale, geometry.get_roll(fitted), landmarks_px.mean(0))
