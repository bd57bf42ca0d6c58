import re
import shutil
import subprocess
import sys

import onnx
import pytest
from cuda.bindings import driver
from support.clips import COMMAND

import rtparse
from rtparse.inference import tensorrt_builder
from rtparse.inference.tensorrt_builder import (
    PORTABLE_TARGETS,
    BuildTarget,
    build_engines,
    get_or_build_engine,
)
from rtparse.models.model_file import BUNDLED_DIRECTORY, ModelFile

PARSER = ModelFile.find("fast", "parser")
DETECTOR = ModelFile.find("detector", "detector")
PRECISIONS = ["fp32", "fp16", "int8"]
RTX_COMPUTE_CAPABILITIES = [75, 80, 86, 89, 120, 121]
MAX_SCRATCH_BYTES = 650_000_000


@pytest.fixture(autouse=True)
def trt(monkeypatch):
    """TensorRT-RTX on a machine without a GPU, whatever this machine has."""
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    monkeypatch.setattr(driver, "cuInit", lambda flags: (driver.CUresult.CUDA_ERROR_NO_DEVICE,))
    return tensorrt_builder.import_tensorrt()


@pytest.fixture
def mock_gpu(monkeypatch):
    """Returns a function that makes the driver report a GPU."""

    def install_gpu(name, compute_capability):
        success = driver.CUresult.CUDA_SUCCESS
        major, minor = divmod(compute_capability, 10)
        attributes = {
            driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: major,
            driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: minor,
        }
        functions = {
            "cuInit": lambda flags: (success,),
            "cuDeviceGet": lambda ordinal: (success, driver.CUdevice(ordinal)),
            "cuDeviceGetName": lambda length, _: (success, name.encode().ljust(length, b"\0")),
            "cuDeviceGetAttribute": lambda attribute, _: (success, attributes[attribute]),
        }
        for function_name, function in functions.items():
            monkeypatch.setattr(driver, function_name, function)

    return install_gpu


@pytest.fixture
def built_targets(monkeypatch):
    """Replaces the build with a mock, and lists the target of each call."""
    targets = []

    def build_plan(trt, model, precision, target):
        targets.append(target)
        return b"plan"

    monkeypatch.setattr(tensorrt_builder, "_build_plan", build_plan)
    return targets


def build_and_get_scratch_bytes(trt, monkeypatch, model, precision, target):
    """Build a real engine and return its largest profile's scratch size, from the builder's log."""
    messages = []

    class MessageLogger(trt.ILogger):
        def log(self, severity, message):
            messages.append(message)

        def __str__(self):
            return "\n".join(messages[-5:])

    monkeypatch.setattr(tensorrt_builder, "create_error_logger", lambda _: MessageLogger())
    assert len(tensorrt_builder._build_plan(trt, model, precision, target)) > 500_000
    sizes = re.findall(r"Total Activation Memory: (\d+) bytes", "\n".join(messages))
    assert len(sizes) == len(tensorrt_builder.get_profiles(model))
    return max(map(int, sizes))


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("compute_capability", RTX_COMPUTE_CAPABILITIES)
def test_bundled_models_build_within_scratch_limit(trt, monkeypatch, compute_capability, precision):
    target = BuildTarget(None, (compute_capability,))
    paths = BUNDLED_DIRECTORY.glob("*.onnx")
    bundled_names = [path.stem for path in paths if path.suffixes == [".onnx"]]
    scratch_bytes = {"detector": [], "parser": []}
    for name in bundled_names:
        model = ModelFile.find(name, "detector" if name.startswith("detector") else "parser")
        size = build_and_get_scratch_bytes(trt, monkeypatch, model, precision, target)
        scratch_bytes[model.kind].append(size)
    assert sum(map(max, scratch_bytes.values())) < MAX_SCRATCH_BYTES


def test_portable_targets_cover_every_rtx_compute_capability(trt):
    names = [name for name in trt.ComputeCapability.__members__ if name.startswith("SM")]
    covered = [value for target in PORTABLE_TARGETS for value in target.compute_capabilities]
    assert sorted(int(name.removeprefix("SM")) for name in names) == RTX_COMPUTE_CAPABILITIES
    assert sorted(covered) == RTX_COMPUTE_CAPABILITIES


@pytest.mark.parametrize("precision", PRECISIONS)
def test_build_engine_command_writes_portable_engines(cli, tmp_path, precision):
    assert cli("build-engine", "--output", tmp_path, "--precision", precision)[0] == 0
    plans = sorted(tmp_path.glob("*.plan"))
    assert [plan.name.split("-")[:3] for plan in plans] == [
        ["detector", precision, "sm75"],
        ["detector", precision, "sm80"],
        ["fast", precision, "sm75"],
        ["fast", precision, "sm80"],
    ]
    assert all(plan.stat().st_size > 500_000 for plan in plans)


def test_cached_engine_is_reused_and_corrupt_engine_is_rebuilt(tmp_path):
    plan = get_or_build_engine(DETECTOR, "fp16", tmp_path)
    original = plan.stat()
    assert get_or_build_engine(DETECTOR, "fp16", tmp_path).stat().st_ino == original.st_ino
    plan.write_bytes(plan.read_bytes()[:1000])
    assert get_or_build_engine(DETECTOR, "fp16", tmp_path).stat().st_size == original.st_size


