"""What to draw on one frame. The CPU and the CUDA renderer execute the same commands."""

import functools
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from rtparse.core import geometry
from rtparse.core.box import Box
from rtparse.core.face import Face
from rtparse.core.image import apply_color_matrix, invert_color_matrix
from rtparse.core.label_set import LabelSet
from rtparse.effects.spec import Effect

# An anonymized face is reduced to about this many cells across one face unit.
_CELLS_PER_FACE_UNIT = 4.5
# The Gaussian that `blur` applies to the cells.
BLUR_SIGMA_CELLS, BLUR_RADIUS_CELLS = 0.7, 3
_GOLDEN_RATIO = 0.618034


@dataclass(frozen=True)
class DrawOverlay:
    effect: Effect
    face_ids: tuple[int, ...]


@dataclass(frozen=True)
class ApplyFilter:
    """An effect under one face's refined matte, which only the host computes."""

    effect: Effect
    face_id: int


@dataclass(frozen=True)
class FilterBackground:
    """An effect under the matte of the whole frame that excludes the faces `face_ids`."""

    effect: Effect
    face_ids: tuple[int, ...]


@dataclass(frozen=True)
class DrawId:
    face: Face


@dataclass(frozen=True)
class LabelMask:
    """A face's pixels of the effect's classes.

    It is dilated by `radius` + 1 and box-filtered by `radius`, so each of them is opaque.
    """

    face_id: int
    radius: int


@dataclass(frozen=True)
class Shape:
    """The superellipse |u|^3 + |v|^3 <= 1, or the square max(|u|, |v|) <= 1, under a transform.

    Its opacity falls linearly in that norm's cube, to 0 at the norm 1 + `feather`.
    """

    frame_from_shape: np.ndarray
    feather: float = 0.0
    is_rectangle: bool = False

    @property
    def opacity_slope(self) -> float:
        return 1 / max((1 + self.feather) ** 3 - 1, 1e-3)

    def get_shape_from_box(self, box: Box) -> np.ndarray:
        """The transform from the pixels of an array that covers `box`."""
        return geometry.invert_transform(self.frame_from_shape - np.outer(box[:2], (0, 0, 1)))

    def get_bounds(self, frame_box: Box) -> Box:
        # The extent along an axis is the dual norm of that axis's row.
        order = 1 if self.is_rectangle else 1.5
        extents = (1 + self.feather) * np.linalg.norm(self.frame_from_shape[:, :2], order, axis=1)
        center = self.frame_from_shape[:, 2]
        (x0, y0), (x1, y1) = center - extents, center + extents
        return Box.from_corners(x0, y0, x1, y1, frame_box)


@dataclass(frozen=True)
class Redact:
    """Blur, pixelate or fill `box` under a mask with holes, for a face unit of `scale_px`."""

    effect: Effect
    box: Box
    mask: LabelMask | Shape
    scale_px: float
    holes: list[Shape] = field(default_factory=list)


DrawCommand = DrawOverlay | ApplyFilter | FilterBackground | DrawId | Redact


def get_cell_counts(effect: Effect, box: Box, scale_px: float) -> tuple[int, int]:
    """The columns and rows of the grid that a blur or a pixelation reduces `box` to."""
    cell_px = scale_px * effect.amount / _CELLS_PER_FACE_UNIT / (1 if effect.anonymizes else 2)
    rows, columns = (max(1, round(side / max(2.0, cell_px))) for side in box.shape)
    return columns, rows


@functools.lru_cache(maxsize=1024)
def _get_shaded_palette(label_set: LabelSet, face_id: int) -> np.ndarray:
    """The palette, darker or lighter by id. Golden-ratio steps separate consecutive ids."""
    shade = ((face_id - 1) * _GOLDEN_RATIO + 0.5) % 1 * 2 - 1
    palette = np.array(label_set.palette_rgb, float)
    return palette + 0.6 * abs(shade) * (255 * (shade > 0) - palette)


def convert_color(rgb: ArrayLike, rgb_from_samples: np.ndarray) -> np.ndarray:
    """RGB colors as the three rounded samples of an image."""
    return apply_color_matrix(np.asarray(rgb), invert_color_matrix(rgb_from_samples)).round()


def get_overlay_palette(
    label_set: LabelSet, face_id: int, rgb_from_samples: np.ndarray
) -> np.ndarray:
    """Each class's color for one face, as the samples of an image."""
    return convert_color(_get_shaded_palette(label_set, face_id), rgb_from_samples)
