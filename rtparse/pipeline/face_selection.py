"""Checks the ids that a job names, and gathers what decides who stays visible in a video."""

import math
import threading

from rtparse.anonymization.corrections import NO_CORRECTIONS, Corrections, CorrectionsFile
from rtparse.anonymization.visibility import VisibilityPolicy
from rtparse.errors import UsageError
from rtparse.job import Job
from rtparse.media.uri import MediaUri
from rtparse.pipeline.decoding import DecodeStage, LoadedFrame
from rtparse.pipeline.frame_queue import CancelledError

# The scan continues for this long after the last chosen person appears, who may overlap another.
_SCAN_MARGIN_SECONDS = 1.0


def load_corrections(job: Job, source: MediaUri) -> Corrections:
    if job.corrections is None:
        return NO_CORRECTIONS
    return CorrectionsFile.read(job.corrections).select_input(source.path)


def check_named_ids(job: Job, corrections: Corrections, max_face_id: int, source: object) -> None:
    """Raise for an id that never appeared. Ids are consecutive from 1."""
    ids_by_option = {
        "--only": job.only or (),
        "--spare": job.spare,
        "--corrections": corrections.hidden_ids | corrections.visible_ids,
    }
    for option, face_ids in ids_by_option.items():
        if missing_ids := sorted(face_id for face_id in set(face_ids) if face_id > max_face_id):
            found = {0: "no faces", 1: "only id 1"}.get(max_face_id, f"ids 1 to {max_face_id}")
            raise UsageError(
                f"{option} names id {', '.join(map(str, missing_ids))}, but {source} has {found}; "
                "`rtparse faces` shows each id"
            )


def collect_evidence(
    decoder: DecodeStage, job: Job, policy: VisibilityPolicy, cancellation: threading.Event | None
) -> None:
    """Track until all of `job.only` have appeared, so that others can be visible before that."""
    assert job.only
    end_seconds = math.inf
    decoder.start()
    for item in decoder:
        if cancellation and cancellation.is_set():
            raise CancelledError
        if not isinstance(item, LoadedFrame):
            continue
        result = decoder.track_frame(item)
        policy.observe_frame(result)
        if decoder.stream.max_face_id >= max(job.only):
            end_seconds = min(end_seconds, result.time_seconds + _SCAN_MARGIN_SECONDS)
        if result.time_seconds >= end_seconds:
            return
    check_named_ids(job, policy.corrections, decoder.stream.max_face_id, decoder.reader.source)
