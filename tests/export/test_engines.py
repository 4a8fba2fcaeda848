"""Engines are really built, by tensorrt-rtx, which needs no GPU. They cannot be loaded without one."""

import os
from types import SimpleNamespace
from unittest import mock

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from tbsg import TbsgError
from tbsg.encoders.text_sources import load_text
from tbsg_calibration import int8
from tbsg_export import encoders
from tbsg_export.assemble import export
from tbsg_export.source import Source
from tbsg_runtime.backends import engines, tensorrt
from tbsg_runtime.backends.base import Signature, TensorSpec
from tbsg_runtime.bundles.bundle import Bundle, graph_name
from tbsg_runtime.core.arrays import Block, DeviceArray
from tbsg_runtime.core.encoder import BUILT_IN
from tests.children import in_child
from tests.helpers import tiny

needs_rtx = pytest.mark.skipif(
    engines.installed_library() != "tensorrt_rtx" and not os.environ.get("CI"), reason="needs the tensorrt-rtx extra"
)


@needs_rtx
@pytest.mark.parametrize("preset", ["fast", "paper"])
def test_every_graph_builds_in_every_precision(runs, preset, tmp_path, monkeypatch):
    monkeypatch.setattr(int8, "NARROWEST", 32)
    export(Source.from_run(runs(preset)), tmp_path / "bundle", ["fp16", "int8"])
    bundle = Bundle(tmp_path / "bundle")
    for graph in ("scene", "video", "text", "query"):
        for precision in ("fp32", "fp16", "int8"):
            engine = engines.find_or_build(bundle, graph, precision, "any")
            assert engine.is_relative_to(bundle.folder) and engine.stat().st_size > 10_000
    engine.write_bytes(engine.read_bytes()[:-1])
    with pytest.raises(TbsgError, match="does not match its checksum"):
        engines.find_or_build(Bundle(bundle.folder), graph, precision, "any")


@needs_rtx
@pytest.mark.parametrize("backbone", BUILT_IN)
def test_an_encoders_towers_build_in_fp16_and_int8(backbone, tmp_path):
    text = load_text(tiny("fast").text, BUILT_IN[backbone])
    for tower in (encoders.image_tower(BUILT_IN[backbone], True), *[encoders.text_tower(text)] * (backbone != "clip")):
        for form in ("fp16", "int8"):
            tower.write(form, tmp_path)
            engines.build(tmp_path / graph_name(tower.name, form), tower.signature, tmp_path / "engine", "key")
            assert (tmp_path / "engine").stat().st_size > 10_000


@needs_rtx
def test_the_detector_agrees_with_pytorch_in_every_form_and_builds(tmp_path):
    tower, _ = encoders.detector_towers(is_random=True)
    assert 0 < tower.write("int8-cpu", tmp_path).error < 0.05
    for form in ("fp16", "int8"):
        assert 0 < tower.write(form, tmp_path).error < 0.05
        engines.build(tmp_path / graph_name(tower.name, form), tower.signature, tmp_path / "engine", "key")
        assert (tmp_path / "engine").stat().st_size > 10_000


@needs_rtx
def test_an_engine_for_another_library_or_gpu_is_rebuilt_once(bundle, monkeypatch):
    monkeypatch.setattr(engines, "engine_key", lambda gpu: f"newer-{gpu}")
    engine = engines.find_or_build(Bundle(bundle), "text", "fp16", "A")
    assert engine.is_relative_to(os.environ["TBSG_CACHE"]) and engine.stat().st_size > 10_000
    with mock.patch.object(engines, "build") as build:
        assert engines.find_or_build(Bundle(bundle), "text", "fp16", "A") == engine and not build.called
        assert engines.find_or_build(Bundle(bundle), "text", "fp16", "B") != engine and build.called


@needs_rtx
@pytest.mark.parametrize(("operator", "message"), [("NoSuchOperator", "parser refused"), ("TopK", "could not build")])
def test_a_graph_that_tensorrt_objects_to_fails_the_build(tmp_path, operator, message):
    node = helper.make_node(operator, ["x", "k"], ["y", "where"])
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["rows"]) for name in "xy")
    graph = helper.make_graph([node], "bad", [x], [y], [numpy_helper.from_array(np.array([8]), "k")])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)]), tmp_path / "bad.onnx")
    signature = Signature(
        inputs={"x": TensorSpec(dtype="float32", shape=["rows"])}, outputs={}, buckets=[{"rows": 4}, {"rows": 16}]
    )
    with pytest.raises(TbsgError, match=message):
        engines.build(tmp_path / "bad.onnx", signature, tmp_path / "bad.engine", "key")
    assert [path.name for path in tmp_path.iterdir()] == ["bad.onnx"]


