"""The tracker alone: its queries are answered from a script, with no backend."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest

from rtparse.core import geometry
from rtparse.core.face import Detection
from rtparse.core.image import Image
from rtparse.models.parser_io import FaceOutput
from rtparse.tracking.tracker import CONFIDENT_THRESHOLD, Response, Tracker, TrackerOptions

IMAGE = Image((np.full((240, 640, 3), 120, np.uint8),))


class ScriptedFace(NamedTuple):
    x: float = 200
    detection_score: float = 0.9
    face_score: float = 0.99
    # The horizontal error of the detection, which the parser's landmarks do not have.
    detection_error_px: float = 0
    detection_error_degrees: float = 0
    is_detected: bool = True
    # What redetection adds to `detection_score`.
    score_change: float = 0

    @property
    def landmarks_px(self):
        return 80 * geometry.TEMPLATE + (self.x, 120)

    @property
    def detection(self):
        roll, origin_px = np.radians(self.detection_error_degrees), (self.x, 120)
        landmarks_px = geometry.transform_points(
            geometry.make_similarity(80, roll, np.add(origin_px, (self.detection_error_px, 0))),
            geometry.TEMPLATE,
        )
        return Detection(
            Detection.from_landmarks(landmarks_px).box, landmarks_px, self.detection_score
        )


class TrackedFrame(NamedTuple):
    face_ids: list[int]
    queries: list
    outputs: list[FaceOutput]

    @property
    def detection_count(self):
        return sum(query.needs_detections for query in self.queries)


def create_output(request, faces):
    """The pose of the face within one face unit and 45° of the request, or a face score of 0."""
    face_from_frame, pose = geometry.invert_transform(request.frame_from_face), np.zeros(11)
    for face in faces:
        points = geometry.transform_points(face_from_frame, face.landmarks_px)
        if np.abs(points).max() < 1 and abs(geometry.get_roll(face_from_frame)) < np.pi / 4:
            pose = np.append(np.tanh(points), face.face_score)
    return FaceOutput(request.frame_from_face, pose, scores=None)


def answer_queries(generator, faces):
    queries, outputs, response = [], [], None
    while True:
        try:
            query = generator.send(response)
        except StopIteration as stop:
            return TrackedFrame([track.id for track in stop.value], queries, outputs)
        detected = [face for face in faces if face.is_detected and query.needs_detections]
        detections = [face.detection for face in detected] + [
            replace(item, score=item.score + faces[0].score_change)
            for item in query.uncertain_detections
        ]
        response = Response([create_output(request, faces) for request in query.faces], detections)
        queries.append(query)
        outputs += response.outputs


def track_script(script, frame_rate=32, **options):
    """`script` has the faces of each frame. At the default rate, frame times are exact."""
    tracker = Tracker(TrackerOptions(**options))
    return [
        answer_queries(tracker.track_frame(IMAGE, index / frame_rate), faces)
        for index, faces in enumerate(script)
    ]


def list_detection_indices(frames):
    assert max(frame.detection_count for frame in frames) == 1
    return [index for index, frame in enumerate(frames) if frame.detection_count]


@pytest.mark.parametrize(
    ("frame_rate", "expected"), [(128, [0, 16]), (32, [0, 8, 16]), (8, list(range(0, 17, 2)))]
)
def test_detector_runs_at_the_shorter_of_the_two_intervals(frame_rate, expected):
    assert list_detection_indices(track_script([[ScriptedFace()]] * 17, frame_rate)) == expected


def test_tracked_faces_and_due_detection_share_one_query():
    frames = track_script([[ScriptedFace(200), ScriptedFace(400)]] * 9)
    (query,) = frames[8].queries
    assert len(query.faces) == 2
    assert query.needs_detections
    assert all(frame.face_ids == [1, 2] for frame in frames)


@pytest.mark.parametrize("uses_temporal_filter", [True, False])
def test_request_has_the_previous_output_only_with_the_temporal_filter(uses_temporal_filter):
    first, second = track_script([[ScriptedFace()]] * 2, uses_temporal_filter=uses_temporal_filter)
    (request,) = second.queries[0].faces
    assert request.previous is (first.outputs[-1] if uses_temporal_filter else None)


def test_lost_track_triggers_detection_at_once_then_every_second_frame_until_it_expires():
    frames = track_script([[ScriptedFace()]] * 3 + [[]] * 25)
    assert list_detection_indices(frames) == [0, *range(3, 18, 2), 25]
    assert [frame.face_ids for frame in frames] == [[1]] * 3 + [[]] * 25


@pytest.mark.parametrize(("gap_frame_count", "expected_id"), [(14, 1), (18, 2)])
def test_id_is_recovered_only_before_the_track_expires(gap_frame_count, expected_id):
    visible = [[ScriptedFace()]] * 9
    assert track_script(visible + [[]] * gap_frame_count + visible)[-1].face_ids == [expected_id]


@pytest.mark.parametrize(
    ("face", "expected_ids"),
    [
        (ScriptedFace(detection_score=CONFIDENT_THRESHOLD), [1]),
        (ScriptedFace(detection_score=CONFIDENT_THRESHOLD - 0.01), [1]),
        (ScriptedFace(detection_score=CONFIDENT_THRESHOLD - 0.01, face_score=0.9), []),
        (ScriptedFace(face_score=0.49), []),
    ],
)
def test_new_track_needs_both_the_detection_score_and_the_face_score(face, expected_ids):
    assert track_script([[face]])[0].face_ids == expected_ids


@pytest.mark.parametrize(
    ("face", "expected_ids", "expected_parse_count"),
    [
        # The third pass corrects the offset of the rotated box.
        (ScriptedFace(detection_error_degrees=90), [1], 3),
        (ScriptedFace(detection_error_degrees=180), [1], 3),
        (ScriptedFace(detection_error_degrees=90, face_score=0.4), [], 2),
        (
            ScriptedFace(detection_error_degrees=90, detection_score=CONFIDENT_THRESHOLD - 0.01),
            [],
            1,
        ),
        (ScriptedFace(detection_error_degrees=20, face_score=0.4), [], 1),
    ],
)
def test_only_a_confident_rotated_detection_is_retried_upright(
    face, expected_ids, expected_parse_count
):
    (frame,) = track_script([[face]])
    assert (frame.face_ids, len(frame.outputs)) == (expected_ids, expected_parse_count)


@pytest.mark.parametrize(("detection_score", "expected_ids"), [(0.5, []), (0.69, []), (0.7, [1])])
def test_track_needs_a_higher_score_to_start_within_a_shot(detection_score, expected_ids):
    face = ScriptedFace(detection_score=detection_score)
    assert track_script([[]] + [[face]] * 9)[-1].face_ids == expected_ids


@pytest.mark.parametrize(
    ("detection_score", "score_change", "expected_first_ids", "expected_later_ids"),
    [(0.95, -0.9, [1], [1]), (0.8, -0.6, [], []), (0.4, 0.3, [1], [1]), (0.25, 0.5, [1], [])],
)
def test_redetection_decides_whether_an_uncertain_detection_starts_a_track(
    detection_score, score_change, expected_first_ids, expected_later_ids
):
    faces = [ScriptedFace(detection_score=detection_score, score_change=score_change)]
    assert track_script([faces])[0].face_ids == expected_first_ids
    assert track_script([[]] + [faces] * 8)[-1].face_ids == expected_later_ids


@pytest.mark.parametrize(("face_score", "expected_ids"), [(0.9, []), (0.99, [1])])
def test_track_undetected_for_a_second_needs_a_higher_face_score(face_score, expected_ids):
    undetected = ScriptedFace(face_score=face_score, is_detected=False)
    frames = track_script([[ScriptedFace()]] + [[undetected]] * 35)
    assert frames[32].face_ids == [1]
    assert frames[35].face_ids == expected_ids


@pytest.mark.parametrize(("detection_error_px", "expected_pass_count"), [(2, 1), (12, 2)])
def test_misaligned_new_face_is_parsed_again(detection_error_px, expected_pass_count):
    face = ScriptedFace(detection_error_px=detection_error_px)
    (frame,) = track_script([[face]])
    assert len(frame.outputs) == expected_pass_count
    assert frame.outputs[-1].frame_from_face[0, 2] == pytest.approx(face.x, abs=2.01)


def test_rejected_candidate_leaves_its_capacity_to_the_next_face(monkeypatch):
    monkeypatch.setattr("rtparse.tracking.tracker.MAX_PARSED_FACES", 1)
    (frame,) = track_script([[ScriptedFace(100, face_score=0.1), ScriptedFace(400)]])
    assert [output.face_score for output in frame.outputs] == [0.1, 0.99]


def test_two_detections_of_one_face_start_one_track():
    (frame,) = track_script([[ScriptedFace(), ScriptedFace(detection_error_px=12)]])
    assert frame.face_ids == [1]


@pytest.mark.parametrize(("realign", "expected_pass_count"), [(False, 1), (True, 2)])
def test_supplied_detection_is_parsed_whatever_its_face_score(realign, expected_pass_count):
    face = ScriptedFace(face_score=0.1, detection_error_px=12)
    queries = Tracker(TrackerOptions()).parse_detections(IMAGE, [face.detection], realign=realign)
    frame = answer_queries(queries, [face])
    assert frame.face_ids == [1]
    assert len(frame.outputs) == expected_pass_count
    assert frame.detection_count == 0
