"""Turns one frame's candidates and tracked faces into observations, and judges the weak ones.

The cost of a false positive grows with its area, and the detector is most certain of large faces.
So a small candidate is hidden on little evidence, and a large one needs more.
"""

from collections.abc import Sequence, Set

import numpy as np

from rtparse.anonymization.search import Candidate
from rtparse.anonymization.tracklets import Moment, Observation, Tracklet, link_observations
from rtparse.core import geometry
from rtparse.core.face import get_box_scale
from rtparse.inference.redetection import redetect_faces
from rtparse.result import InferenceResult
from rtparse.stream import Stream
from rtparse.tracking.matching import match_greedily

# A detection from this score on is a candidate. It continues a face that is already hidden.
CANDIDATE_THRESHOLD, STILL_CANDIDATE_THRESHOLD = 0.2, 0.14
# A candidate with both this score and this support is strong.
_STRONG_SCORE, _STRONG_SUPPORT = 0.75, 3.0
# The scales from which the parser examines a weak candidate, and from which one is large.
_MIN_PARSED_SCALE_PX, _MIN_LARGE_SCALE_PX = 20, 80
# The face score that it must give, far lower than a track needs: normally, and to a large face.
_MIN_FACE_SCORE, _MIN_LARGE_FACE_SCORE = 0.1, 0.5
# A large candidate with less support than this is rejected without it.
_MIN_LARGE_SUPPORT = 1.0
# In a still image, a face that is not large is hidden from this support on: the minimum up to
# `_MIN_PARSED_SCALE_PX`, then growing with its area to the maximum.
_MIN_STILL_SUPPORT, _MAX_STILL_SUPPORT = 0.15, 0.9
# In a video, it needs `_STRONG_SCORE`, or this score with this support. A face too small for
# the parser excites a single cell, so it needs no support.
_MIN_VIDEO_SCORE, _MIN_VIDEO_SUPPORT = 0.38, 1.5
# The parser is unreliable on a face with less than this fraction in the frame. It needs either
# `_STRONG_SCORE` or this support.
_MIN_VISIBLE_FRACTION, _MIN_CUT_SUPPORT = 0.85, 2.0
# A large one with this fraction in the frame is also redetected: a group can resemble a cut face.
_MIN_REDETECTED_FRACTION = 0.6
_VERIFICATION_INTERVAL_SECONDS = 0.2
_SAME_FACE_IOU = 0.4


