import itertools
import os
import resource
import select
import signal
import socket
import subprocess
import threading
import time

import numpy as np
import pytest
from support.clips import COMMAND, decode_frames, render_face_frames, write_clip

import rtparse
from rtparse.effects.renderer import Renderer
from rtparse.media.normalizer import FrameNormalizer
from rtparse.media.writer import VideoWriter
from rtparse.stream import Stream

STAGE_THREAD_NAMES = ("rtparse-decode", "rtparse-encode")


def list_stage_threads():
    return [thread for thread in threading.enumerate() if thread.name in STAGE_THREAD_NAMES]


@pytest.fixture(scope="module")
def long_clip(tmp_path_factory):
    return write_clip(
        tmp_path_factory.mktemp("long") / "in.mp4",
        render_face_frames(60) * 25,
        audio=["aac"],
        options={"preset": "ultrafast", "crf": "30"},
    )


@pytest.fixture
def existing_output(tmp_path):
    """An output that must be unchanged, and the only file in its directory, after the test."""
    output = tmp_path / "out.mp4"
    output.write_text("existing")
    yield output
    assert os.listdir(tmp_path) == ["out.mp4"]
    assert output.read_text() == "existing"
    assert not list_stage_threads()


@pytest.mark.parametrize("name", ["in.mp4", "in.mkv", "in.avi"])
def test_truncated_input_yields_the_decodable_frames(cli, parser, tmp_path, name):
    options = {"movflags": "faststart"} if name.endswith("mp4") else None
    source = write_clip(tmp_path / name, render_face_frames(60), container_options=options)
    os.truncate(source, source.stat().st_size * 6 // 10)
    exit_code, stderr = cli("video", source, output := tmp_path / "out.mp4")
    assert exit_code == 6
    assert "is damaged" in stderr
    assert "of 2.00 s" in stderr
    results = []
    with pytest.raises(rtparse.DamagedInputError):
        results.extend(rtparse.parse_video(source, parser))
    assert 20 < len(decode_frames(output)) == len(results) < 45


@pytest.mark.parametrize("name", ["in.mp4", "in.ts", "in.mkv"])
def test_interior_corruption_is_skipped_and_reported(cli, tmp_path, name):
    source = write_clip(tmp_path / name, render_face_frames(60), options={"g": "10"})
    with source.open("r+b") as file:
        file.seek(source.stat().st_size // 2)
        file.write(np.random.default_rng(0).bytes(9000))
    exit_code, stderr = cli("video", source, output := tmp_path / "out.mp4")
    assert exit_code == 6
    assert "lost or concealed" in stderr
    frames = decode_frames(output)
    assert len(frames) >= 45
    assert frames[-1].time > 1.9


def test_missing_mp4_index_is_reported(cli, clip, tmp_path):
    source = tmp_path / "in.mp4"
    source.write_bytes(clip.read_bytes()[:9000])
    exit_code, stderr = cli("video", source, tmp_path / "out.mp4")
    assert exit_code == 3
    assert "index is missing" in stderr


@pytest.mark.parametrize(
    ("stage_class", "method_name", "max_call_count"),
    [
        (FrameNormalizer, "create_images", 9),
        (Stream, "track_image", 9),
        # The render pool runs ahead of the encoder by up to 8 queued frames and one being queued.
        (Renderer, "render", 18),
        (VideoWriter, "write_frame", 9),
    ],
)
def test_exception_in_one_stage_stops_all_stages(
    parser, long_clip, existing_output, monkeypatch, stage_class, method_name, max_call_count
):
    original_method = getattr(stage_class, method_name)
    call_counter = itertools.count(1)
    call_numbers = []

    def fail_on_ninth_call(*arguments, **options):
        call_number = next(call_counter)
        call_numbers.append(call_number)
        if call_number == 9:
            raise ZeroDivisionError
        return original_method(*arguments, **options)

    monkeypatch.setattr(stage_class, method_name, fail_on_ninth_call)
    job = rtparse.Job(
        overwrite=True,
        masks=existing_output.with_name("masks"),
        tracks=existing_output.with_name("tracks.jsonl"),
    )
    with pytest.raises(ZeroDivisionError):
        rtparse.process_video(long_clip, existing_output, job, parser)
    assert 9 <= len(call_numbers) <= max_call_count


@pytest.mark.parametrize("thread_name", ["rtparse-decode", "rtparse-encode"])
@pytest.mark.parametrize("has_started", [False, True])
def test_interrupt_while_a_stage_starts_leaves_no_thread(
    long_clip, existing_output, parser, monkeypatch, thread_name, has_started
):
    start, threads = threading.Thread.start, []

    def start_with_interrupt(thread):
        if thread.name != thread_name or has_started:
            start(thread)
        if thread.name == thread_name:
            threads.append(thread)
            raise KeyboardInterrupt

    monkeypatch.setattr(threading.Thread, "start", start_with_interrupt)
    with pytest.raises(KeyboardInterrupt):
        rtparse.process_video(long_clip, existing_output, rtparse.Job(overwrite=True), parser)
    assert [thread.is_alive() for thread in threads] == [False]


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_leaves_no_partial_output(long_clip, existing_output, signal_number):
    process = subprocess.Popen(
        [*COMMAND, "video", long_clip, existing_output, "--overwrite"],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    # Wait until the temporary output has data.
    while not any(path.stat().st_size for path in existing_output.parent.glob(".*/*")):
        assert process.poll() is None
        time.sleep(0.02)
    process.send_signal(signal_number)
    _, stderr = process.communicate(timeout=20)
    assert stderr == "rtparse: stopped; unfinished outputs were not written\n"
    assert process.returncode == 128 + signal_number


@pytest.mark.parametrize(
    "output_arguments",
    [["out.mp4"], ["--masks", "masks.mkv"], ["--masks", "masks/"], ["--tracks", "tracks.jsonl"]],
)
def test_full_disk_is_reported_in_one_line(long_clip, existing_output, output_arguments):
    """RLIMIT_FSIZE fails the same writes as a full disk, and needs no privileges."""
    process = subprocess.run(
        [*COMMAND, "video", long_clip, *output_arguments, "--overwrite"],
        cwd=existing_output.parent,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20000, 20000)),
        capture_output=True,
        text=True,
    )
    assert process.returncode == 4
    assert process.stderr.count("\n") == 1
    assert "File too large" in process.stderr


def test_unwritable_directory_is_reported_in_one_line(cli, clip, existing_output):
    exit_code, stderr = cli("video", clip, existing_output / "inside a file.mp4")
    assert exit_code == 4
    assert stderr.startswith("rtparse: cannot write")
    assert stderr.count("\n") == 1


def test_breaking_out_of_parse_video_releases_resources(long_clip):
    def count_descriptors_and_threads():
        return len(os.listdir("/proc/self/fd")), threading.active_count()

    expected_counts = count_descriptors_and_threads()
    for _ in rtparse.parse_video(long_clip):
        assert list_stage_threads()
        break
    assert count_descriptors_and_threads() == expected_counts


@pytest.mark.parametrize(
    ("name", "template"),
    [
        ("in.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{url}\n#EXT-X-ENDLIST\n"),
        ("in.mp4", "ffconcat version 1.0\nfile {url}\n"),
    ],
)
def test_local_playlist_opens_no_network_connection(cli, tmp_path, name, template):
    source = tmp_path / name
    with socket.create_server(("127.0.0.1", 0)) as server:
        source.write_text(template.format(url=f"http://127.0.0.1:{server.getsockname()[1]}/a.ts"))
        exit_code, _ = cli("video", source, tmp_path / "out.mp4")
        assert exit_code == 3
        pending_connections, _, _ = select.select([server], [], [], 0)
        assert not pending_connections
