"""Each kernel's definition in plain float64 NumPy, and seeded random inputs for it."""

import dataclasses

import numpy as np

from rtparse.core import geometry
from rtparse.core.image import Image
from rtparse.core.label_set import HELEN
from rtparse.core.warp import select_pyramid_level
from rtparse.media.color import FrameFormat
from rtparse.models.parser_io import FaceOutput, Scores, TensorLayout

LAYOUT = TensorLayout(256, 128, 48)
# Another count and order of classes than HELEN's, in maps of other sizes.
EXTENDED_LABEL_SET = dataclasses.replace(
    HELEN,
    name="extended",
    class_names=(*HELEN.class_names, "hat", "neck", "glasses"),
    palette_rgb=(*HELEN.palette_rgb, (200, 0, 0), (0, 140, 140), (0, 200, 200)),
    dense_class_ids=(1, 12, 10, 13, 11),
    roi_class_ids=((6,), (9, 8, 7), (2,), (3,), (4,), (5,)),
    groups=HELEN.groups | {"face": (*HELEN.groups["face"], 13), "head": tuple(range(1, 14))},
)
EXTENDED_LAYOUT = TensorLayout(160, 80, 32, EXTENDED_LABEL_SET)
IMAGE_KINDS = ("rgb", "601 limited 4:2:0 8", "709 full 4:4:4 8", "2020 limited 4:2:0 8")
IMAGE_KINDS_10_BIT = ("709 limited 4:2:0 10", "2020 full 4:4:4 10")


def sample_bilinear(array, x, y, outside):
    padded = np.pad(array.astype(float), 1, constant_values=outside)
    x, y = np.clip(x, -1, array.shape[1]) + 1, np.clip(y, -1, array.shape[0]) + 1
    left, top = np.minimum(x.astype(int), array.shape[1]), np.minimum(y.astype(int), array.shape[0])
    dx, dy = x - left, y - top
    upper = padded[top, left] * (1 - dx) + padded[top, left + 1] * dx
    lower = padded[top + 1, left] * (1 - dx) + padded[top + 1, left + 1] * dx
    return upper * (1 - dy) + lower * dy


def split_channels(image):
    """Each channel's samples, and its step in pixels."""
    if len(image.arrays) == 1:
        return [(image.arrays[0][..., channel], 1) for channel in range(3)]
    return [(plane.samples, plane.step) for plane in image.planes]


def warp_face(image, frame_from_face, size):
    axis = np.arctanh((2 * np.arange(size) + 1) / size - 1)
    points = np.dstack(np.meshgrid(axis, axis)) @ frame_from_face[:, :2].T + frame_from_face[:, 2]
    black, samples = image.samples_from_rgb[:, 3].round(), []
    for (array, step), outside in zip(split_channels(image), black, strict=True):
        factor = max(step, 2 ** select_pyramid_level(frame_from_face, size, image.shape))
        side = factor // step
        rows, columns = array.shape[0] // side, array.shape[1] // side
        blocks = array[: rows * side, : columns * side].reshape(rows, side, columns, side)
        x, y = np.moveaxis((points + 0.5) / factor - 0.5, 2, 0)
        samples.append(sample_bilinear(blocks.mean((1, 3)), x, y, outside))
    matrix = image.rgb_from_samples
    return (np.dstack(samples) @ matrix[:, :3].T + matrix[:, 3]).clip(0, 255)


def dewarp_labels(outputs, shape):
    """Each pixel's label, and the index from 1 of the face that it belongs to."""
    pixels = np.dstack(np.meshgrid(np.arange(shape[1]), np.arange(shape[0])))
    labels, instances, highest = np.zeros(shape, int), np.zeros(shape, int), np.zeros(shape)
    for index, output in enumerate(outputs, 1):
        maps, layout = output.scores.maps, output.scores.layout
        face_from_frame = geometry.invert_transform(output.frame_from_face)
        face_points = geometry.transform_points(face_from_frame, pixels)
        u, v = np.moveaxis(np.tanh(face_points), 2, 0)
        size = layout.dense_size
        x, y = (((t + 1) * size / 2 - 0.5).clip(0, size - 1) for t in (u, v))
        dense = [sample_bilinear(scores, x, y, 0) for scores in maps.dense_scores]
        size = layout.part_size
        parts = [
            sample_bilinear(
                s, (u - x0) / (x1 - x0) * size - 0.5, (v - y0) / (y1 - y0) * size - 0.5, 0
            )
            for s, (x0, y0, x1, y1) in zip(maps.part_scores, maps.part_boxes, strict=True)
        ]
        skin_id, *other_ids = layout.label_set.dense_class_ids
        part_ids = np.array([skin_id, *layout.label_set.part_class_ids])
        in_face = part_ids[np.argmax([1 - sum(parts), *parts], 0)]
        own = np.choose(np.argmax([1 - sum(dense), *dense], 0), [0, in_face, *other_ids])
        wins = (own > 0) & (sum(dense) > highest) & (np.abs(face_points) <= (2, 4)).all(2)
        labels[wins], instances[wins], highest[wins] = own[wins], index, sum(dense)[wins]
    return labels, instances


