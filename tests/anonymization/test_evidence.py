from dataclasses import replace

import numpy as np
import pytest

from rtparse.anonymization.evidence import EvidenceCollector
from rtparse.anonymization.search import Candidate
from rtparse.anonymization.tracklets import Moment
from rtparse.core.face import Detection
from rtparse.core.image import Image
from rtparse.diagnostics.synthetic import render_portrait
from rtparse.result import InferenceResult


@pytest.mark.parametrize(
    ("shows_face", "visible_fraction", "expected"),
    [(True, 0.7, True), (False, 0.7, False), (False, 0.5, True)],
)
def test_large_weak_candidate_that_is_mostly_in_the_frame_must_be_redetected(
    cpu_parser, shows_face, visible_fraction, expected
):
    rgb = render_portrait(500, 500, (250, 250), 2)
    x0, _, x1, _ = box = cpu_parser.parse(rgb).faces[0].box
    rgb = rgb[:, : round(x0 + visible_fraction * (x1 - x0))]
    image = Image.from_rgb(rgb if shows_face else np.full_like(rgb, 120))
    # The score is too low for the parser to examine it in its first frame.
    candidate = Candidate(replace(Detection.from_box(box), score=0.6), support=2.5)
    collector = EvidenceCollector(cpu_parser.open_stream(), accepts_all=False, is_still=False)
    result = InferenceResult(image, (), {}, 0.0, cpu_parser.label_set)
    collector.add_frame(result, [candidate], set(), Moment(0, 0.0, 0))
    assert [tracklet.is_accepted for tracklet in collector.tracklets] == [expected]
