"""Selects the sources and the random parameters of the parser's batches, on the host."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

from rtparse.core import geometry
from rtparse.core.label_set import LabelSet
from rtparse.datasets.detection import DetectionAnnotations
from rtparse.datasets.head_covering import draw_head_covering
from rtparse.datasets.images import get_image_size, read_rgb_cached
from rtparse.datasets.occlusion import draw_surgical_mask, render_hand_photo, render_occluder
from rtparse.datasets.segmentation import (
    LANDMARK_FLIP_PERMUTATION,
    UNKNOWN_LABEL,
    AnnotatedFace,
    find_class_ids,
    flip_class_ids,
)
from rtparse.datasets.yaw import rotate_yaw
from rtparse.training.batched_warp import Layer, create_image_layer, create_label_layer
from rtparse.training.hard_negatives import HardNegative
from rtparse.training.labeled_source import LabeledFaceSampler, LabeledSource
from rtparse.training.lighting import sample_lighting
from rtparse.training.parser_augmentation import (
    AugmentedTransform,
    crop_to_warp,
    prepare_source,
    sample_edge_distances,
    sample_transform,
)
from rtparse.training.parser_rendering import BatchSpec, SampleSpec, SecondFace, collate_specs

_MIN_UNLABELED_FACE_PX = 24
_UNKNOWN_LANDMARKS = np.full((5, 2), np.nan)


def _compute_frontality(landmarks_px: np.ndarray) -> float:
    """The distance between the eyes relative to the template's: 1 if frontal, 0 in profile."""
    eye_distance_px = np.linalg.norm(landmarks_px[1] - landmarks_px[0])
    scale_px = geometry.get_scale(geometry.estimate_face_transform(landmarks_px))
    return float(2 * eye_distance_px / scale_px)


def _select_usable_landmarks(annotations: DetectionAnnotations) -> np.ndarray:
    widths = annotations.boxes[:, 2] - annotations.boxes[:, 0]
    return annotations.landmarks_px[annotations.has_landmarks & (widths >= _MIN_UNLABELED_FACE_PX)]


def _has_hair_at_border(labels: np.ndarray, label_set: LabelSet) -> bool:
    border = np.hstack([labels[0], labels[-1], labels[:, 0], labels[:, -1]])
    return bool(np.isin(border, find_class_ids(label_set, "hair")).any())


def _estimate_skin_color(face: AnnotatedFace, label_set: LabelSet) -> np.ndarray:
    is_skin = face.get_labels()[::8, ::8] == label_set.dense_class_ids[0]
    return np.array(cv2.mean(face.rgb[::8, ::8], is_skin.view(np.uint8))[:3])


