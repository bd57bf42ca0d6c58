"""The `Parser`: it owns a backend, and creates the streams that use it."""

import contextlib
import functools
import itertools
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from numbers import Integral
from pathlib import Path
from types import TracebackType
from typing import Literal, Self, cast

import cv2
import numpy as np
from numpy.typing import ArrayLike

from rtparse.core import geometry
from rtparse.core.face import Detection
from rtparse.core.given_faces import create_detections
from rtparse.core.image import FrameImage, Image, ImageInput, check_image_size
from rtparse.core.label_set import HELEN
from rtparse.errors import InputError, UsageError
from rtparse.inference.factory import BackendName, Precision, create_backend, has_nvidia_gpu
from rtparse.inference.redetection import redetect_faces
from rtparse.models.model_file import ModelFile
from rtparse.models.parser_io import MAX_FACE_BATCH, FaceOutput, FaceRequest
from rtparse.models.portrait import load_portrait
from rtparse.result import Result
from rtparse.stream import StillRequest, Stream
from rtparse.tracking.tracker import TrackerOptions

_MIN_DETECTABLE_FACE_PX = 16
_MAX_BATCH_AREA_PX = 2**26
# A GPU backend runs a shape directly, then captures its CUDA graph, then replays that.
_WARM_UP_RUN_COUNT = 3


def _split_per_image(
    name: str, values: Iterable[ArrayLike | None] | None, count: int
) -> list[ArrayLike | None]:
    items: list[ArrayLike | None] = [None] * count if values is None else list(values)
    if len(items) != count:
        raise InputError(
            f"{name} must have one item for each of the {count} images, not {len(items)}"
        )
    return items


def _create_request(
    rgb: ImageInput,
    landmarks: ArrayLike | None,
    boxes: ArrayLike | None,
    *,
    aligned: bool,
    bgr: bool,
) -> StillRequest:
    image = Image.from_rgb(rgb, bgr=bgr)
    detections = create_detections(image.shape, landmarks, boxes, aligned=aligned)
    return StillRequest(image, detections, realign=landmarks is None)


