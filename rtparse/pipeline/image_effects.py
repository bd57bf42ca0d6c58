"""Parses the frames of an image file, and renders effects at their depth and on their alpha."""

import dataclasses

import numpy as np

from rtparse.anonymization.anonymizer import Anonymizer, anonymize_still_image
from rtparse.anonymization.corrections import NO_CORRECTIONS, Corrections
from rtparse.anonymization.visibility import VisibilityPolicy
from rtparse.core import geometry
from rtparse.core.image import Image
from rtparse.core.samples import SampleRange, get_full_range
from rtparse.effects.draw_commands import DrawCommand, DrawId, DrawOverlay
from rtparse.effects.renderer import Renderer
from rtparse.job import Job
from rtparse.parser import Parser
from rtparse.pipeline.face_selection import check_named_ids
from rtparse.pipeline.image_frames import (
    DecodedImage,
    ImageFrame,
    expand_to_rgb,
)
from rtparse.result import InferenceResult

# Browsers show a frame whose duration is 0 for this long.
_DEFAULT_DURATION_MS = 100
_SAME_FACE_IOU = 0.3


def parse_frames(
    image: DecodedImage, parser: Parser, *, runs_tracker: bool = True
) -> list[InferenceResult]:
    """Track the faces of an animation, or parse each page on its own."""
    results = []
    stream, time_ms = parser.open_stream(), 0.0
    for frame in image.frames:
        frame_image, time_seconds = Image.from_rgb(frame.rgb), time_ms / 1000
        if runs_tracker:
            results.append(stream.track_image(frame_image, time_seconds))
        else:
            results.append(InferenceResult(frame_image, (), {}, time_seconds, parser.label_set))
        if image.is_animation:
            time_ms += frame.duration_ms or _DEFAULT_DURATION_MS
        else:
            stream = parser.open_stream()
    return results


def _adds_color(command: DrawCommand) -> bool:
    return isinstance(command, DrawOverlay | DrawId) or len(set(command.effect.rgb)) > 1


def _render_samples(
    renderer: Renderer,
    samples: np.ndarray,
    sample_range: SampleRange,
    result: InferenceResult,
) -> np.ndarray:
    """Render at the depth of `samples`. Gray stays gray unless an effect adds color."""

    def render(rgb: np.ndarray) -> np.ndarray:
        return renderer.render(result, Image((rgb,))).to_host().to_rgb()

    if samples.dtype == np.uint8:
        rendered = render(expand_to_rgb(samples))
    else:
        canvas = expand_to_rgb(sample_range.normalize_samples(samples, 255))
        drawn = render(canvas)
        # The other pixels keep their exact values, which float32 may not represent.
        is_changed = (drawn != canvas).any(axis=2)
        black, white = sample_range
        values = drawn[is_changed].astype(float) * ((white - black) / 255) + black
        if np.issubdtype(samples.dtype, np.integer):
            limits = np.iinfo(samples.dtype.str)
            # Interpolation overshoots, and must not exceed the range that the image uses.
            values = values.round().clip(limits.min, min(limits.max, max(white, samples.max())))
        rendered = expand_to_rgb(samples).copy()
        rendered[is_changed] = values
    if samples.ndim == 2 and not any(map(_adds_color, renderer.create_commands(result))):
        return np.ascontiguousarray(rendered[..., 0])
    return rendered


def _clear_transparent_pixels(frame: ImageFrame, notes: list[str]) -> ImageFrame:
    """Remove the color under alpha 0, which a blurred alpha channel would reveal."""
    assert frame.alpha is not None
    is_transparent = frame.alpha <= 0
    hidden_colors = frame.color[is_transparent]
    if (hidden_colors == hidden_colors[:1]).all():
        return frame
    notes.append("cleared the color of fully transparent pixels")
    color = frame.color.copy()
    color[is_transparent] = 0 if is_transparent.all() else color[~is_transparent].mean(axis=0)
    return dataclasses.replace(frame, color=color)


class ImageRenderer:
    """Thread-safe."""

    def __init__(self, job: Job, parser: Parser):
        self._job, self._parser = job, parser
        self._renderer = Renderer(job, parser.label_set)
        self.anonymizes = self._renderer.anonymizes
        # A fill makes the alpha channel opaque, so that its color shows.
        alpha_specs = [
            f"{spec.partition('=')[0]}=#ffffff" if effect.name == "fill" else spec
            for spec, effect in zip(job.effects, self._renderer.effects, strict=False)
            if effect.anonymizes
        ]
        alpha_job = dataclasses.replace(job, effects=alpha_specs)
        self._alpha_renderer = Renderer(alpha_job, parser.label_set)

    def process_image(
        self, image: DecodedImage, corrections: Corrections = NO_CORRECTIONS, *, renders: bool
    ) -> tuple[list[InferenceResult], DecodedImage | None]:
        """Each frame's result and, if `renders` is set, `image` with the effects applied.

        The notes of the returned image are those of the rendering.
        """
        results = parse_frames(image, self._parser, runs_tracker=self._renderer.needs_tracker)
        max_face_id = max((face.id for result in results for face in result.faces), default=0)
        check_named_ids(self._job, corrections, max_face_id, "the image")
        if self.anonymizes and image.is_animation:
            self._anonymize_animation(results, corrections)
        elif self.anonymizes:
            for result in results:
                anonymize_still_image(self._parser.open_stream(), result, self._job, corrections)
        if not renders:
            return results, None
        rendered = DecodedImage(play_count=image.play_count)
        for frame, result in zip(image.frames, results, strict=True):
            if self.anonymizes and frame.alpha is not None:
                frame = self._anonymize_alpha(frame, result, rendered.notes)
            color = _render_samples(self._renderer, frame.color, frame.sample_range, result)
            rendered.frames.append(dataclasses.replace(frame, color=color))
        return results, rendered

    def _anonymize_animation(
        self, results: list[InferenceResult], corrections: Corrections
    ) -> None:
        policy = VisibilityPolicy(self._job, corrections)
        for result in results:
            policy.observe_frame(result)
        anonymizer = Anonymizer[None](self._parser.open_stream(), self._job, policy, "file")
        for result in results:
            list(anonymizer.push(None, result))
        list(anonymizer.flush())

    def _anonymize_alpha(
        self, frame: ImageFrame, result: InferenceResult, notes: list[str]
    ) -> ImageFrame:
        """Obscure the alpha channel, and add the faces that only it shows to the redactions."""
        assert frame.alpha is not None and result.redactions is not None
        alpha, alpha_range = frame.alpha, get_full_range(frame.alpha.dtype)
        frame = _clear_transparent_pixels(frame, notes)
        if alpha.min() == alpha.max():
            return frame
        # A face that the color channels show has already been anonymized or spared.
        regions = result.redactions.regions
        known_boxes = np.array([r.box for r in regions + result.redactions.visible_regions])
        gray = alpha_range.convert_samples(alpha, np.uint8)
        for view in (gray, 255 - gray):
            view_result = InferenceResult(Image.from_rgb(view), (), {}, 0.0, result.label_set)
            redactions = anonymize_still_image(self._parser.open_stream(), view_result, self._job)
            regions += [
                region
                for region in redactions.regions
                if not geometry.has_overlap(region.box, known_boxes, _SAME_FACE_IOU)
            ]
        alpha = _render_samples(self._alpha_renderer, alpha, alpha_range, result)
        return dataclasses.replace(frame, alpha=alpha.clip(*alpha_range))
