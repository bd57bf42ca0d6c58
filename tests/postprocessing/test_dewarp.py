import numpy as np
import pytest
from support import reference

from rtparse.core import geometry
from rtparse.core.box import Box
from rtparse.effects.draw_commands import get_overlay_palette
from rtparse.effects.overlay import draw_overlay
from rtparse.effects.spec import parse_effect
from rtparse.models.parser_io import FaceOutput
from rtparse.postprocessing.dewarp import ScoreSampler, compute_label_crops, find_dense_box

pytestmark = [
    pytest.mark.parametrize("seed", range(6)),
    pytest.mark.parametrize(
        "layout", [reference.LAYOUT, reference.EXTENDED_LAYOUT], ids=["helen", "extended"]
    ),
]


def merge_label_crops(crops, shape):
    labels = np.zeros(shape, int)
    for crop in crops:
        labels[crop.box.get_slices()] += crop.labels
    return labels


@pytest.mark.parametrize("kind", reference.IMAGE_KINDS[:2])
def test_labels_and_overlay_match_reference(seed, layout, kind):
    rng, label_set = np.random.default_rng(seed), layout.label_set
    image = reference.create_random_image(rng, kind)
    outputs = reference.create_random_outputs(rng, image.shape, layout=layout)
    palettes = [
        get_overlay_palette(label_set, face_id, image.rgb_from_samples) for face_id in (1, 2, 3)
    ]
    expected_labels, instances = reference.dewarp_labels(outputs, image.shape)
    expected_channels = reference.draw_overlay(image, expected_labels, instances, palettes, 0.5)

    crops, canvas = compute_label_crops(outputs, image.box), image.copy()
    for crop, palette in zip(crops, palettes, strict=True):
        draw_overlay(canvas, crop, palette, parse_effect("overlay", label_set))

    assert len(np.unique(expected_labels)) > 3
    assert (merge_label_crops(crops, image.shape) != expected_labels).mean() < 5e-4
    actual_channels = [samples for samples, _step in reference.split_channels(canvas)]
    for actual, expected in zip(actual_channels, expected_channels, strict=True):
        assert (np.abs(actual - expected) > 1).mean() < 1e-3


def test_large_face_sampled_at_half_resolution_matches_reference(seed, layout):
    rng, frame_box = np.random.default_rng(seed), Box(0, 0, 701, 601)
    scores = reference.create_random_scores(rng, layout)
    frame_from_face = geometry.make_similarity(rng.uniform(200, 400), seed, np.full(2, 300.0))
    outputs = [FaceOutput(frame_from_face, None, scores)]
    actual = merge_label_crops(compute_label_crops(outputs, frame_box), frame_box.shape)
    expected, _instances = reference.dewarp_labels(outputs, frame_box.shape)
    assert actual.any()
    assert (actual != expected).mean() < 5e-4


def test_dense_box_contains_every_pixel_of_its_classes(seed, layout):
    frame_box = Box(0, 0, 320, 240)
    outputs = reference.create_random_outputs(
        np.random.default_rng(seed), frame_box.shape, 1, layout
    )
    labels, _instances = reference.dewarp_labels(outputs, frame_box.shape)
    assert labels.any()
    for part_name in ("face", "hair", "head", "nose"):
        class_ids = layout.label_set.get_class_ids([part_name])
        is_selected = np.isin(labels, class_ids)
        box = find_dense_box(outputs[0], class_ids, frame_box)
        assert is_selected[box.get_slices()].sum() == is_selected.sum()


def test_scores_in_the_outermost_cells_end_at_the_face_range(seed, layout):
    rng, frame_box = np.random.default_rng(seed), Box(0, 0, 400, 400)
    scores = reference.create_random_scores(rng, layout)
    scores.maps.dense_scores[:] = 0
    scores.maps.dense_scores[-1] = 1
    frame_from_face = geometry.make_similarity(40, seed, np.full(2, 199.5))
    output = FaceOutput(frame_from_face, None, scores)
    labels = merge_label_crops(compute_label_crops([output], frame_box), frame_box.shape)
    (sampled,) = ScoreSampler(output, frame_box).sample_dense(
        scores.maps.dense_scores[-1:], frame_box
    )
    for mask in (labels > 0, sampled > 0.5):
        pixels = np.argwhere(mask)[:, ::-1]
        face_points = geometry.transform_points(geometry.invert_transform(frame_from_face), pixels)
        np.testing.assert_allclose(np.abs(face_points).max(0), (2, 4), atol=0.02)
