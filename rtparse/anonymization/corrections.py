"""Matches a corrections file to its inputs, and selects the corrections of each frame."""

import functools
import math
import os
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath

import numpy as np

from rtparse.anonymization.corrections_format import (
    Action,
    BoxCorrection,
    InputCorrections,
    Observation,
    PersonCorrection,
    decode_corrections,
)
from rtparse.anonymization.fingerprint import compute_fingerprint
from rtparse.core.geometry import compute_iou
from rtparse.errors import InputError
from rtparse.result import InferenceResult

# The review page rounds times to a millisecond.
_TOLERANCE_SECONDS = 0.00051
_SAME_FACE_IOU = 0.5
# Another backend may start a track slightly earlier than the reviewed run did.
_MAX_EARLY_START_SECONDS = 0.5
# Bounds the memory when the path of a video is passed by mistake.
_MAX_FILE_BYTES = 2**26


def _is_active(box: BoxCorrection, time_seconds: float, duration_seconds: float) -> bool:
    if box.end_seconds is not None and time_seconds > box.end_seconds + _TOLERANCE_SECONDS:
        return False
    if box.start_seconds is None or time_seconds >= box.start_seconds - _TOLERANCE_SECONDS:
        return True
    is_displayed_at_start = time_seconds + duration_seconds > box.start_seconds + _TOLERANCE_SECONDS
    return box.action == "hide" and is_displayed_at_start


class Corrections:
    """The corrections for one run over one input. `location` prefixes error messages."""

    def __init__(
        self,
        people: Sequence[PersonCorrection] = (),
        boxes: Sequence[BoxCorrection] = (),
        location: str = "corrections",
    ):
        self.people, self.boxes, self._location = tuple(people), tuple(boxes), location
        self.hidden_ids = frozenset(person.id for person in people if person.action == "hide")
        self.visible_ids = frozenset(person.id for person in people if person.action == "keep")
        self._unchecked_boxes = list(boxes)
        # Sorted by descending time, so that the next one due is last.
        self._unchecked_observations = sorted(
            ((person.id, observation) for person in people for observation in person.observations),
            key=lambda item: -item[1].time_seconds,
        )
        self._first_seconds_by_id = {
            face_id: observation.time_seconds
            for face_id, observation in self._unchecked_observations
        }

    def get_boxes(
        self, action: Action, time_seconds: float, duration_seconds: float = 0.0
    ) -> list[np.ndarray]:
        """Return x0, y0, x1, y1 px of the boxes for the frame at `time_seconds` of the input.

        A `hide` range that starts during the frame's `duration_seconds` includes the frame.
        """
        return [
            np.array(box.box)
            for box in self.boxes
            if box.action == action and _is_active(box, time_seconds, duration_seconds)
        ]

    def check_faces(self, result: InferenceResult) -> None:
        """Call this for every frame, in order.

        Raises:
            InputError: an id is not the face that was reviewed, or a box is outside the frame.
        """
        self._check_box_bounds(*result.frame_image.shape)
        time_seconds, pending = result.time_seconds, self._unchecked_observations
        for face in result.faces:
            first_seconds = self._first_seconds_by_id.get(face.id, -math.inf)
            if time_seconds < first_seconds - _MAX_EARLY_START_SECONDS:
                raise self._create_id_error(
                    face.id, f"it appears at {time_seconds:.3f} s instead of {first_seconds:.3f} s"
                )
        while pending and pending[-1][1].time_seconds <= time_seconds + _TOLERANCE_SECONDS:
            self._check_observation(*pending.pop(), result)

    def _check_box_bounds(self, height: int, width: int) -> None:
        while self._unchecked_boxes:
            box = self._unchecked_boxes.pop()
            x0, y0, x1, y1 = box.box
            if x1 <= 0 or y1 <= 0 or x0 >= width or y0 >= height:
                raise InputError(
                    f"{self._location}.boxes[{self.boxes.index(box)}].box, {list(box.box)}, is "
                    f"outside the {width}x{height} frame"
                )

    def _check_observation(
        self, face_id: int, observation: Observation, result: InferenceResult
    ) -> None:
        time_text = f"{observation.time_seconds:.3f} s"
        if observation.time_seconds < result.time_seconds - _TOLERANCE_SECONDS:
            raise self._create_id_error(face_id, f"this run has no frame at {time_text}")
        boxes = np.array([face.box for face in result.faces if face.id == face_id])
        if not (compute_iou(np.array(observation.box), boxes) >= _SAME_FACE_IOU).any():
            raise self._create_id_error(
                face_id, f"it is not at {list(observation.box)} at {time_text}"
            )

    def _create_id_error(self, face_id: int, reason: str) -> InputError:
        return InputError(
            f"{self._location}: id {face_id} may not be the face that was reviewed, because "
            f"{reason}; use the model and the options of the reviewed run, or review again"
        )


