"""The temporal filter of `nets.temporal_filter` on the host, and scores moved along its flow.

OpenCV resamples about ten times as fast as ONNX Runtime's GridSample.
"""

import cv2
import numpy as np

from rtparse.core import geometry
from rtparse.models import temporal_parameters as parameters
from rtparse.models.parser_io import FaceOutput, ScoreMaps
from rtparse.postprocessing.optical_flow import estimate_flow_grid

_MIN_BOX_SIDE = 1e-3
_MAX_WARPED_COORDINATE = 0.99


def _blend_scores(scores: np.ndarray, warped_previous: np.ndarray, weight: np.ndarray) -> None:
    """Updates `scores` in place, and overwrites `warped_previous`."""
    warped_previous *= parameters.CONTRAST_GAIN
    warped_previous += (1 - parameters.CONTRAST_GAIN) / 2
    warped_previous.clip(0, 1, out=warped_previous)
    warped_previous -= scores
    warped_previous *= weight
    scores += warped_previous


class MotionCompensator:
    """Resamples an earlier output of a face onto the current warped image, whose gray is given."""

    def __init__(self, source: FaceOutput, gray: np.ndarray, frame_from_face: np.ndarray):
        self._source, self._maps, self._gray = source, source.scores.maps, gray
        source_from_frame = geometry.invert_transform(source.frame_from_face)
        self._source_from_face = geometry.compose_transforms(source_from_frame, frame_from_face)
        self._x, self._y = estimate_flow_grid(gray, self._maps.gray[0], self._source_from_face)

    def warp_image(self, image: np.ndarray, output: np.ndarray | None = None) -> np.ndarray:
        """An array of the size of a dense map, from the source's cells to the current ones."""
        return cv2.remap(image, self._x, self._y, cv2.INTER_LINEAR, output, cv2.BORDER_REPLICATE)

    def _warp_maps(self, maps: np.ndarray) -> np.ndarray:
        warped = np.empty_like(maps)
        for scores, output in zip(maps, warped, strict=True):
            self.warp_image(scores, output)
        return warped

    def _crop_to_parts(self, maps: list[np.ndarray], part_boxes: np.ndarray) -> list[np.ndarray]:
        """Each dense map at the cells of the part maps, as [P, S, S]."""
        shape = count, size, _ = self._maps.part_scores.shape
        corners = ((part_boxes + 1) * (len(self._gray) / 2) - 0.5).T[:, :, None]
        fractions = (np.arange(size, dtype=np.float32) + 0.5) / size
        columns, rows = corners[:2] + (corners[2:] - corners[:2]) * fractions
        x, y = columns.repeat(size, 0), rows.repeat(size).reshape(count * size, size)
        return [cv2.remap(values, x, y, cv2.INTER_LINEAR).reshape(shape) for values in maps]

    def _sample_parts(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Each part map of the source at [P, S, S] positions, which are in its dense cells."""
        count, size, _ = x.shape
        corners = ((self._maps.part_boxes + 1) * (len(self._gray) / 2) - 0.5).T[:, :, None, None]
        scales = size / np.maximum(corners[2:] - corners[:2], _MIN_BOX_SIDE)
        offsets = corners[:2] * scales + 0.5
        # One image of all maps, with a row of zeros between any two.
        stacked = np.zeros((count, size + 1, size), np.float32)
        stacked[:, :size] = self._maps.part_scores
        x, y = x * scales[0] - offsets[0], (y * scales[1] - offsets[1]).clip(-1, size)
        y += np.arange(count, dtype=np.float32)[:, None, None] * (size + 1)
        stacked, x, y = (array.reshape(-1, size) for array in (stacked, x, y))
        return cv2.remap(stacked, x, y, cv2.INTER_LINEAR).reshape(count, size, size)

    def _move_points(self, points: np.ndarray) -> np.ndarray:
        """[N, 2] warped coordinates, from the source's image to the current one."""
        face_from_source = geometry.invert_transform(self._source_from_face)
        points = points.clip(-_MAX_WARPED_COORDINATE, _MAX_WARPED_COORDINATE)
        moved = np.tanh(geometry.transform_points(face_from_source, np.arctanh(points)))
        # One Newton step that inverts the flow, whose Jacobian is close to the identity.
        half_size = len(self._gray) / 2
        cells = ((moved + 1) * half_size - 0.5).astype(np.float32)[None]
        found = [cv2.remap(axis, cells, None, cv2.INTER_LINEAR)[0] for axis in (self._x, self._y)]
        return (moved + points - (np.transpose(found) + 0.5) / half_size + 1).astype(np.float32)

    def filter_scores(self, maps: ScoreMaps, tolerance: float = 1.0) -> None:
        """Blend the source's scores into the network's `maps`, in place, where the images match.

        `tolerance` scales the intensity difference that still counts as a match.
        """
        difference = cv2.blur(cv2.absdiff(self._gray, self.warp_image(self._maps.gray[0])), (3, 3))
        similarity = 1 / (
            1 + np.square(difference / (tolerance * parameters.HALF_WEIGHT_DIFFERENCE))
        )
        dense_weight = similarity * parameters.DENSE_HISTORY_WEIGHT
        _blend_scores(maps.dense_scores, self._warp_maps(self._maps.dense_scores), dense_weight)
        part_weight = similarity * parameters.PART_HISTORY_WEIGHT
        x, y, part_weight = self._crop_to_parts([self._x, self._y, part_weight], maps.part_boxes)
        _blend_scores(maps.part_scores, self._sample_parts(x, y), part_weight)

    def propagate_output(self) -> tuple[np.ndarray, np.ndarray]:
        """The `scores` and `pose` of the current image, from those of the source alone."""
        maps, pose = self._maps, self._source.pose
        points = self._move_points(np.append(pose[:-1], maps.part_boxes).reshape(-1, 2)).ravel()
        landmarks, part_boxes = points[: len(pose) - 1], points[len(pose) - 1 :].reshape(-1, 4)
        moved = ScoreMaps(
            self._warp_maps(maps.dense_scores),
            self._sample_parts(*self._crop_to_parts([self._x, self._y], part_boxes)),
            part_boxes,
            self._warp_maps(maps.edges),
            self._gray,
        )
        return np.concatenate(moved, axis=None), np.append(landmarks, pose[-1])
