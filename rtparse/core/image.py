"""Images as planes of RGB or YUV samples, and their pyramids."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import cv2
import numpy as np

from rtparse.core import geometry
from rtparse.core.box import Box
from rtparse.core.samples import convert_pillow_image
from rtparse.errors import InputError, UsageError

if TYPE_CHECKING:
    import PIL.Image

# What the public functions accept as an image.
type ImageInput = np.ndarray | PIL.Image.Image

# 8K video has 35 megapixels, and a large photograph about 100.
MAX_IMAGE_SIDE_PX, MAX_IMAGE_AREA_PX = 16384, 2**27
_IDENTITY = np.eye(3, 4)
# Returns the maps of `cv2.remap` into a copy of the image that is so many times smaller.
RemapGridSource = Callable[[int], tuple[np.ndarray, np.ndarray]]
# Samples a plane that is so many times smaller than the image, with the given border values.
_PlaneSampler = Callable[[np.ndarray, int, list[float]], np.ndarray]


def check_image_size(width: int, height: int) -> None:
    if max(width, height) > MAX_IMAGE_SIDE_PX or width * height > MAX_IMAGE_AREA_PX:
        raise InputError(
            f"a {width}x{height} frame is over the limit of {MAX_IMAGE_SIDE_PX} px a side "
            f"and {MAX_IMAGE_AREA_PX // 10**6} megapixels"
        )


def _convert_non_array(image: object, *, bgr: bool) -> np.ndarray:
    import PIL.Image

    if not isinstance(image, PIL.Image.Image):
        raise InputError(
            f"an image must be a NumPy array or a PIL image, not {type(image).__name__}"
        )
    if bgr:
        raise UsageError(f"bgr=True is for arrays; this PIL image has the mode {image.mode!r}")
    check_image_size(*image.size)
    return convert_pillow_image(image)


@functools.lru_cache(maxsize=16)
def _invert_packed_matrix(packed: bytes) -> np.ndarray:
    return np.linalg.inv(np.vstack([np.frombuffer(packed).reshape(3, 4), (0, 0, 0, 1)]))[:3]


def invert_color_matrix(matrix: np.ndarray) -> np.ndarray:
    """The inverse of a 3x4 affine map. It is cached, since the frames of a stream share one."""
    return _invert_packed_matrix(np.asarray(matrix, float).tobytes())


def apply_color_matrix(colors: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Apply a 3x4 affine map to the last axis."""
    return colors @ matrix[:, :3].T + matrix[:, 3]


