"""Labeled directories: their shares of a batch, and sampling that favors rare classes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from rtparse.core.label_set import HELEN, LabelSet
from rtparse.datasets.segmentation import (
    AnnotatedFace,
    list_labeled_paths,
    read_annotated_face,
    read_labels,
)
from rtparse.errors import InputError, UsageError

# A quarter of CelebAMask-HQ's faces have an earring, and oversampling them adds false positives.
_RARE_CLASS_NAMES = ("glasses", "hat", "necklace")
# The fraction of an image that a rare class must cover. The warp cannot resolve a thin necklace.
_MIN_RARE_CLASS_FRACTION = 0.001
_HAIR_ONLY_SHARE = 0.08


@dataclass(frozen=True)
class LabeledSource:
    """Pairs of image and label paths. Hair-only masks hold 0 and 1, and are read as HELEN's ids."""

    paths: Sequence[tuple[Path, Path]]
    label_set: LabelSet = HELEN
    # The index of its group in `ParserBatch.label_counts`.
    label_group: int = 0
    is_hair_only: bool = False
    # Its fraction of the labeled faces in a batch, relative to that of the other sources.
    share: float = 1.0


def _list_sources_with_default_shares(
    directories_by_label_set: Sequence[tuple[LabelSet, Sequence[Path]]],
    hair_directories: Sequence[Path],
    requested_shares: Mapping[Path, float],
) -> list[tuple[Path, LabeledSource]]:
    """The label sets get equal shares, which their other directories divide by image count."""
    sources, label_set_count = [], len(directories_by_label_set)
    groups = [*directories_by_label_set, (HELEN, hair_directories)]
    for label_group, (label_set, directories) in enumerate(groups):
        is_hair_only = label_group == label_set_count
        share = _HAIR_ONLY_SHARE if is_hair_only else (1 - _HAIR_ONLY_SHARE) / label_set_count
        listings = [(path.resolve(), list_labeled_paths(path)) for path in directories]
        image_count = sum(len(paths) for path, paths in listings if path not in requested_shares)
        for path, paths in listings:
            default_share = 0.0 if path in requested_shares else share * len(paths) / image_count
            source = LabeledSource(paths, label_set, label_group, is_hair_only, default_share)
            sources.append((path, source))
    return sources


def list_labeled_sources(
    directories_by_label_set: Sequence[tuple[LabelSet, Sequence[Path]]],
    hair_directories: Sequence[Path] = (),
    shares: Mapping[Path, float] | None = None,
) -> list[LabeledSource]:
    """One source for each directory. Those without an entry in `shares` divide the remainder."""
    shares = {path.resolve(): share for path, share in (shares or {}).items()}
    sources = _list_sources_with_default_shares(directories_by_label_set, hair_directories, shares)
    for path, share in shares.items():
        if path not in dict(sources):
            raise UsageError(f"--share names {path}, which is not one of the data directories")
        if not 0 < share <= 1:
            raise UsageError(f"the share of {path} must be above 0 and at most 1, not {share}")
    remainder = round(1 - sum(shares.values()), 6)
    default_total = sum(source.share for _, source in sources)
    if not (remainder > 0 if default_total else remainder == 0):
        expected = "less than 1, to leave some for the other directories" if default_total else "1"
        raise UsageError(f"the shares add up to {1 - remainder:g}, but must add up to {expected}")
    return [
        replace(source, share=shares.get(path) or remainder * source.share / default_total)
        for path, source in sources
    ]


def compute_sampling_weights(source: LabeledSource) -> np.ndarray:
    """Repeat factors (Gupta et al. 2019): 1 / sqrt(frequency) of each face's rarest class."""
    label_set = source.label_set
    rare_ids = [k for k, name in enumerate(label_set.class_names) if name in _RARE_CLASS_NAMES]
    if not rare_ids:
        return np.ones(len(source.paths))
    all_labels = (read_labels(path, label_set, allow_unknown=True) for _, path in source.paths)
    fractions = np.array([[np.mean(labels == k) for k in rare_ids] for labels in all_labels])
    is_present = fractions >= _MIN_RARE_CLASS_FRACTION
    factors = np.sqrt(len(is_present) / np.maximum(is_present.sum(0), 1))
    return np.where(is_present, factors, 1.0).max(1)


class LabeledFaceSampler:
    def __init__(self, source: LabeledSource, rng: np.random.Generator):
        self.source, self._rng, self._weights = source, rng, compute_sampling_weights(source)

    def sample_face(self) -> AnnotatedFace:
        source = self.source
        while total_weight := self._weights.sum():
            index = self._rng.choice(len(self._weights), p=self._weights / total_weight)
            # In a binary mask, 255 would more likely mean hair than unknown.
            if face := read_annotated_face(
                *source.paths[index], source.label_set, allow_unknown=not source.is_hair_only
            ):
                if not source.is_hair_only:
                    return face
                hair_id = np.uint8(source.label_set.get_class_id("hair"))
                return replace(face, labels=(face.get_labels() > 0) * hair_id)
            self._weights[index] = 0
        raise InputError(
            f"no training labels show both eyes, the nose and the mouth in "
            f"{source.paths[0][1].parent}, and none has landmarks in NAME.json"
        )