def draw_overlay(image, labels, instances, palettes, opacity):
    colors = np.array([palettes[0], *palettes], float)[instances, labels]
    channels = []
    for channel, (array, step) in enumerate(split_channels(image)):
        weight = opacity * (labels[::step, ::step] > 0)
        channels.append(array + weight * (colors[::step, ::step, channel] - array))
    return channels


def _filter_window(array, radius, reduce):
    for axis in range(2):
        padded = np.pad(
            array, [(radius, radius) if k == axis else (0, 0) for k in range(2)], "reflect"
        )
        array = reduce(np.lib.stride_tricks.sliding_window_view(padded, 2 * radius + 1, axis), -1)
    return array


def feather_mask(mask, radius):
    return _filter_window(_filter_window(mask.astype(float), radius + 1, np.max), radius, np.mean)


def _make_area_matrix(count, length):
    edges = np.linspace(0, length, count + 1)[:, None]
    overlap = np.minimum(edges[1:], np.arange(length) + 1) - np.maximum(
        edges[:-1], np.arange(length)
    )
    return overlap.clip(0) * count / length


def _make_enlargement_matrix(length, count, is_blur):
    """Nearest neighbor, or a Gaussian of 0.7 cells followed by cubic convolution."""
    positions = (np.arange(length) + 0.5) * count / length
    if not is_blur:
        return np.eye(count)[positions.astype(int)]
    taps = np.exp(-(np.arange(-3, 4) ** 2) / (2 * 0.7**2))
    padded = np.pad(np.eye(count), ((3, 3), (0, 0)), "reflect")
    gaussian = np.lib.stride_tricks.sliding_window_view(padded, 7, 0) @ taps / taps.sum()
    d = np.abs(positions[:, None] - 0.5 - np.arange(-2, count + 2)).clip(0, 2)
    cubic = np.where(d <= 1, 1.25 * d**3 - 2.25 * d**2 + 1, -0.75 * (d**3 - 5 * d**2 + 8 * d - 4))
    return cubic @ np.pad(gaussian, ((2, 2), (0, 0)), "edge")


def obscure_box(image, box, alpha, cell_counts, is_blur):
    (columns, rows), channels = cell_counts, []
    for array, step in split_channels(image):
        max_sample, array = 255 if array.dtype == np.uint8 else 1023, array.astype(float)
        region = array[box.get_slices(step=step)]
        height, width = region.shape
        cells = (
            _make_area_matrix(rows, height) @ region @ _make_area_matrix(columns, width).T
        ).round()
        down = _make_enlargement_matrix(height, rows, is_blur)
        target = down @ cells @ _make_enlargement_matrix(width, columns, is_blur).T
        weight = _make_area_matrix(height, len(alpha)) @ alpha
        weight = weight @ _make_area_matrix(width, alpha.shape[1]).T
        region += weight * (target.clip(0, max_sample) - region)
        channels.append(array)
    return channels


def create_random_image(rng, kind, shape=None):
    height, width = rng.integers(150, 330, 2) if shape is None else shape
    if kind == "rgb":
        return Image((rng.integers(0, 256, (height, width, 3), np.uint8),))
    matrix, color_range, subsampling, bit_depth = kind.split()
    frame_format = FrameFormat(
        width=width,
        height=height,
        is_10_bit=bit_depth == "10",
        colorspace={"601": 6, "709": 1, "2020": 9}[matrix],
        color_range=2 if color_range == "full" else 1,
    )
    step = 2 if subsampling == "4:2:0" else 1
    unit, dtype = (4, np.uint16) if frame_format.is_10_bit else (1, np.uint8)
    chroma = rng.integers(90 * unit, 166 * unit, (2, -(-height // step), -(-width // step)), dtype)
    luma = rng.integers(16 * unit, 236 * unit, (height, width), dtype)
    return Image((luma, *chroma), frame_format.rgb_from_samples)


def create_random_transform(rng, shape, min_scale=15, max_scale=900):
    scale = np.exp(rng.uniform(np.log(min_scale), np.log(max_scale)))
    return geometry.make_similarity(scale, rng.uniform(-3, 3), rng.uniform(0, 1, 2) * shape[::-1])


def create_random_scores(rng, layout=LAYOUT):
    """Overlapping blobs, which reach the border of the warped image."""

    def create_blobs(count, size, radius):
        grid = np.dstack(np.meshgrid(*[geometry.get_grid_centers(size)] * 2))
        centers = rng.uniform(-0.6, 0.6, (count, 1, 1, 2))
        powers = np.exp(12 * (1 - np.linalg.norm(grid - centers, axis=3) / radius))
        return powers / (1 + powers.sum(0))

    scores = Scores(layout, np.zeros(layout.element_count, np.float32))
    maps = scores.maps
    maps.dense_scores[:] = create_blobs(len(maps.dense_scores), layout.dense_size, 0.65)
    maps.part_scores[:] = create_blobs(len(maps.part_scores), layout.part_size, 0.5)
    low, high = (-0.6, -0.6, 0.1, 0.1), (-0.1, -0.1, 0.6, 0.6)
    maps.part_boxes[:] = rng.uniform(low, high, maps.part_boxes.shape)
    return scores


def create_random_outputs(rng, shape, count=3, layout=LAYOUT):
    all_scores = [create_random_scores(rng, layout) for _ in range(count)]
    return [
        FaceOutput(create_random_transform(rng, shape, 20, 150), None, scores)
        for scores in all_scores
    ]