class FrameImage(Protocol):
    """An image in host or device memory."""

    @property
    def shape(self) -> tuple[int, int]:
        """Height and width."""

    @property
    def box(self) -> Box: ...

    def create_thumbnail(self, sample_count: int, size: int) -> np.ndarray:
        """`size` x `size` RGB, averaged from a sparse grid with `sample_count` points a side."""

    def sample_grid(self, frame_from_grid: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
        """Bilinear RGB at each (column, row) of a grid of `shape`; black outside the image."""

    def to_host(self) -> "Image": ...


@dataclass(frozen=True, kw_only=True, eq=False)
class DeviceSurface:
    """An NV12 or P010 frame in device memory, which is valid while `owner` is referenced."""

    width: int
    height: int
    luma_address: int
    luma_pitch: int  # bytes
    chroma_address: int
    chroma_pitch: int
    is_10_bit: bool
    # For 8- or 10-bit values, although P010 stores them in the high bits of 16.
    rgb_from_samples: np.ndarray
    owner: Any


class Plane(NamedTuple):
    samples: np.ndarray
    step: int  # pixels from one sample to the next
    channels: slice  # which of the image's three channels it contains


@dataclass(frozen=True, eq=False)
class Image:
    """In host memory: one HxWx3 array of RGB, or Y, U and V with full or half-size chroma."""

    arrays: tuple[np.ndarray, ...]
    # The affine map from the three samples to RGB from 0 to 255.
    rgb_from_samples: np.ndarray = field(default_factory=lambda: _IDENTITY)
    _pyramid: dict[tuple[int, int], np.ndarray] = field(
        default_factory=dict, init=False, repr=False
    )

    @classmethod
    def from_rgb(cls, rgb: ImageInput, *, bgr: bool = False) -> "Image":
        """A private copy of a caller's RGB, RGBA or gray array, or PIL image."""
        if not isinstance(rgb, np.ndarray):
            rgb = _convert_non_array(rgb, bgr=bgr)
        if rgb.dtype != np.uint8:
            raise InputError(f"an image must be uint8, from 0 to 255, not {rgb.dtype}")
        if rgb.ndim not in (2, 3) or rgb.shape[2:] not in ((), (1,), (3,), (4,)):
            raise InputError(f"an image must be HxWx3 (or gray, or RGBA), not {rgb.shape}")
        if not rgb.size:
            raise InputError(f"the image is empty: its shape is {rgb.shape}")
        check_image_size(rgb.shape[1], rgb.shape[0])
        colors = np.broadcast_to(np.atleast_3d(rgb)[..., :3], (*rgb.shape[:2], 3))
        return cls(
            (cv2.cvtColor(colors, cv2.COLOR_BGR2RGB) if bgr else np.array(colors, order="C"),)
        )

    @property
    def shape(self) -> tuple[int, int]:
        return self.arrays[0].shape[0], self.arrays[0].shape[1]

    @property
    def box(self) -> Box:
        return Box(0, 0, self.shape[1], self.shape[0])

    @property
    def planes(self) -> Iterator[Plane]:
        for index, array in enumerate(self.arrays):
            channels = slice(0, 3) if array.ndim == 3 else slice(index, index + 1)
            yield Plane(array, 1 if array.shape[:2] == self.shape else 2, channels)

    @property
    def samples_from_rgb(self) -> np.ndarray:
        return invert_color_matrix(self.rgb_from_samples)

    def convert_from_rgb(self, rgb: np.ndarray) -> np.ndarray:
        return apply_color_matrix(rgb, self.samples_from_rgb)

    def to_host(self) -> "Image":
        return self

    def copy(self) -> "Image":
        return Image(tuple(array.copy() for array in self.arrays), self.rgb_from_samples)

    def crop(self, box: Box) -> "Image":
        """A view of a box with even corners."""
        arrays = tuple(plane.samples[box.get_slices(step=plane.step)] for plane in self.planes)
        return Image(arrays, self.rgb_from_samples)

    def _get_downsampled_plane(self, index: int, level: int) -> np.ndarray:
        """Plane `index` averaged over 2x2 blocks `level` times. An odd last line is dropped."""
        if level == 0:
            return self.arrays[index]
        if (index, level) not in self._pyramid:
            finer = self._get_downsampled_plane(index, level - 1)
            height, width = finer.shape[0] // 2, finer.shape[1] // 2
            self._pyramid[index, level] = cv2.resize(
                finer[: 2 * height, : 2 * width], (width, height), interpolation=cv2.INTER_AREA
            )
        return self._pyramid[index, level]

    def _merge_to_rgb(self, arrays: list[np.ndarray]) -> np.ndarray:
        if len(arrays) == 1:
            return arrays[0]
        return cv2.transform(cv2.merge(arrays), self.rgb_from_samples)

    def to_rgb(self, level: int = 0, box: Box | None = None) -> np.ndarray:
        """A pyramid level as RGB: all of it, or `box`, in that level's pixels."""
        box = box or Box(0, 0, self.shape[1] >> level, self.shape[0] >> level)
        arrays = []
        for index, plane in enumerate(self.planes):
            if plane.step > 2**level:
                chroma = cv2.resize(plane.samples[box.get_slices(step=2)], None, fx=2, fy=2)
                arrays.append(chroma[box.get_slices(box)])
            else:
                downsampled = self._get_downsampled_plane(index, level + 1 - plane.step)
                arrays.append(downsampled[box.get_slices()])
        return self._merge_to_rgb(arrays)

    def create_thumbnail(self, sample_count: int, size: int) -> np.ndarray:
        arrays = []
        for array in self.arrays:
            sparse = cv2.resize(array, (sample_count,) * 2, interpolation=cv2.INTER_NEAREST)
            arrays.append(cv2.resize(sparse, (size, size), interpolation=cv2.INTER_AREA))
        return self._merge_to_rgb(arrays)

    def _resample(self, level: int, sample_plane: _PlaneSampler) -> np.ndarray:
        black = self.samples_from_rgb[:, 3].round().tolist()
        arrays = []
        for index, plane in enumerate(self.planes):
            factor = max(2**level, plane.step)
            source = self._get_downsampled_plane(index, (factor // plane.step).bit_length() - 1)
            arrays.append(sample_plane(source, factor, black[plane.channels]))
        return self._merge_to_rgb(arrays)

    def remap(self, level: int, get_grid: RemapGridSource) -> np.ndarray:
        """Bilinear RGB samples from a pyramid level; black outside the image."""

        def sample_plane(source: np.ndarray, factor: int, border: list[float]) -> np.ndarray:
            return cv2.remap(source, *get_grid(factor), cv2.INTER_LINEAR, borderValue=border)

        return self._resample(level, sample_plane)

    def sample_grid(self, frame_from_grid: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
        def sample_plane(source: np.ndarray, factor: int, border: list[float]) -> np.ndarray:
            matrix = geometry.downscale_transform(frame_from_grid, factor)
            flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
            return cv2.warpAffine(source, matrix, shape[::-1], flags=flags, borderValue=border)

        return self._resample(0, sample_plane)


class RemapGridCache:
    """The grid of `xs` and `ys` under a transform: a `RemapGridSource` that keeps its results."""

    def __init__(self, frame_from_grid: np.ndarray, xs: np.ndarray, ys: np.ndarray):
        self._axes, self._frame_from_grid = (xs, ys), frame_from_grid
        self._grids: dict[int, tuple[np.ndarray, np.ndarray]] = {}

    def __call__(self, factor: int) -> tuple[np.ndarray, np.ndarray]:
        if factor not in self._grids:
            matrix = geometry.downscale_transform(self._frame_from_grid, factor)
            self._grids[factor] = geometry.make_remap_grid(matrix, *self._axes)
        return self._grids[factor]
