"""The status file of one input of a batch: its resume key and its result.

Version 2 is a JSON object with `key` (see `compute_resume_key`), `state` ("started" or
"finished") and, once finished, `is_damaged` and `detail`. Version 1 has `state` and a `recipe`
string, which names the models but does not identify their content.
"""

import contextlib
import dataclasses
import hashlib
import inspect
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from rtparse.errors import InputError, OutputError, UsageError
from rtparse.job import FACE_OUTPUT_FIELDS, Job
from rtparse.models.model_file import BUNDLED_DIRECTORY, ModelFile
from rtparse.parser import Parser
from rtparse.utils.files import translate_write_errors, write_atomically

FORMAT_VERSION = 2
_VERSION_1_OUTPUT_FIELDS = ("masks", "tracks", "matte")
# `decoder` and `backend` select the hardware, so a batch can resume on another machine.
_JOB_FIELDS_NOT_IN_KEY = ("decoder", "overwrite")
# The models are identified by their content, so they may be moved.
_PARSER_OPTIONS_NOT_IN_KEY = ("backend", "model", "detector")
_PARSER_DEFAULTS = {
    name: parameter.default for name, parameter in inspect.signature(Parser).parameters.items()
}
_VERSION_1_DETAIL = "finished by rtparse 0.1.0, which stored no report"

ResumeKey = dict[str, Any]


def find_models(parser_options: Mapping[str, Any]) -> tuple[ModelFile, ModelFile]:
    """Return the parser model and the detector model that `Parser(**parser_options)` loads."""
    if unknown_names := sorted(parser_options.keys() - _PARSER_DEFAULTS.keys()):
        raise UsageError(
            f"parser_options has unknown keys {unknown_names}; "
            f"choose from {', '.join(_PARSER_DEFAULTS)}"
        )
    options = _PARSER_DEFAULTS | dict(parser_options)
    parser_model = ModelFile.find(options["model"], "parser").select_classes(options["classes"])
    return parser_model, ModelFile.find(options["detector"], "detector")


def _list_model_paths(parser_options: Mapping[str, Any]) -> list[Path]:
    """Return the files that any backend could load."""
    return [
        path
        for model in find_models(parser_options)
        for path in (model.path, model.int8_path, model.small_path, model.checkpoint_path)
        if path.is_file()
    ]


def _compute_digest(paths: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        try:
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from error
    return digest.hexdigest()


def compute_model_digest(parser_options: Mapping[str, Any]) -> str:
    return _compute_digest(_list_model_paths(parser_options))


def _select_non_defaults(
    options: Mapping[str, Any], defaults: Mapping[str, Any], excluded_names: tuple[str, ...]
) -> dict[str, Any]:
    """Without the defaults, an option that a later version adds does not invalidate stored keys."""
    options, defaults = json.loads(json.dumps([options, defaults], default=str))
    return {
        name: value
        for name, value in options.items()
        if name not in excluded_names and value != defaults.get(name)
    }


def _normalize_job(job: Job) -> dict[str, Any]:
    options = dataclasses.asdict(job)
    options |= {name: options[name] is not None for name in FACE_OUTPUT_FIELDS}
    matte_parts = [matte.parts for matte in job.mattes]
    if len(matte_parts) == 1:
        options["matte_parts"] = matte_parts[0]
    elif matte_parts:
        options["matte"] = matte_parts
    if job.corrections is not None:
        options["corrections"] = _compute_digest([Path(job.corrections)])
    return options | {
        name: sorted(set(options[name])) for name in ("only", "spare") if options[name]
    }


def compute_resume_key(
    size: int, mtime_ns: int, job: Job, parser_options: Mapping[str, Any], model_digest: str | None
) -> ResumeKey:
    """Return everything that determines the outputs, under names that messages use."""
    job_options = _select_non_defaults(
        _normalize_job(job), _normalize_job(Job()), _JOB_FIELDS_NOT_IN_KEY
    )
    return {
        "input": {"size": size, "mtime_ns": mtime_ns},
        "options": {
            "job": job_options,
            "parser": _select_non_defaults(
                parser_options, _PARSER_DEFAULTS, _PARSER_OPTIONS_NOT_IN_KEY
            ),
        },
        "models": model_digest,
    }


@dataclass(frozen=True)
class BatchStatus:
    key: ResumeKey
    state: Literal["started", "finished"]
    is_damaged: bool = False
    detail: str = ""


def write_status(path: Path, status: BatchStatus) -> None:
    stored = {"format_version": FORMAT_VERSION, **dataclasses.asdict(status)}
    with write_atomically(path, overwrite=True) as temporary_path, translate_write_errors(path):
        temporary_path.write_text(json.dumps(stored))


def _has_same_models(
    stored_options: Mapping[str, Any], parser_options: Mapping[str, Any], status_mtime_ns: int
) -> bool:
    """Whether the models can be those that a version 1 status file names.

    A bundled model counts as the same, so that upgrading rtparse does not invalidate a batch. Any
    other file must not have been written or renamed after the status file.
    """
    for name in ("model", "detector"):
        stored, current = (
            options.get(name, _PARSER_DEFAULTS[name])
            for options in (stored_options, parser_options)
        )
        if stored != str(current):
            return False
    return all(
        path.parent == BUNDLED_DIRECTORY
        or max(path.stat().st_mtime_ns, path.stat().st_ctime_ns) <= status_mtime_ns
        for path in _list_model_paths(parser_options)
    )


def _migrate_version_1(
    stored: dict[str, Any], path: Path, parser_options: Mapping[str, Any], model_digest: str
) -> BatchStatus:
    size, mtime_ns, job_options, stored_options = json.loads(stored["recipe"])
    for name in _VERSION_1_OUTPUT_FIELDS:
        job_options[name] = name if job_options[name] else None
    for name in ("only", "spare"):
        if isinstance(text := job_options[name], str):  # A set was stored as its `str`.
            job_options[name] = [] if text == "set()" else json.loads(f"[{text.strip('{}')}]")
    job = Job(**job_options)
    has_same_models = _has_same_models(stored_options, parser_options, path.stat().st_mtime_ns)
    key = compute_resume_key(
        size, mtime_ns, job, stored_options, model_digest if has_same_models else None
    )
    # Version 1 wrote the matte of every face, whatever the selection, so it is written again.
    is_matte_outdated = job.matte is not None and (job.only is not None or job.spare)
    if stored["state"] != "finished" or is_matte_outdated:
        return BatchStatus(key, "started")
    status = BatchStatus(key, "finished", detail=_VERSION_1_DETAIL)
    if has_same_models:
        # Stores the digest, so that the next change of a model is detected.
        with contextlib.suppress(OutputError):
            write_status(path, status)
    return status


def read_status(
    path: Path, parser_options: Mapping[str, Any], model_digest: str
) -> BatchStatus | None:
    """Return the status at `path`, or None if it is missing, corrupt or of a later version.

    `parser_options` and `model_digest` are those of this run, for migrating version 1.
    """
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        stored = json.loads(path.read_text())
        format_version = stored.pop("format_version")
        if format_version == 1:
            return _migrate_version_1(stored, path, parser_options, model_digest)
        if format_version == FORMAT_VERSION:
            return BatchStatus(**stored)
    return None
