"""Similarity transforms, the coordinates of RoI tanh-warping (Lin et al. 2019, 3.1), and IoU.

There are three coordinate spaces:

- frame: pixels of the image, with the center of pixel (column i, row j) at (i, j).
- face: the paper's template space. `frame_from_face` is a 2x3 similarity transform.
- warped: tanh of face coordinates. Cell i of an n-cell axis is centered on (2i + 1) / n - 1.
"""

import functools
import math

import numpy as np

# Eye centers, nose and mouth corners, the viewer's left first.
TEMPLATE = np.array([(-0.25, -0.1), (0.25, -0.1), (0.0, 0.1), (-0.15, 0.4), (0.15, 0.4)])
# No pixel is labeled further than this from the face's origin along u and v. An outermost cell of
# the warp extends without end, so a false score there would streak sideways, where hair is rare.
MAX_FACE_U, MAX_FACE_V = 2.0, 4.0

_EYE_TO_MOUTH_DISTANCE = 0.5
_TEMPLATE_MEAN = TEMPLATE.mean(0)
_CENTERED_TEMPLATE = (TEMPLATE - _TEMPLATE_MEAN) @ (1, 1j)
_TEMPLATE_SQUARED_NORM = np.vdot(_CENTERED_TEMPLATE, _CENTERED_TEMPLATE)


def make_similarity(scale: float, roll_radians: float, origin: np.ndarray) -> np.ndarray:
    cos, sin = scale * math.cos(roll_radians), scale * math.sin(roll_radians)
    return np.array([(cos, -sin, origin[0]), (sin, cos, origin[1])])


def estimate_face_transform(landmarks_px: np.ndarray) -> np.ndarray:
    """`frame_from_face`: the least-squares similarity from the template to the landmarks.

    In profile the eyes coincide and the fitted scale collapses, while the distance from eyes to
    mouth is unchanged, so that distance sets a lower bound on the scale.
    """
    points = landmarks_px @ (1, 1j)
    center = points.mean()
    scaled_rotation = np.vdot(_CENTERED_TEMPLATE, points - center) / _TEMPLATE_SQUARED_NORM
    eye_to_mouth_px = abs(points[3] + points[4] - points[0] - points[1]) / 2
    scale = max(abs(scaled_rotation), 0.9 * eye_to_mouth_px / _EYE_TO_MOUTH_DISTANCE)
    roll = math.atan2(scaled_rotation.imag, scaled_rotation.real)
    return make_centered_transform(scale, roll, np.array([center.real, center.imag]))


def make_centered_transform(scale: float, roll_radians: float, center_px: np.ndarray) -> np.ndarray:
    """The `frame_from_face` that maps the mean of the template to `center_px`."""
    frame_from_face = make_similarity(scale, roll_radians, center_px)
    frame_from_face[:, 2] -= frame_from_face[:, :2] @ _TEMPLATE_MEAN
    return frame_from_face


def get_scale(frame_from_face: np.ndarray) -> float:
    """Pixels in one face unit."""
    return math.hypot(frame_from_face[0, 0], frame_from_face[1, 0])


def get_roll(frame_from_face: np.ndarray) -> float:
    return math.atan2(frame_from_face[1, 0], frame_from_face[0, 0])


def transform_points(matrix: np.ndarray, points: np.ndarray) -> np.ndarray:
    return points @ matrix[:, :2].T + matrix[:, 2]


def invert_transform(matrix: np.ndarray) -> np.ndarray:
    (a, b, x), (c, d, y) = matrix.tolist()
    return np.array([(d, -b, b * y - d * x), (-c, a, c * x - a * y)]) / (a * d - b * c)


def compose_transforms(second: np.ndarray, first: np.ndarray) -> np.ndarray:
    """The matrix that applies `first`, then `second`."""
    result = second[:, :2] @ first
    result[:, 2] += second[:, 2]
    return result


def downscale_transform(frame_from_source: np.ndarray, factor: float) -> np.ndarray:
    """The same transform into a copy of the frame that is `factor` times smaller."""
    result = frame_from_source / factor
    result[:, 2] += 0.5 / factor - 0.5
    return result


def get_grid_centers(size: int) -> np.ndarray:
    """The warped coordinate of each cell along one axis."""
    return (2 * np.arange(size) + 1) / size - 1


@functools.cache
def get_face_coordinates(size: int) -> np.ndarray:
    """The face coordinate of each warped cell along one axis."""
    return np.arctanh(get_grid_centers(size))


def make_remap_grid(
    matrix: np.ndarray, xs: np.ndarray, ys: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """`matrix` applied to the grid of `xs` and `ys`, as the two maps of `cv2.remap`."""
    map_x, map_y = (
        np.add.outer((b * ys + c).astype(np.float32), (a * xs).astype(np.float32))
        for a, b, c in matrix
    )
    return map_x, map_y


def compute_areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., 2:] - boxes[..., :2]).prod(-1)


def _compute_pairwise_areas(
    boxes_a: np.ndarray, boxes_b: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The areas of the intersections, of `boxes_a` as a column and of `boxes_b` as a row."""
    a, b = boxes_a.reshape(-1, 1, 4), boxes_b.reshape(1, -1, 4)
    sides = np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])
    return np.maximum(sides, 0).prod(-1), compute_areas(a), compute_areas(b)


def compute_iou(boxes_a: np.ndarray, boxes_b: np.ndarray) -> np.ndarray:
    """Intersection over union of each pair of x0, y0, x1, y1 boxes."""
    intersection, area_a, area_b = _compute_pairwise_areas(boxes_a, boxes_b)
    return intersection / np.maximum(area_a + area_b - intersection, 1e-9)


def has_overlap(box: np.ndarray, boxes: np.ndarray, iou_threshold: float) -> bool:
    """Whether the IoU of `box` with any of `boxes` exceeds `iou_threshold`."""
    return bool((compute_iou(box, boxes) > iou_threshold).any())


def compute_coverage(boxes_a: np.ndarray, boxes_b: np.ndarray) -> np.ndarray:
    """The fraction of each of `boxes_a` that is inside each of `boxes_b`."""
    intersection, area_a, _ = _compute_pairwise_areas(boxes_a, boxes_b)
    return intersection / np.maximum(area_a, 1e-9)


def compute_containment(boxes_a: np.ndarray, boxes_b: np.ndarray) -> np.ndarray:
    """Intersection over the smaller area of each pair of x0, y0, x1, y1 boxes."""
    intersection, area_a, area_b = _compute_pairwise_areas(boxes_a, boxes_b)
    return intersection / np.maximum(np.minimum(area_a, area_b), 1e-9)
