"""Selects the CPU backend's parser for each face. A small face needs only a small input."""

import threading

import numpy as np

from rtparse.core import geometry
from rtparse.core.warp import warp_face
from rtparse.errors import InputError
from rtparse.models.cpu_sessions import ParserSession
from rtparse.models.model_file import ModelFile
from rtparse.models.parser_io import FaceOutput, FaceRequest, ScoreMaps, TensorLayout
from rtparse.postprocessing.array_math import resize_linear

# Face units, in pixels of the frame. A face starts on the small model under the first, and stays on
# it up to the second. A track's warp changes by at least 4.5%, so the band is a few steps wide.
START_SCALE_PX, EXIT_SCALE_PX = 90.0, 104.0
# The full-size model makes one of this many runs for a small face. The temporal filter averages
# the two, which recovers most of the accuracy that the small one lacks.
_FULL_SIZE_INTERVAL = 2


def _resize_maps(maps: np.ndarray, size: int) -> np.ndarray:
    return np.array([resize_linear(scores, (size, size)) for scores in maps])


class ParserSelector:
    """The sessions of a parser and of its small variant, which loads on first use. Thread-safe."""

    def __init__(self, model: ModelFile, thread_count: int):
        self._full_size = ParserSession(model, thread_count)
        self.full_layout = self._full_size.layout
        self._small_model, self._thread_count = model.find_small_variant(), thread_count
        self._small: ParserSession | None = None
        self._lock = threading.Lock()

    def select_layout(
        self, frame_from_face: np.ndarray, previous: FaceOutput | None
    ) -> TensorLayout:
        """A still image and a track's first frame, which have no `previous`, get the full size."""
        if self._small_model is None or previous is None:
            return self.full_layout
        was_small = previous.scores.layout != self.full_layout
        if geometry.get_scale(frame_from_face) >= (EXIT_SCALE_PX if was_small else START_SCALE_PX):
            return self.full_layout
        return (self._small or self._load_small(self._small_model)).layout

    def run_parser(
        self,
        request: FaceRequest,
        layout: TensorLayout,
        warped: np.ndarray,
        gray: np.ndarray,
        run_index: int,
    ) -> tuple[np.ndarray, np.ndarray]:
        """`ParserSession.run` for the `layout` that `select_layout` returned."""
        full_layout = self.full_layout
        if self._small is None or layout is full_layout:
            return self._full_size.run(warped, gray)
        if run_index % _FULL_SIZE_INTERVAL:
            return self._small.run(warped, gray)
        warped = warp_face(request.image.to_host(), request.frame_from_face, full_layout.input_size)
        unused_gray = np.zeros(full_layout.shapes[-1], np.float32)
        values, pose = self._full_size.run(warped, unused_gray)
        dense, parts, part_boxes, edges, _ = full_layout.split(values)
        dense, edges = (_resize_maps(maps, layout.dense_size) for maps in (dense, edges))
        maps = ScoreMaps(dense, _resize_maps(parts, layout.part_size), part_boxes, edges, gray)
        return np.concatenate(maps, axis=None), pose

    def _load_small(self, model: ModelFile) -> ParserSession:
        with self._lock:
            if self._small is None:
                session = ParserSession(model, self._thread_count)
                if session.layout.label_set != self.full_layout.label_set:
                    raise InputError(
                        f"{model.path} does not have the classes of the model that it is named "
                        "after; rename it, or export it from weights with those classes"
                    )
                self._small = session
            return self._small
