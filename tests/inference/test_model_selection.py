import shutil

import numpy as np
import pytest

import rtparse
from rtparse.core import geometry
from rtparse.core.image import Image
from rtparse.diagnostics.synthetic import render_portrait
from rtparse.inference.model_selection import EXIT_SCALE_PX, START_SCALE_PX
from rtparse.models.cpu_sessions import ParserSession
from rtparse.models.model_file import BUNDLED_DIRECTORY
from rtparse.models.parser_io import FaceRequest

SMALL_SIZE, FULL_SIZE = 160, 256


def render_face(zoom):
    return render_portrait(400, 400, (200, 200), zoom)


def track_small_face(parser):
    """The third frame's result, which is the first in which the small model runs."""
    for index in range(3):
        result = parser.track(render_face(0.55) // 2 + np.uint8(40 * (index % 2)), index / 30)
    return result


def get_input_size(result):
    (output,) = result.outputs.values()
    return output.scores.layout.input_size


def copy_models(directory, names_by_source):
    for source, name in names_by_source.items():
        shutil.copy(BUNDLED_DIRECTORY / source, directory / name)
    return directory / "mine.onnx"


@pytest.mark.parametrize("seed", range(3))
def test_model_changes_only_outside_the_hysteresis_band(cpu_parser, seed):
    stream, image = cpu_parser.open_stream(), Image.from_rgb(render_face(1))
    output, expected = None, FULL_SIZE
    for scale_px in np.random.default_rng(seed).uniform(START_SCALE_PX - 9, EXIT_SCALE_PX + 9, 20):
        if output and not START_SCALE_PX <= scale_px < EXIT_SCALE_PX:
            expected = SMALL_SIZE if scale_px < START_SCALE_PX else FULL_SIZE
        transform = geometry.make_similarity(scale_px, 0, np.full(2, 200))
        requests = [FaceRequest(image, transform, output)]
        output = stream.backend.parse_faces(requests, stream.timer)[0].result()
        assert output.scores.layout.input_size == expected


def test_approaching_face_keeps_its_id_and_changes_model_once(parser):
    zooms = np.geomspace(0.5, 1.8, 40)
    results = [parser.track(render_face(zoom), index / 30) for index, zoom in enumerate(zooms)]
    assert {face.id for result in results for face in result.faces} == {1}
    first_size, *sizes = map(get_input_size, results)
    assert first_size == FULL_SIZE
    assert sizes == sorted(sizes)
    assert set(sizes) == {SMALL_SIZE, FULL_SIZE}


@pytest.mark.parametrize("classes", ["helen", "celebamask", "bisenet"])
def test_small_model_agrees_with_the_full_size_one(classes):
    results = []
    for precision in ("int8", "fp32"):
        with rtparse.Parser("cpu", classes=classes, precision=precision) as parser:
            results.append(track_small_face(parser))
    assert list(map(get_input_size, results)) == [SMALL_SIZE, FULL_SIZE]
    first, second = (result.labels for result in results)
    assert (first == second)[(first | second) > 0].mean() > 0.8


def test_small_face_alternates_between_the_two_models(parser, monkeypatch):
    track_small_face(parser)
    sizes, run = [], ParserSession.run
    monkeypatch.setattr(
        ParserSession, "run", lambda *args: sizes.append(len(args[1])) or run(*args)
    )
    for index in range(3, 7):
        rgb = render_face(0.55) // 2 + np.uint8(40 * (index % 2))
        assert get_input_size(parser.track(rgb, index / 30)) == SMALL_SIZE
    assert sizes == [FULL_SIZE, SMALL_SIZE] * 2


def test_still_image_gets_the_full_size_model(cpu_parser):
    assert get_input_size(cpu_parser.parse(render_face(0.55))) == FULL_SIZE


def test_model_without_a_small_variant_parses_every_face_itself(tmp_path):
    names = {"fast.onnx": "mine.onnx", "fast.int8.onnx": "mine.int8.onnx"}
    with rtparse.Parser("cpu", model=copy_models(tmp_path, names)) as parser:
        assert get_input_size(track_small_face(parser)) == FULL_SIZE


def test_small_variant_with_other_classes_is_refused(tmp_path):
    names = {
        "fast.onnx": "mine.onnx",
        "fast.int8.onnx": "mine.int8.onnx",
        "fast-19.int8.onnx": "mine-small.int8.onnx",
    }
    with (
        rtparse.Parser("cpu", model=copy_models(tmp_path, names)) as parser,
        pytest.raises(
            rtparse.InputError, match=r"mine-small\.int8\.onnx does not have the classes"
        ),
    ):
        track_small_face(parser)
