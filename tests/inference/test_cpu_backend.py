import threading

import numpy as np
from support.clips import write_clip

import rtparse
from rtparse.diagnostics.synthetic import render_face_grid
from rtparse.models.cpu_sessions import ParserSession

_BARRIER_TIMEOUT_SECONDS = 60


def test_each_face_gets_a_thread_on_a_many_core_machine(monkeypatch):
    monkeypatch.setenv("RTPARSE_THREADS", "16")
    barrier, run = threading.Barrier(16), ParserSession.run
    arrival_indices = []

    def run_after_barrier(*args):
        arrival_indices.append(barrier.wait(_BARRIER_TIMEOUT_SECONDS))
        return run(*args)

    monkeypatch.setattr(ParserSession, "run", run_after_barrier)
    landmarks = [rtparse.core.geometry.TEMPLATE * 50 + 40 + 8 * index for index in range(16)]
    with rtparse.Parser("cpu") as parser:
        parser.parse(render_face_grid(320, 240, 1, 0.0), landmarks=landmarks)
    assert sorted(arrival_indices) == list(range(16))


def test_masks_do_not_depend_on_the_thread_count(monkeypatch, tmp_path):
    clip, labels = write_clip(tmp_path / "in.mp4"), []
    for thread_count in ("1", "16"):
        monkeypatch.setenv("RTPARSE_THREADS", thread_count)
        masks_path = tmp_path / f"masks{thread_count}.mkv"
        rtparse.process_video(clip, job=rtparse.Job(masks=masks_path))
        labels.append([result.labels for result in rtparse.read_masks(masks_path)])
    assert np.any(labels[0])
    np.testing.assert_array_equal(*labels)