@needs_rtx
def test_a_full_disk_in_the_builder_is_reported_as_one(bundle, tmp_path):
    graph = Bundle(bundle).graph_file("query", "fp32"), Bundle(bundle).manifest.graphs["query"]
    ended = in_child(engines.build, *graph, tmp_path / "a.engine", "key", file_bytes=5000)
    assert ended.output.endswith(f"File too large: '{tmp_path}/a.engine'\n") and not list(tmp_path.iterdir())


@needs_rtx
def test_an_rtx_engine_fits_ampere_and_later_and_turing_is_sent_to_cuda():
    assert engines.engine_key("RTX 3090 (sm86)") == engines.engine_key("RTX 5090 (sm120)") == engines.engine_key(None)
    with pytest.raises(TbsgError, match="Use the cuda backend"):
        engines.engine_key("RTX 2080 (sm75)")


def test_a_builder_that_crashes_on_windows_is_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(engines.subprocess, "run", lambda *_, **__: SimpleNamespace(returncode=0xC0000005, stderr=""))
    with pytest.raises(TbsgError, match="died with status 3221225477"):
        engines.build(tmp_path / "a.onnx", Signature(inputs={}, outputs={}, buckets=[]), tmp_path / "a.engine", "key")


def test_a_timing_cache_that_tensorrt_rejects_gives_way_to_an_empty_one(tmp_path):
    (tmp_path / "cache").write_bytes(b"from another driver")
    config = SimpleNamespace(create_timing_cache=bytes, set_timing_cache=lambda cache, ignore_mismatch: not cache)
    assert engines._attach_timing_cache(config, tmp_path / "cache") == b""


@needs_rtx
def test_a_runtime_that_cannot_start_gives_tensorrts_reason(tmp_path, monkeypatch):
    trt = engines.import_library()
    first, _ = engines.recording_logger(trt)

    def null_pointer(logger):
        first.log(trt.ILogger.Severity.ERROR, "no driver")  # TensorRT keeps to the first logger that it was given.
        raise TypeError("pybind11::init(): factory function returned nullptr")

    monkeypatch.setattr(trt, "Runtime", null_pointer)
    with pytest.raises(TbsgError, match="could not start: no driver"):
        tensorrt.TensorRtExecutor(tmp_path / "engine", None)


def test_without_tensorrt_export_says_so_or_fails_as_asked(runs, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(engines, "installed_library", lambda: None)
    with pytest.raises(TbsgError, match="pip install"):
        export(Source.from_run(runs("fast")), tmp_path / "bundle", tensorrt=True)
    with caplog.at_level("INFO", "tbsg"):
        export(Source.from_run(runs("fast")), tmp_path / "bundle")
    assert "No engines are built" in caplog.text and not list(tmp_path.rglob("*.engine"))


@needs_rtx
def test_the_executor_calls_only_what_the_bindings_have(tmp_path, monkeypatch):
    """With mocks shaped like the installed classes. This checks names and order, not that an engine runs."""
    trt = engines.import_library()
    runtime, engine, context = (
        mock.Mock(spec_set=each) for each in (trt.Runtime, trt.ICudaEngine, trt.IExecutionContext)
    )
    runtime.deserialize_cuda_engine.return_value, engine.create_execution_context.return_value = engine, context
    settings, kernels = mock.Mock(spec_set=trt.IRuntimeConfig), mock.Mock(spec_set=trt.IRuntimeCache)
    engine.create_runtime_config.return_value, settings.create_runtime_cache.return_value = settings, kernels
    engine.device_memory_size_v2, kernels.serialize.return_value = 64, b"compiled"
    engine.get_tensor_mode.side_effect = {"x": trt.TensorIOMode.INPUT, "y": trt.TensorIOMode.OUTPUT}.get
    monkeypatch.setattr(trt, "Runtime", lambda logger: runtime)
    (tmp_path / "engine").write_bytes(b"")
    device = SimpleNamespace(name="A", stream=7, allocate=lambda size: 1024, capture=mock.Mock(side_effect=lambda f: f))
    tensors = {name: DeviceArray(Block(at), (4, 2), np.dtype("f4")) for name, at in (("x", 256), ("y", 512))}
    launch = tensorrt.TensorRtExecutor(tmp_path / "engine", device).bind(3, tensors)
    launch()
    assert [(call[0], *call[1]) for call in context.method_calls] == [
        ("set_optimization_profile_async", 3, 7),
        ("set_device_memory", 1024, 64),
        ("set_input_shape", "x", (4, 2)),
        ("set_tensor_address", "x", 256),
        ("set_tensor_address", "y", 512),
        ("is_stream_capturable", 7),
        ("execute_async_v3", 7),
    ]
    engine.create_execution_context.assert_called_once_with(settings)
    context.is_stream_capturable.return_value = False
    tensorrt.TensorRtExecutor(tmp_path / "engine", device).bind(3, tensors)
    kernels.deserialize.assert_called_once_with(b"compiled")
    device.capture.assert_called_once()
    context.execute_async_v3.return_value = False
    with pytest.raises(TbsgError, match="could not run"):
        launch()
