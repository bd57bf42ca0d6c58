"""The tracker. The parser's landmarks position each warp; detections start and recover tracks.

It runs no network itself. Its methods are generators that yield a `Query` and are sent the
`Response`, so that the caller decides how and when the work is batched.
"""

import itertools
import math
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from rtparse.core import geometry
from rtparse.core.face import MAX_PARSED_FACES, Detection, get_box_scale
from rtparse.core.image import FrameImage
from rtparse.models.detector_io import MAX_FACE_IOU
from rtparse.models.parser_io import FaceOutput, FaceRequest
from rtparse.tracking.matching import compare_boxes, match_greedily
from rtparse.tracking.reidentification import find_ambiguous_tracks
from rtparse.tracking.scene_cuts import SceneCutDetector
from rtparse.tracking.track import Track, compute_alignment_error

MAX_LOST_SECONDS = 0.5
# The detection scores that confirm a track, and that start one within a shot. The second is high
# because a false positive in the background gets another attempt at every detection.
CONFIRM_THRESHOLD, START_THRESHOLD = 0.3, 0.7
# A track that starts under this score is a weak start.
CONFIDENT_THRESHOLD = 0.55
# A new detection from `CONFIRM_THRESHOLD` up to this score is redetected.
_CERTAIN_THRESHOLD = 0.9
# In the first frame of a shot, and so in a still image, which gets no second attempt, redetection
# starts from this score, and `CONFIRM_THRESHOLD` starts a track.
CANDIDATE_THRESHOLD = 0.2
# The face score that a track needs: normally, and after a weak start or a time without detections.
_FACE_THRESHOLD, _STRICT_FACE_THRESHOLD = 0.5, 0.97
_MAX_UNDETECTED_SECONDS = 1.0
# A face is parsed again if its alignment error exceeds these: when it is new, and when tracked.
_NEW_ALIGNMENT_TOLERANCE, _TRACKED_ALIGNMENT_TOLERANCE = 0.06, 0.25
_MAX_PASSES = 3
_MIN_SCALE_PX = 12


class Query(NamedTuple):
    """The work that the tracker needs on the current image."""

    faces: Sequence[FaceRequest] = ()
    needs_detections: bool = False
    # Instead of the whole image, the detector examines these again.
    uncertain_detections: Sequence[Detection] = ()


class Response(NamedTuple):
    outputs: Sequence[FaceOutput]
    # Those from `CANDIDATE_THRESHOLD` on if the query needed them, or the redetected faces.
    detections: Sequence[Detection]


type Queries[T] = Generator[Query, Response, T]


@dataclass(frozen=True, kw_only=True)
class TrackerOptions:
    # The detector runs when either interval has elapsed.
    detection_interval_frames: int = 16
    detection_interval_seconds: float = 0.25
    # The pyramid level that the detector starts from. Level 1 finds faces 32 px wide.
    first_level: int = 1
    uses_temporal_filter: bool = True


def _is_weak_start(track: Track) -> bool:
    return not track.id and track.score < CONFIDENT_THRESHOLD