def _split_batches(requests: Sequence[StillRequest]) -> Iterator[Sequence[StillRequest]]:
    """Bounds the device memory and the detector's outputs of one batch."""
    max_area_px = max((math.prod(request.image.shape) for request in requests), default=1)
    return itertools.batched(
        requests, min(MAX_FACE_BATCH, max(1, _MAX_BATCH_AREA_PX // max_area_px))
    )


class SiblingLoader:
    """The parser of a model's 19-class sibling, which is created on first use. Thread-safe."""

    def __init__(self, create_parser: Callable[[], "Parser"], is_closed: bool = False):
        self._create_parser, self._is_closed = create_parser, is_closed
        self._parser: Parser | None = None
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """Results refer to it and can be pickled. No parser would close the copy."""
        return SiblingLoader, (self._create_parser, True)

    def load(self) -> "Parser":
        with self._lock:
            if self._is_closed:
                raise UsageError("the parser is closed; create a new Parser")
            self._parser = self._parser or self._create_parser()
            return self._parser

    def parse_faces(self, image: FrameImage, transforms: Sequence[np.ndarray]) -> list[FaceOutput]:
        """A `SiblingParser`. Results outlive their parser, so it works after `close` too."""
        with self._lock:
            parser = None if self._is_closed else self.load()
        with contextlib.nullcontext(parser) if parser else self._create_parser() as parser:
            return parser.open_stream().parse_faces(image, transforms)

    def close(self) -> None:
        with self._lock:
            parser, self._parser, self._is_closed = self._parser, None, True
        if parser:
            parser.close()


class Parser:
    """Detects, tracks and labels faces.

    `parse`, `parse_batch` and `open_stream` are thread-safe. `track` uses one built-in stream, so
    call it from one thread at a time.

    Args:
        backend: `auto` selects the fastest that is installed; any other name runs or raises.
        model: `fast`, or an ONNX file from tools/export.py.
        detector: `detector`, or such a file.
        classes: the classes and their ids. By default the model's own: `helen`'s 11 for `fast`.
        precision: `auto` is FP16 on TensorRT, and on the CPU INT8 if the model has it.
        smallest_face_px: the width of the smallest face that must be detected. Halving it
            quadruples the detector's work.
        steady: apply the temporal filter in `track`, which reduces flicker.
        refine: `graphcut` moves boundaries onto the edges that the network predicts.
    """

    def __init__(
        self,
        backend: BackendName = "auto",
        *,
        model: str | Path = "fast",
        detector: str | Path = "detector",
        classes: Literal["helen", "helen_extended", "celebamask", "bisenet"] | None = None,
        precision: Precision = "auto",
        smallest_face_px: int = 32,
        steady: bool = True,
        refine: Literal["graphcut"] | None = None,
    ):
        if refine not in (None, "graphcut"):
            raise UsageError(f"unknown refinement {refine!r}; the only one is 'graphcut'")
        if smallest_face_px < _MIN_DETECTABLE_FACE_PX:
            raise UsageError(
                f"the smallest face must be {_MIN_DETECTABLE_FACE_PX} px or more, "
                f"not {smallest_face_px}"
            )
        first_level = int(math.log2(smallest_face_px / _MIN_DETECTABLE_FACE_PX))
        self._options = TrackerOptions(first_level=first_level, uses_temporal_filter=steady)
        self._uses_graph_cut = refine is not None
        parser_file = ModelFile.find(model, "parser").select_classes(classes)
        models = parser_file, ModelFile.find(detector, "detector")
        self._backend, self._fallback_reason = create_backend(backend, *models, precision)
        self.label_set = self._backend.layout.label_set
        self.requested_classes, self.sibling = classes, None
        if self.classes == HELEN.class_names and parser_file.sibling_path.is_file():
            create_sibling = functools.partial(
                Parser,
                cast(BackendName, self.backend),
                model=parser_file.path.absolute(),
                detector=models[1].path.absolute(),
                classes="helen_extended",
                precision=precision,
                smallest_face_px=smallest_face_px,
                steady=steady,
                refine=refine,
            )
            self.sibling = SiblingLoader(create_sibling)
        if self._backend.uses_gpu:
            from rtparse._self_test import verify_backend

            with contextlib.ExitStack() as on_error:
                on_error.callback(self.close)
                verify_backend(self._backend, *models, precision)
                on_error.pop_all()
        self.reset()

    @property
    def backend(self) -> str:
        """The name of the backend in use."""
        return self._backend.name

    @functools.cached_property
    def fallback_reason(self) -> str:
        """Why `auto` skipped a faster backend. It is empty on a machine without an NVIDIA GPU."""
        is_relevant = self._fallback_reason and (self._backend.uses_gpu or has_nvidia_gpu())
        return self._fallback_reason if is_relevant else ""

    @property
    def classes(self) -> tuple[str, ...]:
        """The model's class names, by id."""
        return self.label_set.class_names

    def parse(
        self,
        rgb: ImageInput,
        *,
        landmarks: ArrayLike | None = None,
        boxes: ArrayLike | None = None,
        aligned: bool = False,
        bgr: bool = False,
    ) -> Result:
        """Label one HxWx3 uint8 array or PIL image, independently of any other.

        With `landmarks` (5x2 for each face) or `boxes` (x0, y0, x1, y1), those faces are parsed,
        in that order, and the detector does not run. With `aligned`, the image is one face in
        FFHQ's framing, and that face is parsed.
        """
        request = _create_request(rgb, landmarks, boxes, aligned=aligned, bgr=bgr)
        return self.open_stream().parse_stills([request])[0]

    def parse_batch(
        self,
        images: Iterable[ImageInput] | np.ndarray,
        *,
        landmarks: Iterable[ArrayLike | None] | None = None,
        boxes: Iterable[ArrayLike | None] | None = None,
        aligned: bool = False,
        bgr: bool = False,
    ) -> list[Result]:
        """`parse` for each image of a list or an NHWC array, with the networks run in batches.

        `landmarks` and `boxes` have one item for each image.
        """
        if isinstance(images, np.ndarray) and images.ndim != 4:
            raise InputError(f"an array of images must be NxHxWx3, not {images.shape}")
        if isinstance(images, str) or not isinstance(images, Iterable):
            raise InputError(f"images must be a list or an array, not {type(images).__name__}")
        images, requests = list(images), []
        per_image = (
            _split_per_image(name, values, len(images))
            for name, values in (("landmarks", landmarks), ("boxes", boxes))
        )
        for index, arguments in enumerate(zip(images, *per_image, strict=True)):
            try:
                requests.append(_create_request(*arguments, aligned=aligned, bgr=bgr))
            except InputError as error:
                raise InputError(f"images[{index}]: {error}") from error
        stream = self.open_stream()
        return [
            result for batch in _split_batches(requests) for result in stream.parse_stills(batch)
        ]

    def track(self, rgb: ImageInput, time_seconds: float, *, bgr: bool = False) -> Result:
        """Label the next frame of a stream. Faces keep their ids from call to call."""
        return self._stream.track(rgb, time_seconds, bgr=bgr)

    def warm_up(self, width: int = 1280, height: int = 720, *, face_count: int = 1) -> None:
        """Do the first-use work for frames of this size, with up to `face_count` faces.

        That is allocating memory, starting threads and capturing CUDA graphs. No stream changes.
        """
        for name, value in (("width", width), ("height", height), ("face_count", face_count)):
            if not (isinstance(value, Integral) and value >= 1):
                raise UsageError(f"{name} must be an integer from 1, not {value!r}")
        check_image_size(width, height)
        side_px = min(width, height)
        frame = np.zeros((height, width, 3), np.uint8)
        frame[:side_px, :side_px] = cv2.resize(load_portrait(), (side_px, side_px))
        stream, image = self.open_stream(), Image.from_rgb(frame)
        transform = geometry.make_similarity(side_px / 6, 0, np.full(2, side_px / 2))
        detection = Detection.from_box(np.array([0, 0, side_px, side_px]))
        # The second frame of a tiny face loads the CPU backend's small model.
        request = FaceRequest(self._backend.load_image(image), np.eye(2, 3))
        for _frame in range(2):
            (future,) = self._backend.parse_faces([request], stream.timer)
            request = request._replace(previous=future.result())
        for run in range(_WARM_UP_RUN_COUNT):
            # The face moves, so the network runs, and a second passes, so the detector does.
            result = stream.track(np.roll(frame, run * side_px // 100, axis=1), run)
            _ = result.labels, result.instances, result.matte()
            redetect_faces(self._backend, image, [detection], stream.timer)
            # A GPU backend rounds a batch's size up to a power of two.
            for exponent in range((min(int(face_count), MAX_FACE_BATCH) - 1).bit_length()):
                stream.parse_faces(image, [transform] * (2 << exponent))

    def reset(self) -> None:
        """Start a new stream for `track`."""
        self._stream = self.open_stream()

    def open_stream(self) -> Stream:
        """A new stream with its own ids and history, which shares this parser's networks."""
        return Stream(
            self._backend,
            self._options,
            uses_graph_cut=self._uses_graph_cut,
            parse_with_sibling=self.sibling.parse_faces if self.sibling else None,
        )

    def close(self) -> None:
        """Free the backend's threads and device memory now. Existing results remain valid."""
        if self.sibling:
            self.sibling.close()
        self._backend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.close()
