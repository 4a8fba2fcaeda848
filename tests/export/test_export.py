import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch

from tbsg import Retriever, TbsgError
from tbsg.config import PRESETS
from tbsg.devices import has_gpu
from tbsg.model.network import TbsgNet
from tbsg_export import assemble, baseline
from tbsg_export.assemble import export
from tbsg_export.source import Source
from tbsg_runtime.bench import workload
from tbsg_runtime.bench.jobs import Jobs
from tbsg_runtime.bundles.reference import deviation
from tbsg_runtime.core.spec import GraphSpec, RowSpec
from tbsg_runtime.core.timebase import TimeBase
from tests import host_device
from tests.helpers import tiny, untrained
from tests.tbsg.test_scene_encoder import VARIANTS


@pytest.mark.parametrize(
    "settings",
    [*VARIANTS[1:], ("graph.enabled=false",), ("graph.max_objects=40", "graph.frames_per_clip=1")],
    ids=" ".join,
)
def test_every_variant_exports_and_passes_parity(settings, tmp_path):
    report = export(untrained(tiny("paper", "model.neck_repeats=0", *settings)), tmp_path / "bundle", tensorrt=False)
    assert report["precisions"]["fp32"]["parity"] < 1e-3


@pytest.mark.parametrize("preset", ["fast", "paper"])
@pytest.mark.parametrize(
    ("backbone", "widths", "step_s"),
    [("vgg", (4096,), 1 / 6), ("i3d", (1024, 1024), 1 / 6), ("sf-clip", (2304, 512), 2.0)],
)
def test_every_backbone_exports_and_passes_parity(preset, backbone, widths, step_s, tmp_path):
    from tbsg.encoders.text_sources import glove_text

    config = tiny(preset, "text.encoder=glove", "text.vectors=unused", "model.window_s=20")
    text = glove_text(
        ["person", "door", "cup", "object", "relation", "1", "2"], np.random.default_rng(0).standard_normal((7, 30))
    )
    rows = RowSpec(backbone=backbone, widths=widths, time=TimeBase(step_s=step_s))
    graph = GraphSpec(source="test", features={}, rules=config.graph.rules, t_max_s=None)
    report = export(
        Source(TbsgNet(config, rows, graph, 30, "synthetic").eval(), text),
        tmp_path / "bundle",
        ["fp16"],
        tensorrt=False,
    )
    assert report["precisions"]["fp32"]["parity"] < 1e-3 and report["precisions"]["fp16"]["parity"] < 0.03


def test_graphs_that_disagree_leave_no_bundle_and_spare_the_old_one(runs, bundles, tmp_path, monkeypatch):
    source = Source.from_run(runs("paper"))
    shutil.copytree(bundles("paper"), tmp_path / "old")
    before = (tmp_path / "old/manifest.json").read_bytes()
    monkeypatch.setattr(assemble.ConvNeXtBlock, "fold", lambda self: setattr(self, "scale", None))
    for name in ("new", "old"):
        with pytest.raises(TbsgError, match="disagree with PyTorch"):
            export(source, tmp_path / name, tensorrt=False, overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == ["old"]
    assert (tmp_path / "old/manifest.json").read_bytes() == before


@pytest.mark.parametrize("preset", ["fast", "paper"])
def test_no_node_stands_in_the_way_of_a_cuda_graph_or_tensorrt(bundles, preset):
    files = list(bundles(preset).glob("onnx/*.onnx"))
    assert len(files) == 11
    for file in files:
        model = onnx.load(file)
        onnx.checker.check_model(model)
        found = {node.op_type for node in model.graph.node}
        assert not found & {
            "Conv",
            "Shape",
            "If",
            "Loop",
            "Range",
            "NonZero",
            "ScatterND",
            "ScatterElements",
            "TopK",
        }, file.name


def test_cuda_gets_a_fused_text_graph_that_agrees_with_pytorch(runs, bundle, monkeypatch):
    host_device.install(monkeypatch)
    sentences = [f"a person {'again ' * count}opens the door" for count in range(40)]
    with Retriever(bundle, "cuda", "fp16") as retriever:
        path = retriever.bundle.cuda_graph_file("text", "fp16")
        assert "Attention" in {node.op_type for node in onnx.load(path).graph.node}
        for some in (sentences[:1], sentences[:3], sentences):
            np.testing.assert_allclose(retriever.embed(some), runs("fast").pipeline().embed(some), atol=3e-3)


def test_a_card_older_than_torchs_kernels_is_not_used(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "GTX 1080")
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "sm_120", "compute_120"])
    for capability, expected in (((6, 1), False), ((7, 5), True), ((12, 1), True)):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda capability=capability: capability)
        assert has_gpu.__wrapped__() == expected
    assert caplog.text.count("no kernels for the GTX 1080") == 1