class Tracker:
    def __init__(self, options: TrackerOptions):
        self.options = options
        self.is_scene_cut = True
        self._tracks: list[Track] = []
        self._ids = itertools.count(1)
        self._cut_detector = SceneCutDetector()
        self._time_seconds = self._detection_seconds = -math.inf
        self._frames_since_detection = 0

    def is_detection_due(self, time_seconds: float) -> bool:
        """Whether the schedule needs detections for the next frame, at `time_seconds`."""
        interval = self.options.detection_interval_frames
        if any(track.is_lost for track in self._tracks):
            interval = min(interval, 2)
        return (
            self._frames_since_detection + 1 >= interval
            or time_seconds - self._detection_seconds >= self.options.detection_interval_seconds
        )

    def track_frame(self, image: FrameImage, time_seconds: float) -> Queries[list[Track]]:
        """Returns the tracks that are visible in the next frame, valid until the next call."""
        is_cut = self._cut_detector.detect_cut(image) or time_seconds < self._time_seconds
        self.is_scene_cut, self._time_seconds = is_cut, time_seconds
        self._tracks = [] if is_cut else [t for t in self._tracks if not self._has_expired(t)]
        previous_centers = {track: track.center_px for track in self._tracks}
        active_tracks = [track for track in self._tracks if track.output]
        runs_detector = is_cut or self.is_detection_due(time_seconds)
        self._frames_since_detection += 1
        if runs_detector:
            self._restart_schedule()
        detections = yield from self._parse_tracks(
            image, active_tracks, _TRACKED_ALIGNMENT_TOLERANCE, needs_detections=runs_detector
        )
        if not runs_detector and any(track.output is None for track in active_tracks):
            runs_detector = True
            self._restart_schedule()
            detections = (yield Query(needs_detections=True)).detections
        for track in self._tracks:
            # A track that has only a detection keeps it until the detector next runs.
            if runs_detector or track.output:
                track.detection = None
        if runs_detector:
            yield from self._apply_detections(image, detections)
        self._remove_duplicates()
        for track in find_ambiguous_tracks(self._tracks, image, refresh=runs_detector):
            track.id = 0
        for track in self._tracks:
            track.check_continuity(image, time_seconds)
            track.id = track.id or next(self._ids)
            track.predict_transform(previous_centers.get(track))
        return [track for track in self._tracks if not track.is_lost]

    def parse_detections(
        self, image: FrameImage, detections: Sequence[Detection], *, realign: bool
    ) -> Queries[list[Track]]:
        """Parse faces that the caller supplies. Without `realign`, in exactly their transforms."""
        self._time_seconds = 0.0
        tracks = [Track(detection, self._time_seconds) for detection in detections]
        tolerance = _NEW_ALIGNMENT_TOLERANCE if realign else math.inf
        yield from self._parse_tracks(
            image, tracks[:MAX_PARSED_FACES], tolerance, reject_low_scores=False
        )
        for track in tracks:
            track.id = next(self._ids)
        return tracks

    def _restart_schedule(self) -> None:
        self._detection_seconds, self._frames_since_detection = self._time_seconds, 0

    def _has_expired(self, track: Track) -> bool:
        return track.is_lost and self._time_seconds - track.confirmed_seconds > MAX_LOST_SECONDS

    def _passes_face_threshold(self, track: Track, output: FaceOutput) -> bool:
        is_detected = self._time_seconds - track.detected_seconds <= _MAX_UNDETECTED_SECONDS
        is_supported = is_detected and not _is_weak_start(track)
        return output.face_score >= (_FACE_THRESHOLD if is_supported else _STRICT_FACE_THRESHOLD)

    def _parse_tracks(
        self,
        image: FrameImage,
        tracks: Sequence[Track],
        alignment_tolerance: float,
        *,
        needs_detections: bool = False,
        reject_low_scores: bool = True,
    ) -> Queries[Sequence[Detection]]:
        """Parse `tracks`, and again those that were misaligned. Returns the detections."""
        uses_filter = self.options.uses_temporal_filter
        requests = {
            track: FaceRequest(image, track.frame_from_face, track.output if uses_filter else None)
            for track in tracks
        }
        outputs, detections = yield Query(list(requests.values()), needs_detections)
        for track in tracks:
            track.output = None
        for pass_number in range(1, _MAX_PASSES + 1):
            retries = {}
            for (track, request), output in zip(requests.items(), outputs, strict=True):
                if reject_low_scores and not self._passes_face_threshold(track, output):
                    continue
                track.update_from_output(output, self._time_seconds)
                target = track.target_transform
                if compute_alignment_error(output.frame_from_face, target) > alignment_tolerance:
                    retries[track] = request._replace(frame_from_face=target)
            if not retries or pass_number == _MAX_PASSES:
                break
            requests = retries
            outputs = (yield Query(list(requests.values()))).outputs
        return detections

    def _match_detections(self, detections: Sequence[Detection]) -> dict[int, Track]:
        """Match `detections` to tracks greedily by affinity. Returns {detection index: track}.

        A parsed track needs IoU > 0.3. Any other matches within 1.2 box sizes, at lower priority.
        """
        if not detections or not self._tracks:
            return {}
        detected = np.array([detection.box for detection in detections])
        tracked = np.array([track.box for track in self._tracks])
        iou = geometry.compute_iou(detected, tracked)
        distance, log_size_ratio = compare_boxes(detected, tracked)
        affinity = np.where(
            [track.output is None for track in self._tracks],
            (1.2 - distance) * (log_size_ratio < 0.5) / 4,
            np.where(iou > 0.3, iou, 0),
        )
        return {index: self._tracks[other] for index, other in match_greedily(affinity).items()}

    def _start_tracks(self, detections: Sequence[Detection]) -> Queries[list[Track]]:
        certain = [item for item in detections if item.score >= _CERTAIN_THRESHOLD]
        redetected: Sequence[Detection] = ()
        if uncertain := [item for item in detections if item.score < _CERTAIN_THRESHOLD]:
            redetected = (yield Query(uncertain_detections=uncertain)).detections
            # Redetection can move a poor box onto a face that is already known.
            known_boxes = np.array([item.box for item in certain] + [t.box for t in self._tracks])
            redetected = [
                item
                for item in redetected
                if not geometry.has_overlap(item.box, known_boxes, MAX_FACE_IOU)
            ]
        threshold = CONFIRM_THRESHOLD if self.is_scene_cut else START_THRESHOLD
        return [
            Track(detection, self._time_seconds)
            for detection in (*certain, *redetected)
            if detection.score >= threshold
        ]

    def _retry_upright(self, image: FrameImage, tracks: Sequence[Track]) -> Queries[None]:
        """Parse confident detections that the parser rejected again, if they were not upright.

        The detector can mistake the roll of a face that the frame cuts.
        """
        retries = []
        for track in tracks:
            if track.output or not track.detection or track.score < CONFIDENT_THRESHOLD:
                continue
            upright = replace(Detection.from_box(track.detection.box), score=track.score)
            if not track.detection.has_similar_roll(upright):
                track.reset_from_detection(upright, self._time_seconds)
                retries.append(track)
        if retries:
            yield from self._parse_tracks(image, retries, _NEW_ALIGNMENT_TOLERANCE)

    def _apply_detections(
        self, image: FrameImage, detections: Sequence[Detection]
    ) -> Queries[None]:
        min_score = CANDIDATE_THRESHOLD if self.is_scene_cut else CONFIRM_THRESHOLD
        detections = [detection for detection in detections if detection.score >= min_score]
        matches = self._match_detections(detections)
        recovered_tracks, unmatched = [], []
        for index, detection in enumerate(detections):
            track = matches.get(index)
            if track and track.output:
                track.confirm_detection(detection, self._time_seconds)
            elif track:
                track.reset_from_detection(detection, self._time_seconds)
                recovered_tracks.append(track)
            elif get_box_scale(detection.box) >= _MIN_SCALE_PX:
                unmatched.append(detection)
        new_tracks = yield from self._start_tracks(unmatched)
        capacity = MAX_PARSED_FACES - sum(t.output is not None for t in self._tracks)
        pending = sorted(recovered_tracks + new_tracks, key=lambda track: -track.detected_scale)
        rejected: set[Track] = set()
        while candidates := pending[:capacity]:
            yield from self._parse_tracks(image, candidates, _NEW_ALIGNMENT_TOLERANCE)
            yield from self._retry_upright(image, candidates)
            rejected.update(track for track in candidates if track.output is None)
            capacity -= sum(track.output is not None for track in candidates)
            del pending[: len(candidates)]
        # A weak start needs the parser's face score, which a face over the limit does not get.
        rejected.update(filter(_is_weak_start, pending))
        self._tracks += [track for track in new_tracks if track not in rejected]
        for track in rejected:
            track.detection = None

    def _remove_duplicates(self) -> None:
        """Of two tracks on one face, keep the one that is parsed, or else the older."""
        if len(self._tracks) < 2:
            return
        ranked = sorted(self._tracks, key=lambda track: track.output is None)
        boxes = np.array([track.box for track in ranked])
        is_duplicate = np.triu(geometry.compute_iou(boxes, boxes) > 0.5, 1)
        for first, second in zip(*np.nonzero(is_duplicate), strict=True):
            retained, duplicate = ranked[first], ranked[second]
            # A lost track is probably occluded by the other, and stays until its face reappears.
            if not duplicate.is_lost and duplicate in self._tracks and retained in self._tracks:
                self._tracks.remove(duplicate)
                retained.record_overlap(duplicate)
