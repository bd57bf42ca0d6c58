"""The `cpu` backend: OpenCV and ONNX Runtime."""

import contextlib
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np

from rtparse.core.image import DeviceSurface, FrameImage, Image, RemapGridCache
from rtparse.core.warp import make_tanh_grid, warp_face
from rtparse.inference.frame_skipping import MAX_SKIPPED_FRAMES, Blocks
from rtparse.inference.model_selection import ParserSelector
from rtparse.models.cpu_sessions import DetectorSession
from rtparse.models.detector_io import TileRequest, pad_image
from rtparse.models.model_file import ModelFile
from rtparse.models.parser_io import FaceOutput, FaceRequest, Scores
from rtparse.postprocessing.temporal_filter import MotionCompensator
from rtparse.utils.cpu import get_cpu_count
from rtparse.utils.timing import StageTimer


class _Keyframe(NamedTuple):
    """The last frame in which the network ran for a face."""

    output: FaceOutput
    image: np.ndarray  # the warped image, at the size of a dense map
    run_index: int  # among the runs for a changed image, since the face got this layout


class _FaceState(NamedTuple):
    grid: RemapGridCache
    keyframe: _Keyframe
    # Of the image for which the scores were computed or propagated.
    blocks: Blocks
    skipped_frame_count: int = 0


class CpuBackend:
    name = "cpu"
    uses_gpu = False
    is_closed = False

    def __init__(self, parser: ModelFile, detector: ModelFile):
        # FP32 is the reference for the GPU backends, which run the network in every frame.
        self._propagates_outputs = parser.is_quantized
        cpu_count = get_cpu_count()
        # The networks are too small to parallelize well. Concurrent runs share a session's threads.
        session_threads = min(4, max(1, cpu_count // 4))
        self._parser_pool = ThreadPoolExecutor(cpu_count, "rtparse-parser")
        # Fewer threads, because a large tile takes hundreds of megabytes.
        self._detector_pool = ThreadPoolExecutor(cpu_count // session_threads, "rtparse-detector")
        detector_session = self._detector_pool.submit(DetectorSession, detector, session_threads)
        self._parsers = ParserSelector(parser, session_threads)
        self._detector = detector_session.result()
        self.layout = self._parsers.full_layout

    def load_image(self, image: FrameImage | DeviceSurface) -> Image:
        assert not isinstance(image, DeviceSurface), "NVDEC needs a GPU backend"
        return image.to_host()

    def parse_faces(
        self, requests: Sequence[FaceRequest], timer: StageTimer
    ) -> list[Future[FaceOutput]]:
        if len(requests) != 1:
            return [
                self._parser_pool.submit(self._parse_face, request, timer) for request in requests
            ]
        # The caller is about to wait for it, so a hand-off to the pool would only add latency.
        future: Future[FaceOutput] = Future()
        future.set_result(self._parse_face(requests[0], timer))
        return [future]

    def detect_faces(
        self, requests: Sequence[TileRequest], timer: StageTimer
    ) -> list[Future[np.ndarray]]:
        return [
            self._detector_pool.submit(self._run_detector, request, timer) for request in requests
        ]

    def activate_context(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def close(self) -> None:
        self.is_closed = True
        for pool in (self._parser_pool, self._detector_pool):
            pool.shutdown(cancel_futures=True)

    def _run_detector(self, request: TileRequest, timer: StageTimer) -> np.ndarray:
        with timer.measure_stage("detect"):
            rgb = request.image.to_host().to_rgb(request.tile.level, request.tile.box)
            return self._detector.run(pad_image(rgb))

    def _parse_face(self, request: FaceRequest, timer: StageTimer) -> FaceOutput:
        """Reuse the previous output, propagate the keyframe's, or else run the network."""
        image, frame_from_face, previous = request
        layout = self._parsers.select_layout(frame_from_face, previous)
        if previous and previous.scores.layout != layout:
            previous = None
        state: _FaceState | None = previous.backend_state if previous else None
        has_same_warp = previous is not None and previous.frame_from_face is frame_from_face
        size, dense_size = layout.input_size, layout.dense_size
        with timer.measure_stage("warp"):
            grid = state.grid if state and has_same_warp else make_tanh_grid(frame_from_face, size)
            warped = warp_face(image.to_host(), frame_from_face, size, grid)
            reduced = cv2.resize(warped, (dense_size, dense_size), interpolation=cv2.INTER_AREA)
            blocks = Blocks.from_image(reduced)
        skipped_count = state.skipped_frame_count + 1 if state else 0
        may_skip = skipped_count <= MAX_SKIPPED_FRAMES
        if previous and state and may_skip and has_same_warp and blocks.allows_reuse(state.blocks):
            state = state._replace(skipped_frame_count=skipped_count)
            return replace(previous, backend_state=state)
        with timer.measure_stage("network"):
            gray, motion = cv2.cvtColor(reduced, cv2.COLOR_RGB2GRAY) / np.float32(255), None
            if state:
                motion = MotionCompensator(state.keyframe.output, gray, frame_from_face)
                may_skip &= self._propagates_outputs
                if may_skip and blocks.allows_propagation(motion.warp_image(state.keyframe.image)):
                    values, pose = motion.propagate_output()
                    state = _FaceState(grid, state.keyframe, blocks, skipped_count)
                    return FaceOutput(frame_from_face, pose, Scores(layout, values), state)
            # A periodic refresh repeats the last model, so that a static face does not jitter.
            run_index = state.keyframe.run_index + may_skip if state else 0
            values, pose = self._parsers.run_parser(request, layout, warped, gray, run_index)
            output = FaceOutput(frame_from_face, pose, Scores(layout, values))
            if motion:
                # The flow between smaller maps is coarser, and leaves larger differences.
                motion.filter_scores(output.scores.maps, self.layout.dense_size / dense_size)
        keyframe = _Keyframe(output, reduced, run_index)
        return replace(output, backend_state=_FaceState(grid, keyframe, blocks))
