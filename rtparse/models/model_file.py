"""A model on disk.

NAME.onnx contains its own metadata. Beside it, NAME.npz has the same weights for PyTorch and, if
the model was calibrated, NAME.int8.onnx is the same graph quantized for the CPU.
NAME-19.onnx, if it exists, is a parser's sibling for the 19 classes of CelebAMask-HQ.
NAME-small.int8.onnx and NAME-small-19.int8.onnx, if they exist, parse small faces on the CPU.
"""

import functools
import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import onnxruntime

from rtparse.core.label_set import CELEBAMASK, HELEN, LABEL_SETS, LabelSet
from rtparse.errors import InputError, UsageError
from rtparse.models.parser_io import TensorLayout

FORMAT_VERSION = 2
METADATA_KEY = "rtparse"
BUNDLED_DIRECTORY = Path(__file__).parent
_INT8_SUFFIX, _SIBLING_TAG = ".int8.onnx", "-19"
ModelKind = Literal["parser", "detector"]


def _read_metadata(session: onnxruntime.InferenceSession) -> dict[str, Any]:
    return dict(json.loads(session.get_modelmeta().custom_metadata_map.get(METADATA_KEY, "{}")))


@dataclass(frozen=True)
class ModelFile:
    path: Path
    kind: ModelKind
    # The ids that its classes are reported with, if not its own.
    requested_label_set: LabelSet | None = None

    @classmethod
    def find(cls, name_or_path: str | Path, kind: ModelKind) -> "ModelFile":
        bundled_paths = {path.stem: path for path in BUNDLED_DIRECTORY.glob("*.onnx")}
        path = bundled_paths.get(str(name_or_path), Path(name_or_path))
        if not path.is_file():
            default = "fast" if kind == "parser" else "detector"
            raise InputError(f"no model {str(name_or_path)!r}: give {default!r} or an ONNX file")
        if path.suffix == ".npz":
            raise InputError(f"{path} is a checkpoint; convert it to ONNX with tools/export.py")
        return cls(path, kind)

    @property
    def checkpoint_path(self) -> Path:
        return self.path.with_suffix(".npz")

    @property
    def int8_path(self) -> Path:
        return self.path.with_suffix(_INT8_SUFFIX)

    @property
    def sibling_path(self) -> Path:
        return self.path.with_stem(self.path.stem + _SIBLING_TAG)

    @property
    def is_quantized(self) -> bool:
        return self.path.name.endswith(_INT8_SUFFIX)

    @property
    def small_path(self) -> Path:
        stem = self.path.stem.removesuffix(".int8")
        name = stem.removesuffix(_SIBLING_TAG)
        return self.path.with_name(f"{name}-small{stem.removeprefix(name)}{_INT8_SUFFIX}")

    def find_small_variant(self) -> "ModelFile | None":
        """The parser for small faces, if this one is quantized and has one."""
        has_variant = self.is_quantized and self.small_path.is_file()
        return replace(self, path=self.small_path) if has_variant else None

    def select_classes(self, name: str | None) -> "ModelFile":
        """The variant of this parser for the label set `name`, or for None the parser itself."""
        if name is None:
            return self
        if name not in LABEL_SETS:
            raise UsageError(f"unknown classes {name!r}; choose from {', '.join(LABEL_SETS)}")
        label_set = LABEL_SETS[name]
        has_19_classes = set(label_set.class_names) == set(CELEBAMASK.class_names)
        path = self.sibling_path if has_19_classes and self.sibling_path.is_file() else self.path
        return ModelFile(path, self.kind, label_set)

    def select_cpu_variant(self, precision: str) -> "ModelFile":
        """The file that the CPU runs. It has no fast FP16, so `fp16` runs as FP32."""
        if precision == "int8" and not self.int8_path.exists():
            raise InputError(f"int8 needs {self.int8_path}: export the model with --calibrate")
        is_quantized = precision in ("auto", "int8") and self.int8_path.exists()
        return replace(self, path=self.int8_path) if is_quantized else self

    def create_session(self, thread_count: int = 1) -> onnxruntime.InferenceSession:
        """An ONNX Runtime session on the CPU. Validates the model's kind and format version."""
        # For a program that imported ONNX Runtime before rtparse could set its environment.
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = thread_count
        options.log_severity_level = 3
        # A memory pattern keeps one block for each shape, and the detector has several large ones.
        options.enable_mem_pattern = self.kind == "parser"
        # Spinning threads would take CPU time from the decoder and the encoder.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.add_session_config_entry("session.set_denormal_as_zero", "1")
        try:
            session = onnxruntime.InferenceSession(self.path, options, ["CPUExecutionProvider"])
        except Exception as error:  # ONNX Runtime's errors share no narrower base class.
            raise InputError(f"{self.path} is not an ONNX model: {error}") from error
        metadata = _read_metadata(session)
        if metadata.get("kind") != self.kind:
            raise InputError(f"{self.path} is not an rtparse {self.kind}; see tools/export.py")
        if metadata["format_version"] > FORMAT_VERSION:
            raise InputError(f"{self.path} was written by a newer rtparse; upgrade to use it")
        # Fills the cached property, which would otherwise load the model a second time.
        vars(self)["metadata"] = metadata
        return session

    @functools.cached_property
    def metadata(self) -> dict[str, Any]:
        return _read_metadata(self.create_session())

    @functools.cached_property
    def label_set(self) -> LabelSet:
        stored, requested = self._read_label_set(), self.requested_label_set
        if requested is None:
            return stored
        if set(stored.class_names) != set(requested.class_names):
            raise UsageError(
                f"{self.path} predicts the {len(stored.class_names)} classes of {stored.name!r}, "
                f"not those of {requested.name!r}"
            )
        return stored.reorder_classes(requested.name, requested.class_names)

    def _read_label_set(self) -> LabelSet:
        if "label_set" in self.metadata:
            return LabelSet.from_dict(self.metadata["label_set"])
        classes = tuple(self.metadata.get("classes", HELEN.class_names))
        if classes != HELEN.class_names:
            raise InputError(
                f"{self.path} declares the classes {', '.join(classes)} but has no label set; "
                "export it again with tools/export.py"
            )
        return HELEN

    @functools.cached_property
    def tensor_layout(self) -> TensorLayout:
        return TensorLayout.from_dict(self.metadata["layout"], self.label_set)
