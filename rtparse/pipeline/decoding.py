"""The first stage of a video job: a thread that decodes frames and loads them for the backend."""

import math
import time
from collections.abc import Iterator
from fractions import Fraction
from types import TracebackType
from typing import NamedTuple, Self

import av

from rtparse.core.image import FrameImage
from rtparse.errors import DamagedInputError, UsageError
from rtparse.job import Job
from rtparse.media.reader import DecodedFrame, VideoReader
from rtparse.media.time_range import TimeRange
from rtparse.media.uri import MediaUri
from rtparse.pipeline.frame_queue import CancelledError, FrameQueue, create_stage
from rtparse.result import InferenceResult
from rtparse.stream import Stream
from rtparse.summary import Summary

# An encoder with B-frames works in bursts, which a longer queue hides. Memory bounds its length.
_MIN_QUEUED_FRAMES, _MAX_QUEUED_FRAMES, _MAX_QUEUED_AREA_PX = 4, 12, 2**24
_BLOCKED_READ_TIMEOUT_SECONDS = 0.5
_MAX_PLAYLIST_LAG_SECONDS = 2.0
# A longer interval between two frames of a playlist is a wait for its next segment.
_SEGMENT_WAIT_SECONDS = 0.5


class LoadedFrame(NamedTuple):
    decoded: DecodedFrame
    # `decoded.inference_image` in the backend's memory.
    image: FrameImage


def _selects_nvdec(job: Job, stream: Stream) -> bool:
    if job.decoder == "nvdec" and not stream.backend.uses_gpu:
        raise UsageError("--decoder nvdec needs a GPU backend, and the backend is cpu")
    return job.decoder == "nvdec"


class _PlaylistClock:
    """A live playlist delivers a segment at once, so a queued frame of it is not always stale."""

    def __init__(self) -> None:
        self._origin_seconds = 0.0
        self._queued_at = -math.inf

    def is_behind(self, frame: DecodedFrame) -> bool:
        """Return whether processing lags real time, since the last wait for a segment."""
        offset_seconds = frame.decoded_at - frame.time_seconds
        if frame.decoded_at - self._queued_at > _SEGMENT_WAIT_SECONDS:
            self._origin_seconds = offset_seconds
        return offset_seconds - self._origin_seconds > _MAX_PLAYLIST_LAG_SECONDS

    def record_queued_frame(self) -> None:
        self._queued_at = time.perf_counter()


class DecodeStage:
    """Opens `source`. The thread runs from `start` until the input or the `with` block ends."""

    def __init__(self, source: MediaUri, job: Job, stream: Stream, *, lossless_rgb: bool = False):
        self.stream = stream
        with stream.backend.activate_context():
            self.reader = VideoReader(
                source,
                stream=job.stream,
                live=job.live,
                reconnect_seconds=job.reconnect_seconds,
                use_nvdec=_selects_nvdec(job, stream),
                time_range=TimeRange.create(job.start_seconds, job.end_seconds),
                frame_rate=None if job.frame_rate is None else Fraction(job.frame_rate),
                lossless_rgb=lossless_rgb,
            )
        self.queue: FrameQueue[LoadedFrame | av.Packet]
        area_px = self.reader.format.width * self.reader.format.height
        # On a GPU, a queued frame may hold one of NVDEC's few surfaces.
        capacity = 0 if stream.backend.uses_gpu else _MAX_QUEUED_AREA_PX // area_px
        capacity = min(max(capacity, _MIN_QUEUED_FRAMES), _MAX_QUEUED_FRAMES)
        self.queue = FrameQueue(capacity, drop_oldest=self.reader.live)
        self._thread = create_stage("decode", self._decode, self.queue)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.reader.stop_requested.set()
        self.queue.fail(CancelledError())
        if self._thread.is_alive():
            can_block = not self.reader.source.is_regular_file
            self._thread.join(_BLOCKED_READ_TIMEOUT_SECONDS if can_block else None)
        # A thread that is blocked in a read still uses the source, and frees it when that ends.
        if not self._thread.is_alive():
            self.reader.close()

    def start(self) -> None:
        self._thread.start()

    def _decode(self) -> None:
        backend, timer = self.stream.backend, self.stream.timer
        clock = _PlaylistClock()
        with backend.activate_context():
            for item in timer.measure_iteration("decode", self.reader):
                if isinstance(item, av.Packet):
                    self.queue.put(item, is_frame=False)
                    continue
                with timer.measure_stage("upload"):
                    frame = LoadedFrame(item, backend.load_image(item.inference_image))
                may_drop = not self.reader.is_playlist or clock.is_behind(item)
                self.queue.put(frame, is_frame=True, may_drop=may_drop)
                clock.record_queued_frame()
        self.queue.close()

    def peek_frame(self) -> LoadedFrame | None:
        frame = self.queue.peek_frame()
        return frame if isinstance(frame, LoadedFrame) else None

    def track_frame(self, frame: LoadedFrame) -> InferenceResult:
        """Track a frame from `queue`, and start the next one's detection if that is due."""
        following = self.peek_frame()
        next_frame = (following.image, following.decoded.time_seconds) if following else None
        return self.stream.track_image(frame.image, frame.decoded.time_seconds, next_frame)

    def __iter__(self) -> Iterator[LoadedFrame | av.Packet]:
        return iter(self.queue)

    def raise_if_corrupt(self, summary: Summary | None = None) -> None:
        if errors := self.reader.decode_errors:
            error = DamagedInputError(f"{self.reader.source} is damaged: {'; '.join(errors)}")
            error.summary = summary
            raise error
