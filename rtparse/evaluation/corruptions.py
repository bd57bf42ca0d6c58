"""Test-time corruptions that simulate video, for measuring robustness.

Each takes an `AnnotatedFace` whose labels have the size of its image.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np

from rtparse.core import geometry
from rtparse.core.label_set import LabelSet
from rtparse.datasets import photometric
from rtparse.datasets.images import get_image_size
from rtparse.datasets.occlusion import composite_images, render_occluder
from rtparse.datasets.segmentation import AnnotatedFace


class CorruptionContext(NamedTuple):
    other_face: AnnotatedFace  # supplies textures and second faces
    label_set: LabelSet
    rng: np.random.Generator


def warp_annotated_face(
    face: AnnotatedFace, matrix: np.ndarray, size: tuple[int, int]
) -> AnnotatedFace:
    """Apply the affine `matrix` to the image, the landmarks and the labels."""
    return AnnotatedFace(
        cv2.warpAffine(face.rgb, matrix, size, flags=cv2.INTER_CUBIC),
        geometry.transform_points(matrix, face.landmarks_px),
        cv2.warpAffine(face.get_labels(), matrix, size, flags=cv2.INTER_NEAREST),
    )


def align_annotated_face(
    face: AnnotatedFace, output_from_face: np.ndarray, size: tuple[int, int]
) -> AnnotatedFace:
    """Warp `face` so that its `frame_from_face` becomes `output_from_face`."""
    face_from_frame = geometry.invert_transform(face.frame_from_face)
    matrix = geometry.compose_transforms(output_from_face, face_from_frame)
    return warp_annotated_face(face, matrix, size)


def _downscale_image(face: AnnotatedFace, max_scale_px: float) -> np.ndarray:
    factor = min(1.0, max_scale_px / face.scale_px)
    return cv2.resize(face.rgb, None, fx=factor, fy=factor, interpolation=cv2.INTER_AREA)


def _reduce_resolution(scale_px: int, face: AnnotatedFace, _: CorruptionContext) -> AnnotatedFace:
    return replace(face, rgb=_downscale_image(face, scale_px))


def _add_motion_blur(face: AnnotatedFace, context: CorruptionContext) -> AnnotatedFace:
    angle = context.rng.uniform(0, math.pi)
    return replace(face, rgb=photometric.apply_motion_blur(face.rgb, 0.06 * face.scale_px, angle))


def _compress_image(face: AnnotatedFace, _: CorruptionContext) -> AnnotatedFace:
    return replace(face, rgb=photometric.compress_jpeg(_downscale_image(face, 160), quality=10))


def _reduce_exposure(face: AnnotatedFace, context: CorruptionContext) -> AnnotatedFace:
    underexposed = photometric.apply_tone_curve(_downscale_image(face, 160), 1.3, np.full(3, 0.3))
    return replace(face, rgb=photometric.add_noise(underexposed, 4, context.rng))


def _rotate_roll(degrees: float, face: AnnotatedFace, context: CorruptionContext) -> AnnotatedFace:
    size = np.array(get_image_size(face.rgb))
    diagonal_px = int(np.hypot(*size))
    roll_radians = math.radians(degrees) * context.rng.choice((-1, 1))
    matrix = geometry.make_similarity(1, roll_radians, np.zeros(2))
    matrix[:, 2] = diagonal_px / 2 - matrix[:, :2] @ size / 2
    return warp_annotated_face(face, matrix, (diagonal_px, diagonal_px))


def _add_occluder(face: AnnotatedFace, context: CorruptionContext) -> AnnotatedFace:
    rng, other_rgb, labels = context.rng, context.other_face.rgb, face.get_labels()
    center_px = geometry.transform_points(face.frame_from_face, rng.normal((0, 0.45), 0.15))
    texture = cv2.resize(other_rgb[: len(other_rgb) // 4], get_image_size(face.rgb))
    skin_rgb = face.rgb[labels == context.label_set.dense_class_ids[0]].mean(0)
    occluder, alpha = render_occluder(texture, skin_rgb, center_px, face.scale_px, rng)
    rgb = composite_images(face.rgb, occluder, alpha)
    return replace(face, rgb=rgb, labels=labels * (alpha < 128))


def _add_second_face(face: AnnotatedFace, context: CorruptionContext) -> AnnotatedFace:
    offset = np.array([1.1 * context.rng.choice((-1, 1)), 0])
    face_from_second = geometry.make_similarity(1, 0, offset)
    frame_from_second = geometry.compose_transforms(face.frame_from_face, face_from_second)
    second = align_annotated_face(context.other_face, frame_from_second, get_image_size(face.rgb))
    alpha = ((second.get_labels() > 0) & (face.get_labels() == 0)) * np.uint8(255)
    return replace(face, rgb=composite_images(face.rgb, second.rgb, cv2.blur(alpha, (3, 3))))


def _truncate_face(face: AnnotatedFace, context: CorruptionContext) -> AnnotatedFace:
    """Crop the image at the outer corner of one eye."""
    center_x, half_width = face.landmarks_px[:2, 0].mean(), 0.35 * face.scale_px
    if context.rng.random() < 0.5:
        columns = slice(max(0, int(center_x - half_width)), None)
    else:
        columns = slice(int(center_x + half_width))
    return replace(face, rgb=face.rgb[:, columns], labels=face.get_labels()[:, columns])


def _crop_tightly(face: AnnotatedFace, _: CorruptionContext) -> AnnotatedFace:
    """A square crop with the eyes a quarter of its width apart, as in aligned face data sets."""
    crop_from_face = geometry.make_similarity(256, 0, np.array([256, 270]))
    return align_annotated_face(face, crop_from_face, (512, 512))


CORRUPTIONS: dict[str, Callable[[AnnotatedFace, CorruptionContext], AnnotatedFace]] = {
    "clean": lambda face, _: face,
    "face 64 px wide": functools.partial(_reduce_resolution, 64),
    "face 32 px wide": functools.partial(_reduce_resolution, 32),
    "motion blur": _add_motion_blur,
    "heavy compression": _compress_image,
    "low light": _reduce_exposure,
    "roll 30°": functools.partial(_rotate_roll, 30),
    "roll 60°": functools.partial(_rotate_roll, 60),
    "occluder": _add_occluder,
    "second face touching": _add_second_face,
    "cut by the frame": _truncate_face,
    "tight crop": _crop_tightly,
}