@pytest.mark.parametrize("compute_capability", RTX_COMPUTE_CAPABILITIES)
def test_gpu_reuses_portable_engine(
    tmp_path, monkeypatch, mock_gpu, built_targets, compute_capability
):
    later_plan, turing_plan = build_engines([DETECTOR], "auto", tmp_path)
    mock_gpu("GeForce", compute_capability)
    monkeypatch.setenv("RTPARSE_CACHE", str(tmp_path))
    expected = turing_plan if compute_capability == 75 else later_plan
    assert get_or_build_engine(DETECTOR, "fp16") == expected
    assert built_targets == list(PORTABLE_TARGETS)


def test_gpu_without_portable_engine_builds_local_engine_once(tmp_path, mock_gpu, built_targets):
    portable_plans = build_engines([DETECTOR], "fp16", tmp_path)
    mock_gpu("H100", 90)
    plan = get_or_build_engine(DETECTOR, "fp16", tmp_path)
    assert plan not in portable_plans
    assert build_engines([DETECTOR], "fp16", tmp_path) == [plan]
    assert built_targets == [*PORTABLE_TARGETS, BuildTarget("H100", (90,))]


def test_rebuild_supersedes_portable_engine(tmp_path, mock_gpu, built_targets):
    portable_plans = build_engines([DETECTOR], "fp16", tmp_path)
    mock_gpu("L4", 89)
    plan = get_or_build_engine(DETECTOR, "fp16", tmp_path, rebuild=True)
    assert plan not in portable_plans
    assert get_or_build_engine(DETECTOR, "fp16", tmp_path) == plan
    assert get_or_build_engine(DETECTOR, "fp16", tmp_path, rebuild=True) == plan
    assert built_targets == [*PORTABLE_TARGETS, *[BuildTarget("L4", (89,))] * 2]


def test_corrupt_portable_engine_is_not_reused(tmp_path, mock_gpu, built_targets):
    portable_plan = get_or_build_engine(DETECTOR, "fp16", tmp_path)
    portable_plan.write_bytes(b"truncated")
    mock_gpu("L4", 89)
    assert get_or_build_engine(DETECTOR, "fp16", tmp_path).read_bytes() == b"plan"


def test_local_target_selects_current_compute_capability_without_tf32(trt):
    builder = trt.Builder(tensorrt_builder.create_error_logger(trt))
    target = BuildTarget("H100", (90,))
    config = tensorrt_builder._create_builder_config(trt, builder, DETECTOR, target)
    assert config.num_compute_capabilities == 1
    assert config.get_compute_capability(0) == trt.ComputeCapability.CURRENT
    assert not config.get_flag(trt.BuilderFlag.TF32)


def test_cache_key_depends_on_model_package_gpu_and_precision(
    trt, tmp_path, monkeypatch, mock_gpu, built_targets
):
    mock_gpu("H100", 90)
    model = ModelFile(shutil.copyfile(DETECTOR.path, tmp_path / "custom.onnx"), "detector")
    plans = {get_or_build_engine(model, precision, tmp_path) for precision in ("fp16", "fp32")}
    retrained_model = onnx.load(model.path)
    retrained_model.doc_string = "retrained"
    for apply_change in (
        lambda: onnx.save(retrained_model, model.path),
        lambda: monkeypatch.setattr(trt, "__version__", "99"),
        lambda: monkeypatch.setattr(trt, "__name__", "tensorrt"),
        lambda: mock_gpu("H200", 90),
    ):
        apply_change()
        plans.add(get_or_build_engine(model, "fp16", tmp_path))
    assert len(plans) == 6


def test_concurrent_processes_share_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    command = [*COMMAND, "build-engine", "--output", tmp_path]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(2)]
    outputs = [process.communicate()[0] for process in processes]
    assert [process.returncode for process in processes] == [0, 0]
    assert outputs[0] == outputs[1]
    assert len(list(tmp_path.glob("*.plan"))) == 2 * len(PORTABLE_TARGETS)


def test_build_error_contains_reason_and_fix(tmp_path, monkeypatch):
    invalid_profile = {"pictures": [(1, 16, 16, 5)] * 3}
    monkeypatch.setattr(tensorrt_builder, "get_profiles", lambda _: [invalid_profile])
    with pytest.raises(rtparse.BackendError, match=r"cannot build.*pictures.*--backend cpu"):
        get_or_build_engine(DETECTOR, "fp16", tmp_path)
    assert not list(tmp_path.glob("*.plan"))


def test_parse_error_contains_unsupported_operator_and_fix(tmp_path):
    model = onnx.load(DETECTOR.path)
    model.graph.node.append(onnx.helper.make_node("Det", ["cells"], ["determinant"]))
    model.graph.output.add(name="determinant").type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    onnx.save(model, tmp_path / "custom.onnx")
    with pytest.raises(rtparse.BackendError, match=r"cannot parse.*Det.*--backend cpu"):
        get_or_build_engine(ModelFile(tmp_path / "custom.onnx", "detector"), "fp16", tmp_path)


def test_tensorrt_without_gpu_suggests_rtx(trt, tmp_path, monkeypatch):
    monkeypatch.setattr(trt, "__name__", "tensorrt")
    with pytest.raises(rtparse.BackendError, match=r"no GPU was found.*\.\[rtx\]"):
        build_engines([DETECTOR], "fp16", tmp_path)


def test_missing_tensorrt_error_contains_install_command(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt_rtx", None)
    exit_code, messages = cli("build-engine")
    assert exit_code == 5
    assert "'.[rtx]'" in messages