def _remove_enclosing(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Without the weak candidates that enclose a much smaller strong one, such as its body."""
    strong = np.array([item.detection.box for item in candidates if _is_strong(item)])
    boxes = np.array([item.detection.box for item in candidates])
    containment = geometry.compute_containment(boxes, strong)
    area_ratios = geometry.compute_areas(boxes.reshape(-1, 1, 4)) / geometry.compute_areas(
        strong.reshape(-1, 4)
    )
    is_enclosing = ((containment > 0.7) & (area_ratios > 2)).any(1)
    return [
        candidate
        for candidate, encloses in zip(candidates, is_enclosing, strict=True)
        if _is_strong(candidate) or not encloses
    ]


def _is_strong(candidate: Candidate) -> bool:
    return candidate.detection.score >= _STRONG_SCORE and candidate.support >= _STRONG_SUPPORT


def _merge_faces(
    observations: Sequence[Observation], result: InferenceResult, moment: Moment
) -> list[Observation]:
    """Give each tracked face's id to its detection. Returns observations of the other faces."""
    iou = geometry.compute_iou(
        np.array([face.box for face in result.faces]),
        np.array([observation.box for observation in observations]),
    )
    matches, undetected = match_greedily(iou * (iou > _SAME_FACE_IOU)), []
    for index, face in enumerate(result.faces):
        if index in matches:
            observation = observations[matches[index]]
        else:
            roll_radians = geometry.get_roll(geometry.estimate_face_transform(face.landmarks))
            observation = Observation(moment, face.box, roll_radians, face.score, "tracked")
            undetected.append(observation)
        observation.face_id = face.id
        observation.is_accepted = observation.is_strong = True
    return undetected


class EvidenceCollector:
    """With `accepts_all`, every candidate is hidden, and the parser examines none."""

    def __init__(self, stream: Stream, *, accepts_all: bool, is_still: bool):
        self._stream, self._accepts_all, self._is_still = stream, accepts_all, is_still
        self.tracklets: list[Tracklet] = []

    def add_frame(
        self,
        result: InferenceResult,
        candidates: Sequence[Candidate],
        matching_ids: Set[int],
        moment: Moment,
    ) -> None:
        candidates = candidates if self._accepts_all else _remove_enclosing(candidates)
        transforms = [candidate.detection.frame_from_face for candidate in candidates]
        observations = [
            Observation(moment, detection.box, geometry.get_roll(transform), detection.score)
            for (detection, _), transform in zip(candidates, transforms, strict=True)
        ]
        for observation, candidate in zip(observations, candidates, strict=True):
            observation.is_strong = _is_strong(candidate)
            observation.is_accepted = observation.is_strong or self._is_plausible(candidate, result)
        observations += _merge_faces(observations, result, moment)
        for observation in observations:
            observation.matches_id = observation.face_id in matching_ids
        tracklets = link_observations(self.tracklets, observations, moment.time_seconds)
        indices = [
            k for k, item in enumerate(candidates) if self._needs_parser(item, tracklets[k], moment)
        ]
        if indices:
            outputs = self._stream.parse_faces(result.frame_image, [transforms[k] for k in indices])
            for index, output in zip(indices, outputs, strict=True):
                tracklets[index].verified_seconds = moment.time_seconds
                is_large = get_box_scale(observations[index].box) >= _MIN_LARGE_SCALE_PX
                min_score = _MIN_LARGE_FACE_SCORE if is_large else _MIN_FACE_SCORE
                observations[index].is_accepted = output.face_score >= min_score

    def remove_observations(self, before_seconds: float) -> None:
        for tracklet in self.tracklets:
            tracklet.remove_observations(before_seconds)
        self.tracklets = [tracklet for tracklet in self.tracklets if tracklet.observations]

    def _is_plausible(self, candidate: Candidate, result: InferenceResult) -> bool:
        """Whether a weak candidate is hidden without asking the parser."""
        box, score, support = candidate.detection.box, candidate.detection.score, candidate.support
        if self._accepts_all:
            return True
        if (scale_px := get_box_scale(box)) < _MIN_LARGE_SCALE_PX:
            if self._is_still:
                area_factor = max(1, scale_px / _MIN_PARSED_SCALE_PX) ** 2
                return support >= min(_MIN_STILL_SUPPORT * area_factor, _MAX_STILL_SUPPORT)
            is_supported = support >= _MIN_VIDEO_SUPPORT or scale_px < _MIN_PARSED_SCALE_PX
            if score >= (_MIN_VIDEO_SCORE if is_supported else _STRONG_SCORE):
                return True
        image, stream = result.frame_image, self._stream
        coverage = geometry.compute_coverage(box, np.array(image.box)).item()
        is_supported = support >= _MIN_CUT_SUPPORT or score >= _STRONG_SCORE
        if coverage >= _MIN_VISIBLE_FRACTION or not is_supported:
            return False
        if scale_px < _MIN_LARGE_SCALE_PX or coverage < _MIN_REDETECTED_FRACTION:
            return True
        faces = redetect_faces(stream.backend, image, [candidate.detection], stream.timer)
        return any(face.score >= CANDIDATE_THRESHOLD for face in faces)

    def _needs_parser(self, candidate: Candidate, tracklet: Tracklet, moment: Moment) -> bool:
        """A video's tracklet is examined once its scores add up, and then periodically."""
        observations, scale_px = tracklet.observations, get_box_scale(candidate.detection.box)
        if tracklet.has_been_strong or scale_px < _MIN_PARSED_SCALE_PX:
            return False
        if scale_px >= _MIN_LARGE_SCALE_PX and candidate.support < _MIN_LARGE_SUPPORT:
            return False
        accepted_times = [item.moment.time_seconds for item in observations if item.is_accepted]
        elapsed_seconds = moment.time_seconds - max([tracklet.verified_seconds, *accepted_times])
        is_persistent = self._is_still or sum(item.score for item in observations[-3:]) >= 0.7
        return is_persistent and elapsed_seconds >= _VERIFICATION_INTERVAL_SECONDS