class ParserSampler:
    """Unlabeled faces and negatives train only the landmarks and the face score."""

    def __init__(
        self,
        size: int,
        rng: np.random.Generator,
        sources: Sequence[LabeledSource],
        background_paths: Sequence[Path] = (),
        annotations: Sequence[DetectionAnnotations] = (),
        hard_negatives: Sequence[HardNegative] = (),
        hand_paths: Sequence[Path] = (),
        *,
        second_face_probability: float = 0.12,
    ):
        self._size, self._rng, self._second_face_probability = size, rng, second_face_probability
        self._samplers = [LabeledFaceSampler(source, rng) for source in sources]
        self._face_samplers = [item for item in self._samplers if not item.source.is_hair_only]
        self._label_set_count = 1 + max(item.source.label_group for item in self._face_samplers)
        self._cumulative_shares = np.cumsum([source.share for source in sources])
        self._background_paths, self._hand_paths = background_paths, hand_paths
        self._annotations, self._hard_negatives = annotations, hard_negatives
        self._unlabeled_images = [
            (item.path, landmarks_px)
            for item in annotations
            if len(landmarks_px := _select_usable_landmarks(item))
        ]

    def generate_batches(self, batch_size: int) -> Iterator[BatchSpec]:
        unlabeled_count = batch_size // 8 if self._unlabeled_images else 0
        negative_count = max(1, batch_size // 8)
        while True:
            specs = self.sample_labeled_specs(batch_size - unlabeled_count - negative_count)
            specs += [self._create_unlabeled_spec() for _ in range(unlabeled_count)]
            specs += [self._create_negative_spec() for _ in range(negative_count)]
            yield collate_specs(specs, self._label_set_count)

    def sample_labeled_specs(self, count: int) -> list[SampleSpec]:
        """Systematic sampling gives each source its share of `count`, to within one face."""
        positions = (np.arange(count) + self._rng.random()) / count * self._cumulative_shares[-1]
        indices = np.searchsorted(self._cumulative_shares[:-1], positions, side="right")
        return [self._create_labeled_spec(self._samplers[index]) for index in indices]

    def _choose_item[T](self, items: Sequence[T]) -> T:
        return items[int(self._rng.integers(len(items)))]

    def _sample_labeled_face(self) -> AnnotatedFace:
        return self._choose_item(self._face_samplers).sample_face()

    def _sample_unlabeled_face(self) -> AnnotatedFace:
        """Profiles are oversampled, because labeled data sets lack them."""
        while True:
            path, faces = self._choose_item(self._unlabeled_images)
            candidates = faces[self._rng.integers(len(faces), size=2)]
            landmarks_px = min(candidates, key=_compute_frontality)
            if _compute_frontality(landmarks_px) <= 0.75 or self._rng.random() >= 0.75:
                return AnnotatedFace(read_rgb_cached(path), landmarks_px)

    def _sample_texture(self) -> np.ndarray:
        """An image without a face."""
        if not self._background_paths or self._rng.random() < 0.15:
            return np.full((8, 8, 3), self._rng.integers(0, 256, 3), np.uint8)
        return read_rgb_cached(self._choose_item(self._background_paths))

    def _sample_background(self) -> Layer:
        rng, rgb = self._rng, self._sample_texture()
        frame_from_face = geometry.make_similarity(
            min(rgb.shape[:2]) * rng.uniform(0.15, 0.6),
            rng.normal(0, 0.3),
            rng.uniform(0.3, 0.7, 2) * get_image_size(rgb),
        )
        return create_image_layer(rgb, AugmentedTransform(frame_from_face))

    def _create_image_layer(self, rgb: np.ndarray, transform: AugmentedTransform) -> Layer:
        return create_image_layer(*prepare_source(rgb, transform, self._size, self._rng))

    def _sample_second_face(self) -> SecondFace:
        rng, other = self._rng, self._sample_labeled_face()
        is_in_front = rng.random() < 0.3
        offset_x = rng.choice((-1, 1)) * rng.uniform(1.2 if is_in_front else 0.9, 1.8)
        offset = np.array([offset_x, rng.normal(0, 0.4)])
        other_from_face = geometry.make_similarity(
            rng.uniform(0.8, 1.3), rng.normal(0, 0.2), offset
        )
        transform = AugmentedTransform(
            geometry.compose_transforms(other.frame_from_face, other_from_face)
        )
        labels = create_label_layer(*crop_to_warp(other.get_labels(), transform), (0, 0))
        return SecondFace(self._create_image_layer(other.rgb, transform), labels, is_in_front)

    def _draw_occluder(self, skin_rgb: np.ndarray) -> np.ndarray:
        rng, size = self._rng, self._size
        center_px = (rng.normal((0, 0.4), (0.25, 0.25)) + 1) * size / 2
        if self._hand_paths and rng.random() < 0.5:
            hand_rgb = read_rgb_cached(self._choose_item(self._hand_paths))
            rgb, alpha = render_hand_photo(hand_rgb, skin_rgb, center_px, size, rng)
        else:
            texture = cv2.resize(self._sample_texture(), (size, size))
            rgb, alpha = render_occluder(texture, skin_rgb, center_px, size / 2, rng)
        return cv2.merge([rgb, alpha])

    def _sample_alignment(self, face: AnnotatedFace) -> tuple[AugmentedTransform, np.ndarray]:
        """A random transform, and the landmarks that it gives."""
        transform = sample_transform(face.landmarks_px, self._rng)
        landmarks = transform.warp_points(face.landmarks_px)
        if transform.is_flipped:
            landmarks = landmarks[LANDMARK_FLIP_PERMUTATION]
        return transform, landmarks

    def _create_labeled_spec(self, sampler: LabeledFaceSampler) -> SampleSpec:
        rng, face, source = self._rng, sampler.sample_face(), sampler.source
        # Several augmentations need the face's outline, which a hair-only mask lacks.
        label_set, has_outline = source.label_set, not source.is_hair_only
        if has_outline and rng.random() < 0.04:
            face = draw_head_covering(face, label_set, self._sample_texture(), rng)
        if has_surgical_mask := rng.random() < 0.04:
            face = replace(face, rgb=face.rgb.copy(), labels=face.get_labels().copy())
            draw_surgical_mask(face.rgb, face.landmarks_px, rng, face.labels)
        elif has_outline and rng.random() < 0.15:
            face = rotate_yaw(face, rng.uniform(0.3, 1.05), label_set, UNKNOWN_LABEL)
        transform, landmarks = self._sample_alignment(face)
        spec = self._create_spec(self._create_image_layer(face.rgb, transform), landmarks, 1.0)
        spec.label_group, spec.has_surgical_mask = source.label_group, has_surgical_mask
        spec.replaces_background = has_outline and rng.random() < 0.15
        # Video seldom has the black border that warping a tightly cropped image produces.
        if spec.replaces_background or (
            rng.random() < 0.4 and not _has_hair_at_border(face.get_labels(), label_set)
        ):
            spec.background = self._sample_background()
        labels, label_transform = crop_to_warp(face.get_labels(), transform)
        if transform.is_flipped:
            labels = flip_class_ids(labels, label_set)
        # A fill is known to be background, except where a cropped class would continue.
        outside_labels = (0 if spec.background else UNKNOWN_LABEL, UNKNOWN_LABEL)
        spec.labels = create_label_layer(labels, label_transform, outside_labels)
        if has_outline and rng.random() < self._second_face_probability:
            spec.second_face = self._sample_second_face()
        if has_outline and rng.random() < 0.27:
            spec.occluder_rgba = self._draw_occluder(_estimate_skin_color(face, label_set))
        if rng.random() < 0.15:
            spec.edge_distances = sample_edge_distances(rng)
        return spec

    def _create_spec(self, image: Layer, landmarks: np.ndarray, face_score: float) -> SampleSpec:
        return SampleSpec(image, sample_lighting(self._rng), landmarks, face_score)

    def _create_unlabeled_spec(self) -> SampleSpec:
        face = self._sample_unlabeled_face()
        transform, landmarks = self._sample_alignment(face)
        # YuNet's nose landmark is the tip, whereas the parser predicts the center.
        landmarks[2] = np.nan
        return self._create_spec(self._create_image_layer(face.rgb, transform), landmarks, 1.0)

    def _create_negative_spec(self) -> SampleSpec:
        selector, background = self._rng.random(), None
        if selector < 0.1:
            image = background = self._sample_background()
        elif selector < 0.6 and self._hard_negatives:
            image = self._sample_hard_negative()
        elif selector < 0.7 and self._annotations:
            image = self._sample_crop_without_face()
        else:
            image = self._sample_misaligned_crop()
        return replace(self._create_spec(image, _UNKNOWN_LANDMARKS, 0.0), background=background)

    def _sample_hard_negative(self) -> Layer:
        path, frame_from_face = self._choose_item(self._hard_negatives)
        landmarks_px = geometry.transform_points(frame_from_face, geometry.TEMPLATE)
        transform = sample_transform(landmarks_px, self._rng)
        return self._create_image_layer(read_rgb_cached(path), transform)

    def _sample_misaligned_crop(self) -> Layer:
        """A face whose alignment is too small, too large or too far off center for parsing."""
        rng, face = self._rng, self._sample_labeled_face()
        scales_and_distances = [
            (rng.uniform(0.2, 0.5), rng.uniform(0, 0.5)),
            (rng.uniform(2.1, 3.5), rng.uniform(0, 1)),
            (rng.uniform(0.6, 1.4), rng.uniform(0.6, 1.3)),
        ]
        scale, distance = scales_and_distances[rng.choice(3, p=(0.3, 0.2, 0.5))]
        angle = rng.uniform(0, 2 * math.pi)
        offset = distance * np.array([math.cos(angle), math.sin(angle)])
        error = geometry.make_similarity(scale, rng.normal(0, 0.4), offset)
        frame_from_face = geometry.compose_transforms(face.frame_from_face, error)
        return self._create_image_layer(face.rgb, AugmentedTransform(frame_from_face))

    def _sample_crop_without_face(self) -> Layer:
        rng, annotations = self._rng, self._choose_item(self._annotations)
        rgb = read_rgb_cached(annotations.path)
        center_px, scale_px = rng.random(2) * get_image_size(rgb), math.exp(rng.uniform(3, 4.8))
        box = np.hstack([center_px - scale_px / 2, center_px + scale_px / 2])
        if geometry.has_overlap(box, annotations.boxes, 0.05):
            return self._sample_misaligned_crop()
        frame_from_face = geometry.make_centered_transform(scale_px, rng.normal(0, 0.3), center_px)
        return self._create_image_layer(rgb, AugmentedTransform(frame_from_face))
