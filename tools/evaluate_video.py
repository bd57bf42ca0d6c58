"""Measure flicker and id switches on real clips, and lag on clips made from labeled images."""

import argparse
from pathlib import Path

from rtparse import Parser, parse_video
from rtparse.evaluation.metrics import format_markdown_table
from rtparse.evaluation.segmentation import read_full_size_faces
from rtparse.evaluation.temporal import (
    MAX_LAG_FACE_PX,
    count_id_changes,
    measure_flicker,
    measure_lag,
)


def main() -> None:
    argument_parser = argparse.ArgumentParser(description=__doc__)
    add_argument = argument_parser.add_argument
    add_argument("metric", choices=["flicker", "ids", "lag"])
    add_argument("inputs", type=Path, nargs="+", help="clips; for lag, a labeled directory")
    add_argument("--model", default="fast")
    add_argument("--count", type=int, default=100, help="frames of each clip; for lag, images")
    add_argument("--face-px", type=int, default=MAX_LAG_FACE_PX, help="for lag, the face's width")
    args = argument_parser.parse_args()
    with Parser(model=args.model) as parser:
        if args.metric == "flicker":
            table = {clip.stem: measure_flicker(parser, clip, args.count) for clip in args.inputs}
        elif args.metric == "ids":
            table = {clip.stem: count_id_changes(parse_video(clip, parser)) for clip in args.inputs}
        else:
            faces = read_full_size_faces(args.inputs[0], parser.label_set)
            table = measure_lag(parser, faces[: args.count], args.face_px)
    print(format_markdown_table(table, digits=0 if args.metric == "ids" else 2))


if __name__ == "__main__":
    main()