NO_CORRECTIONS = Corrections()


def _split_path(path: str | Path) -> tuple[str, ...]:
    """macOS can store a name in another Unicode normal form than the one that was typed."""
    return PurePath(unicodedata.normalize("NFC", os.fspath(path))).parts


def _find_sources(
    entry: InputCorrections,
    parts_by_source: dict[Path, tuple[str, ...]],
    get_fingerprint: Callable[[Path], str | None],
) -> list[Path]:
    """Return the least nested sources with the entry's name, or else any with its content."""
    name = _split_path(entry.name)
    named = [source for source, parts in parts_by_source.items() if parts[-len(name) :] == name]
    if entry.fingerprint:
        named = [source for source in named if get_fingerprint(source) == entry.fingerprint]
        if not named:
            return [path for path in parts_by_source if get_fingerprint(path) == entry.fingerprint]
    min_depth = min((len(parts_by_source[source]) for source in named), default=0)
    return [source for source in named if len(parts_by_source[source]) == min_depth]


@dataclass(frozen=True)
class CorrectionsFile:
    path: Path
    entries: tuple[InputCorrections, ...]

    @classmethod
    def read(cls, path: str | Path) -> "CorrectionsFile":
        try:
            with open(path, "rb") as file:
                content = file.read(_MAX_FILE_BYTES + 1)
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from None
        if len(content) > _MAX_FILE_BYTES:
            raise InputError(
                f"{path} is over {_MAX_FILE_BYTES >> 20} MiB, too large for corrections"
            )
        try:
            return cls(Path(path), decode_corrections(content))
        except InputError as error:
            raise InputError(f"{path}: {error}") from None

    def select_input(self, source: Path) -> Corrections:
        """Return the corrections for a run whose only input is `source`."""
        return self.select_inputs([source])[source]

    def select_inputs(self, sources: Sequence[Path]) -> dict[Path, Corrections]:
        """Return the corrections for each input of a run, such as the images of a directory.

        Raises:
            InputError: an entry of the file matches no source, or the match is ambiguous.
        """
        parts_by_source = {source: _split_path(os.path.abspath(source)) for source in sources}
        get_fingerprint = functools.cache(compute_fingerprint)
        selected = dict.fromkeys(sources, NO_CORRECTIONS)
        for index, entry in enumerate(self.entries):
            location = f"{self.path}: inputs[{index}]"
            matches = _find_sources(entry, parts_by_source, get_fingerprint)
            if not matches:
                subject = sources[0] if len(sources) == 1 else f"each of the {len(sources)} inputs"
                difference = "other content" if entry.fingerprint else "another name"
                raise InputError(
                    f"{location} was made for another input, {entry.name!r}; "
                    f"{subject} has {difference}"
                )
            if len(matches) > 1 and not entry.fingerprint:
                raise InputError(
                    f"{location}.name, {entry.name!r}, matches both {matches[0]} and {matches[1]}; "
                    "include its directory"
                )
            for source in matches:
                if selected[source] is not NO_CORRECTIONS:
                    raise InputError(f"{location} is a second entry for {source}; merge them")
                selected[source] = Corrections(entry.people, entry.boxes, location)
        return selected
