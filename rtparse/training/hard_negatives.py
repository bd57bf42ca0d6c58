"""The detector's false positives, which train the parser's face score to reject them."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rtparse.anonymization.search import FrameSearch
from rtparse.core import geometry
from rtparse.core.image import Image
from rtparse.datasets.detection import DetectionAnnotations
from rtparse.datasets.images import read_rgb_cached
from rtparse.parser import Parser
from rtparse.utils.files import write_atomically

# The detector overfits the training backgrounds, so they are mined at a lower score.
_THRESHOLD, _BACKGROUND_THRESHOLD = 0.25, 0.15
_CACHE_FILE_NAME = "decoys.json"
_MAX_IOU = 0.1


class HardNegative(NamedTuple):
    path: Path
    frame_from_face: np.ndarray


def mine_hard_negatives(
    detector: str, annotations: Sequence[DetectionAnnotations], background_paths: Sequence[Path]
) -> list[HardNegative]:
    """The detections of the model `detector` that match no annotated face."""
    hard_negatives = []
    with Parser("cpu", detector=detector) as parser:
        stream = parser.open_stream()
        for item in [*annotations, *map(DetectionAnnotations.create_empty, background_paths)]:
            search = FrameSearch(stream, _THRESHOLD if len(item.boxes) else _BACKGROUND_THRESHOLD)
            candidates = search.find_candidates(Image.from_rgb(read_rgb_cached(item.path)), 0.0)
            hard_negatives += [
                HardNegative(item.path, detection.frame_from_face)
                for detection, _ in candidates
                if not geometry.has_overlap(detection.box, item.boxes, _MAX_IOU)
            ]
    return hard_negatives


def load_or_mine_hard_negatives(
    run_directory: Path,
    detector: str,
    annotations: Sequence[DetectionAnnotations],
    background_paths: Sequence[Path],
) -> list[HardNegative]:
    """Mining takes minutes, so a resumed run reads the result from `run_directory`."""
    cache_path = run_directory / _CACHE_FILE_NAME
    if not cache_path.exists():
        mined = mine_hard_negatives(detector, annotations, background_paths)
        records = [(str(item.path), item.frame_from_face.tolist()) for item in mined]
        with write_atomically(cache_path, overwrite=True) as temporary_path:
            temporary_path.write_text(json.dumps(records))
    return [
        HardNegative(Path(path), np.array(frame_from_face))
        for path, frame_from_face in json.loads(cache_path.read_text())
    ]