def test_the_duration_weight_stays_in_fp32(bundles):
    graph = onnx.shape_inference.infer_shapes(onnx.load(bundles("paper") / "onnx/scene.fp16.onnx")).graph
    types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
    assert [types[node.output[0]] for node in graph.node if node.op_type == "Exp"] == [onnx.TensorProto.FLOAT]
    assert {types[node.output[0]] for node in graph.node if node.op_type == "MatMul"} == {onnx.TensorProto.FLOAT16}


@pytest.mark.parametrize("preset", ["fast", "paper"])
def test_the_baselines_do_the_same_job(bundles, preset, data):
    from tbsg_runtime.bundles.reference import Case

    case = Case(data.read_rows("sample0"), data.graph("sample0"))
    with Retriever(bundles(preset), "cpu", "fp32") as retriever:
        expected = case.answer(retriever)
        assert deviation(case.answer(baseline.eager(retriever)), expected) < 1e-4
        # This one computes in true FP16, which ONNX Runtime on a CPU does not.
        assert deviation(case.answer(baseline.compiled(retriever, backend="eager")), expected) < 0.03


def test_the_workload_has_the_papers_statistics():
    from tbsg_runtime.scene.constructor import construct

    config = PRESETS["fast"]
    graph = GraphSpec(source="any", features=workload.PAPER_FEATURES, rules=config.graph.rules, t_max_s=None)
    spec = TbsgNet(config, workload.PAPER_ROWS, graph, 512, "untrained").spec
    videos = [workload.video(spec, 30, seed) for seed in range(16)]
    assert {(video.rows.shape, len(video.graph.frame_times_s)) for video in videos} == {((180, 2048), 720)}
    assert np.mean([sum(a.nbytes for a in video.graph.features.values()) for video in videos]) == pytest.approx(
        29e6, rel=0.03
    )
    for kind, per_clip, most in (("object", 8, 22), ("relation", 6, 27)):
        assert np.mean([len(getattr(video.graph, f"{kind}_score")) / 720 for video in videos]) == pytest.approx(
            4, abs=0.15
        )
        places = [
            construct(video.graph, spec.rows.time.centres_s(180), graph).blocks[f"{kind}_clip"] for video in videos
        ]
        counts = np.concatenate([np.bincount(block)[1:] for each in places for block in each])
        assert (counts.sum() / (16 * 180), counts.max()) == (pytest.approx(per_clip, abs=0.25), most)


def test_total_answers_three_queries_with_five_moments(bundle):
    with Retriever(bundle, "cpu") as retriever:
        assert [len(moments) for moments in Jobs.generated(retriever, videos=2).total(1)] == [5, 5, 5]


@pytest.mark.parametrize(
    "modules", ["tbsg", "tbsg_runtime, tbsg_runtime.bundles.retriever, tbsg_runtime.bench.measure", "tbsg_cli.main"]
)
def test_importing_loads_no_torch(modules):
    script = f"import sys, {modules}; print('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "False\n"
