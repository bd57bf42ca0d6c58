"""The `Stream`: one sequence of frames, whose tracker's queries it passes to a backend."""

import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import NamedTuple, SupportsFloat

import numpy as np

from rtparse.core.face import Detection
from rtparse.core.framing import Framing, FramingStabilizer
from rtparse.core.image import FrameImage, Image, ImageInput
from rtparse.errors import InputError, UsageError
from rtparse.inference.backend import Backend
from rtparse.inference.redetection import redetect_faces
from rtparse.models.detector_io import TileRequest, decode_detections, plan_tiles
from rtparse.models.parser_io import FaceOutput, FaceRequest
from rtparse.result import InferenceResult, Result, SiblingParser
from rtparse.tracking.interleaving import InterleavingMonitor
from rtparse.tracking.track import Track
from rtparse.tracking.tracker import CANDIDATE_THRESHOLD, Queries, Response, Tracker, TrackerOptions
from rtparse.utils.timing import StageTimer


class StillRequest(NamedTuple):
    """An image that is parsed independently of any other."""

    image: FrameImage
    # Exactly these faces are parsed, in this order. With None, the detector finds them.
    detections: Sequence[Detection] | None = None
    # Whether the parser's landmarks may correct the pose of `detections`.
    realign: bool = True


class Stream:
    """The ids and the history of one video. `Parser.open_stream` creates it.

    Use a stream from one thread at a time. The streams of one parser may run concurrently.
    """

    def __init__(
        self,
        backend: Backend,
        options: TrackerOptions,
        *,
        uses_graph_cut: bool = False,
        parse_with_sibling: SiblingParser | None = None,
    ):
        self._parse_with_sibling = parse_with_sibling
        self._stabilizers: dict[int, FramingStabilizer] = {}
        self._interleaving_monitor = InterleavingMonitor()
        # The highest id that `track_image` has reported. Ids are consecutive from 1.
        self.max_face_id = 0
        self.backend, self.timer = backend, StageTimer()
        self._tracker, self._uses_graph_cut = Tracker(options), uses_graph_cut
        # The detector's pending outputs, by image and then by first pyramid level.
        self._prefetched: weakref.WeakKeyDictionary[FrameImage, dict[int, list[Future[np.ndarray]]]]
        self._prefetched = weakref.WeakKeyDictionary()

    def track(self, rgb: ImageInput, time_seconds: float, *, bgr: bool = False) -> Result:
        """Label the next frame. Faces keep their ids from call to call."""
        if not (isinstance(time_seconds, SupportsFloat) and math.isfinite(time_seconds)):
            raise InputError(f"time_seconds must be finite, not {time_seconds!r}")
        image = Image.from_rgb(rgb, bgr=bgr)
        self._interleaving_monitor.check_frame(image, time_seconds)
        return self.track_image(image, time_seconds)

    def track_image(
        self,
        image: FrameImage,
        time_seconds: float,
        next_frame: tuple[FrameImage, float] | None = None,
    ) -> InferenceResult:
        """Label the next frame.

        `next_frame` is the loaded image and the time of the frame after it. If that one is due
        for detection, its detector overlaps this frame's parser. The results are the same.
        """
        loaded_image = self._load_image(image)

        def prefetch() -> None:
            if next_frame and self._tracker.is_detection_due(next_frame[1]):
                self.prefetch_detections(next_frame[0], self._tracker.options.first_level)

        queries = self._tracker.track_frame(loaded_image, time_seconds)
        (tracks,) = self._answer_queries([(queries, loaded_image)], prefetch)
        result = self._create_result(image, tracks, time_seconds, self._tracker.is_scene_cut)
        self.max_face_id = max([self.max_face_id, *(track.id for track in tracks)])
        result.framings = self._stabilize_framings(result)
        return result

    def parse_stills(self, requests: Sequence[StillRequest]) -> list[InferenceResult]:
        """Label each image with a tracker of its own. Their queries share the backend's batches."""
        tasks = []
        for image, detections, realign in requests:
            tracker, loaded_image = Tracker(self._tracker.options), self._load_image(image)
            if detections is None:
                queries = tracker.track_frame(loaded_image, 0.0)
            else:
                queries = tracker.parse_detections(loaded_image, detections, realign=realign)
            tasks.append((queries, loaded_image))
        return [
            self._create_result(request.image, tracks, 0.0, is_scene_cut=True)
            for request, tracks in zip(requests, self._answer_queries(tasks), strict=True)
        ]

    def parse_faces(self, image: FrameImage, transforms: Sequence[np.ndarray]) -> list[FaceOutput]:
        """Run the parser alone, for each `frame_from_face` of `transforms`."""
        loaded_image = self._load_image(image)
        requests = [FaceRequest(loaded_image, transform) for transform in transforms]
        return [future.result() for future in self.backend.parse_faces(requests, self.timer)]

    def prefetch_detections(self, image: FrameImage, first_level: int) -> None:
        """Start the work of `detect_faces` for the same arguments, unless it has been started."""
        self._start_detector([image], first_level)

    def detect_faces(
        self, image: FrameImage, *, first_level: int, threshold: float
    ) -> list[Detection]:
        """Run the detector alone, from the pyramid level `first_level`."""
        self.prefetch_detections(image, first_level)
        outputs = [future.result() for future in self._prefetched[image].pop(first_level)]
        tiles = plan_tiles(*image.shape, first_level)
        return decode_detections(zip(tiles, outputs, strict=True), threshold)

    def _load_image(self, image: FrameImage) -> FrameImage:
        if self.backend.is_closed:
            raise UsageError("the parser is closed; create a new Parser")
        return self.backend.load_image(image)

    def _start_detector(self, images: Iterable[FrameImage], first_level: int) -> None:
        """Submit the tiles of all `images` at once, except for those that have been started."""
        requests_by_image = {}
        for image in images:
            if first_level not in self._prefetched.setdefault(image, {}):
                loaded_image, tiles = self._load_image(image), plan_tiles(*image.shape, first_level)
                requests_by_image[image] = [TileRequest(loaded_image, tile) for tile in tiles]
        if requests_by_image:
            futures = self._submit_groups(self.backend.detect_faces, requests_by_image)
            for image, image_futures in futures.items():
                self._prefetched[image][first_level] = image_futures

    def _submit_groups[Key, Request, Output](
        self,
        submit: Callable[[Sequence[Request], StageTimer], list[Future[Output]]],
        groups: Mapping[Key, Sequence[Request]],
    ) -> dict[Key, list[Future[Output]]]:
        """Submit the requests of all groups in one call, so that they form one batch."""
        futures = iter(submit(list(itertools.chain(*groups.values())), self.timer))
        return {key: list(itertools.islice(futures, len(group))) for key, group in groups.items()}

    def _answer_queries(
        self,
        tasks: Sequence[tuple[Queries[list[Track]], FrameImage]],
        prefetch: Callable[[], None] = lambda: None,
    ) -> list[list[Track]]:
        """Run each tracker's generator, for its image, to its end. They advance in lockstep."""
        first_level = self._tracker.options.first_level
        pending = {task: next(task[0]) for task in tasks}
        tracks_by_task = {}
        while pending:
            images = [image for (_, image), query in pending.items() if query.needs_detections]
            self._start_detector(images, first_level)
            prefetch()
            requests = {task: query.faces for task, query in pending.items()}
            for task, futures in self._submit_groups(self.backend.parse_faces, requests).items():
                (queries, image), query, detections = task, pending.pop(task), []
                if uncertain := query.uncertain_detections:
                    detections = redetect_faces(self.backend, image, uncertain, self.timer)
                elif query.needs_detections:
                    detections = self.detect_faces(
                        image, first_level=first_level, threshold=CANDIDATE_THRESHOLD
                    )
                response = Response([future.result() for future in futures], detections)
                try:
                    pending[task] = queries.send(response)
                except StopIteration as stop:
                    tracks_by_task[task] = list(stop.value)
        return [tracks_by_task[task] for task in tasks]

    def _create_result(
        self, image: FrameImage, tracks: Sequence[Track], time_seconds: float, is_scene_cut: bool
    ) -> InferenceResult:
        result = InferenceResult(
            image,
            [track.face for track in tracks],
            {track.id: track.output for track in tracks if track.output},
            time_seconds,
            self.backend.layout.label_set,
            is_scene_cut=is_scene_cut,
            uses_graph_cut=self._uses_graph_cut,
        )
        result.unverified_ids = frozenset(track.id for track in tracks if not track.is_verified)
        result.parse_with_sibling = self._parse_with_sibling
        return result

    def _stabilize_framings(self, result: InferenceResult) -> dict[int, Framing]:
        """A face that was not parsed in the previous frame starts a new stabilizer."""
        previous, self._stabilizers, framings = self._stabilizers, {}, {}
        for face_id, output in result.outputs.items():
            measured = Framing.from_landmarks(output.landmarks_px)
            self._stabilizers[face_id] = previous.get(face_id) or FramingStabilizer(measured)
            framings[face_id] = self._stabilizers[face_id].update(measured)
        return framings
