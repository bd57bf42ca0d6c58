"""The video pipeline: a thread decodes, the caller's tracks, a pool renders, a thread encodes."""

import atexit
import collections
import contextlib
import dataclasses
import functools
import threading
import time
import weakref
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import av

from rtparse.anonymization.anonymizer import Anonymizer
from rtparse.anonymization.visibility import VisibilityPolicy
from rtparse.core.face import MAX_PARSED_FACES
from rtparse.core.image import DeviceSurface, FrameImage, Image
from rtparse.cuda.device_image import DeviceImage
from rtparse.effects.renderer import Renderer
from rtparse.job import Job
from rtparse.media.color import composite_on_white
from rtparse.media.reader import DecodedFrame
from rtparse.media.uri import MediaUri
from rtparse.outputs.job_checks import check_job_effects
from rtparse.outputs.output_group import OutputGroup
from rtparse.outputs.plan import check_video_outputs
from rtparse.outputs.preview import Preview
from rtparse.parser import Parser
from rtparse.pipeline.decoding import DecodeStage, LoadedFrame
from rtparse.pipeline.face_selection import check_named_ids, collect_evidence, load_corrections
from rtparse.pipeline.frame_queue import CancelledError, FrameQueue, create_stage
from rtparse.pipeline.parser_selection import select_parser
from rtparse.result import InferenceResult, Result
from rtparse.stream import Stream
from rtparse.summary import Summary
from rtparse.utils.cpu import get_cpu_count

_MAX_RENDER_THREADS = 8
# Called on the encoder's thread for each frame, with the summary so far and the total frame count.
Progress = Callable[[Summary, int | None], None]
_open_generators: weakref.WeakSet[Generator[Result, None, None]] = weakref.WeakSet()


@atexit.register
def _close_generators() -> None:
    """Closing a generator joins threads, which the interpreter forbids once it is finalizing."""
    for generator in list(_open_generators):
        # Raised for a generator that a daemon thread is executing.
        with contextlib.suppress(ValueError):
            generator.close()


def parse_video(
    source: str | Path,
    parser: Parser | None = None,
    *,
    stream: int | None = None,
    live: bool = False,
    start_seconds: float | None = None,
    end_seconds: float | None = None,
    frame_rate: Fraction | float | str | None = None,
) -> Generator[Result, None, None]:
    """A result for each frame of a file, a stream or a camera. Leaving the loop frees everything.

    The keywords are those of `Job`. Raises `DamagedInputError` after the last frame if part of
    the input is corrupt.
    """
    job = Job(
        stream=stream,
        live=live,
        decoder="cpu",
        start_seconds=start_seconds,
        end_seconds=end_seconds,
        frame_rate=frame_rate,
    )
    generator = _generate_results(MediaUri.parse(source), job, parser)
    _open_generators.add(generator)
    return generator


def _generate_results(
    source: MediaUri, job: Job, parser: Parser | None
) -> Generator[Result, None, None]:
    with contextlib.ExitStack() as stack:
        parser = parser or stack.enter_context(Parser())
        decoder = stack.enter_context(DecodeStage(source, job, parser.open_stream()))
        decoder.start()
        for item in decoder:
            if isinstance(item, LoadedFrame):
                result = decoder.track_frame(item)
                # The caller may keep any number of results, so they must not hold device images.
                result.frame_image = item.image.to_host()
                yield result
    decoder.raise_if_corrupt()


_TrackedFrame = tuple[LoadedFrame, InferenceResult]


class _EncodeItem(NamedTuple):
    frame: DecodedFrame
    result: InferenceResult
    # Waits for `_VideoPipeline._render`, or calls it.
    get_rendered: Callable[[], Image | DeviceSurface | None]


class _VideoPipeline:
    """The stages of one job after decoding."""

    def __init__(
        self,
        stream: Stream,
        decoder: DecodeStage,
        outputs: OutputGroup,
        renderer: Renderer | None,
        job: Job,
        policy: VisibilityPolicy,
    ):
        self._stream, self._decoder, self._outputs = stream, decoder, outputs
        self._renderer, self._job, self._is_live = renderer, job, decoder.reader.live
        self.summary = Summary(stream.backend.name, live=self._is_live)
        thread_count = min(_MAX_RENDER_THREADS, max(1, get_cpu_count() // 2))
        self._render_pool = ThreadPoolExecutor(thread_count, "rtparse-render")
        self._queue: FrameQueue[_EncodeItem | av.Packet]
        self._queue = FrameQueue(1 if self._is_live else max(decoder.queue.capacity, thread_count))
        self._last_image: Image | None = None
        self._anonymizer: Anonymizer[_TrackedFrame] | None = None
        if renderer and renderer.anonymizes:
            self._anonymizer = Anonymizer(stream, job, policy, "live" if self._is_live else "file")
            self.summary.hidden_region_count = 0
        self._runs_tracker = renderer is None or renderer.needs_tracker
        self._writes_labels = job.masks is not None or job.coco is not None
        # A frame leaves this only once it is queued, so that Ctrl-C during the wait loses none.
        self._ready_frames: collections.deque[_TrackedFrame] = collections.deque()

    def run(
        self,
        preview: Preview | None,
        progress: Progress | None,
        cancellation: threading.Event | None,
    ) -> None:
        encoder = create_stage(
            "encode", lambda: self._encode(progress, cancellation), self._queue, self._decoder.queue
        )
        try:
            self._decoder.start()
            encoder.start()
            try:
                self._track(preview)
                self._drain(encoder)
            except KeyboardInterrupt:
                if not self._decoder.reader.is_recording:
                    raise
                self._drain(encoder)
            self._queue.raise_if_failed()
        finally:
            self._queue.fail(CancelledError())
            if encoder.is_alive():
                encoder.join()
            self._render_pool.shutdown(cancel_futures=True)

    def _drain(self, encoder: threading.Thread) -> None:
        """Submit the frames that anonymization delays, and wait until all frames are written."""
        if self._anonymizer:
            self._ready_frames.extend(self._anonymizer.flush())
        self._submit_ready_frames()
        self._queue.close()
        encoder.join()

    def _submit_ready_frames(self) -> None:
        while self._ready_frames:
            self._submit_frame(*self._ready_frames[0])
            self._ready_frames.popleft()

    def _track(self, preview: Preview | None) -> None:
        anonymizer = self._anonymizer
        for item in self._decoder:
            if isinstance(item, av.Packet):
                self._queue.put(item, is_frame=False)
                continue
            if anonymizer:
                for frame in filter(None, (item, self._decoder.peek_frame())):
                    anonymizer.prefetch_detections(frame.image, frame.decoded.time_seconds)
            result = self._create_result(item)
            if anonymizer:
                self._ready_frames.extend(anonymizer.push((item, result), result))
            else:
                self._ready_frames.append((item, result))
            self._submit_ready_frames()
            if preview:
                preview.show(self._last_image)

    def _create_result(self, frame: LoadedFrame) -> InferenceResult:
        if not self._runs_tracker:
            label_set = self._stream.backend.layout.label_set
            return InferenceResult(frame.image, (), {}, frame.decoded.time_seconds, label_set)
        return self._decoder.track_frame(frame)

    def _submit_frame(self, frame: LoadedFrame, result: InferenceResult) -> None:
        decoded = frame.decoded
        if self._outputs.reads_source_pixels and isinstance(decoded.render_image, DeviceSurface):
            # Effects draw on the surface in place.
            decoded = dataclasses.replace(decoded, render_image=frame.image.to_host())
        is_shared = frame.decoded.render_image is frame.decoded.inference_image
        source = frame.image if is_shared else decoded.render_image
        assert not isinstance(source, DeviceSurface)
        if self._anonymizer and decoded.alpha is not None:
            # Alpha can show a face, so it is applied before the effects and then omitted.
            max_sample = self._decoder.reader.format.max_sample
            source = composite_on_white(source.to_host(), decoded.alpha, max_sample)
        get_rendered: Callable[[], Image | DeviceSurface | None]
        get_rendered = functools.partial(self._render, result, source)
        # For a frame with nothing to compute, the hand-off to the pool costs more than it saves.
        if (result.outputs or result.redactions) and (self._renderer or self._writes_labels):
            get_rendered = self._render_pool.submit(get_rendered).result
        self._queue.put(_EncodeItem(decoded, result, get_rendered), is_frame=True)

    def _render(self, result: InferenceResult, source: FrameImage) -> Image | DeviceSurface | None:
        """The frame for the encoder, in the memory that it reads; None if no output shows it."""
        if self._writes_labels:
            with self._stream.timer.measure_stage("dewarp"):
                result.label_crops  # noqa: B018 - computed here, off the encoder's thread
        if self._renderer is None:
            return None
        image = self._renderer.render(result, source, self._stream.timer)
        is_surface = isinstance(image, DeviceImage) and isinstance(image.source, DeviceSurface)
        if is_surface and self._outputs.accepts_device_frames:
            assert isinstance(image, DeviceImage)
            return image.source
        return image.to_host()

    def _encode(self, progress: Progress | None, cancellation: threading.Event | None) -> None:
        def raise_if_cancelled() -> None:
            self._queue.raise_if_failed()
            if cancellation and cancellation.is_set():
                raise CancelledError

        for item in self._queue:
            raise_if_cancelled()
            if isinstance(item, av.Packet):
                self._outputs.remux_packet(item)
                continue
            rendered = item.get_rendered()
            if isinstance(rendered, Image):
                self._last_image = rendered
            with self._stream.timer.measure_stage("encode"):
                self._outputs.write_frame(
                    item.frame, item.result, rendered or item.frame.render_image
                )
            self._update_summary(item)
            if progress:
                progress(self.summary, self._decoder.reader.expected_frame_count)
        for _ in self._outputs.finish():
            raise_if_cancelled()
        raise_if_cancelled()

    def _update_summary(self, item: _EncodeItem) -> None:
        summary, result = self.summary, item.result
        summary.frame_count += 1
        summary.face_count += len(result.outputs)
        summary.unparsed_face_count += len(result.faces) - len(result.outputs)
        summary.last_latency_seconds = time.perf_counter() - item.frame.decoded_at
        summary.latency_seconds += summary.last_latency_seconds
        if redactions := result.redactions:
            summary.hidden_region_count = len(redactions.regions) + (
                summary.hidden_region_count or 0
            )
            if any(doubt.is_leak for doubt in redactions.doubts):
                summary.add_review_time(item.frame.time_seconds)


def process_video(
    source: str | Path,
    output: str | Path | None = None,
    job: Job | None = None,
    parser: Parser | None = None,
    *,
    progress: Progress | None = None,
    cancellation: threading.Event | None = None,
) -> Summary:
    """What `rtparse video` does. Several threads may call it with the same `parser`.

    Raises `DamagedInputError`, after writing the outputs, if part of the input is corrupt. Once
    `cancellation` is set, it raises `CancelledError` at the next frame. After an error, only a
    recording (of a camera, a live stream or a pipe) keeps its outputs.
    """
    start, job = time.perf_counter(), job or Job()
    source_uri = MediaUri.parse(source)
    output_uri = None if output is None else MediaUri.parse(output)
    check_video_outputs(source_uri, output_uri, job)
    with contextlib.ExitStack() as stack:
        corrections = load_corrections(job, source_uri)
        parser = select_parser(parser or stack.enter_context(Parser()), job)
        check_job_effects(job, parser.label_set)
        is_rendered = output_uri or job.preview or job.effects
        renderer = Renderer(job, parser.label_set) if is_rendered else None
        anonymizes = renderer is not None and renderer.anonymizes
        policy, stream = VisibilityPolicy(job, corrections), parser.open_stream()
        is_sequence = output_uri is not None and output_uri.sequence is not None
        decoder = stack.enter_context(
            DecodeStage(source_uri, job, stream, lossless_rgb=is_sequence)
        )
        reader, preview = decoder.reader, None
        if job.preview:
            preview = Preview(reader.format.width, reader.format.height)
            stack.callback(preview.close)
        if anonymizes and job.only and not reader.is_recording:
            with DecodeStage(
                source_uri, job, parser.open_stream(), lossless_rgb=is_sequence
            ) as scan:
                collect_evidence(scan, job, policy, cancellation)
        with stream.backend.activate_context():
            outputs = OutputGroup(
                stack,
                reader,
                output_uri,
                job,
                parser.label_set,
                strip_metadata=anonymizes,
                corrections=corrections,
            )
        pipeline = _VideoPipeline(stream, decoder, outputs, renderer, job, policy)
        pipeline.run(preview, progress, cancellation)
        check_named_ids(job, corrections, stream.max_face_id, source_uri)
    summary = pipeline.summary
    summary.elapsed_seconds = time.perf_counter() - start
    summary.stage_seconds = dict(stream.timer.elapsed_seconds)
    summary.dropped_frame_count = decoder.queue.dropped_frame_count
    summary.reconnection_count = reader.reconnection_count
    summary.notes = reader.notes + outputs.notes
    if summary.unparsed_face_count:
        summary.notes.append(
            f"{summary.unparsed_face_count} faces were over the limit of {MAX_PARSED_FACES} a "
            "frame, and have a box but no labels"
        )
    decoder.raise_if_corrupt(summary)
    return summary
