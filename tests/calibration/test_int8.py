import json

import numpy as np
import onnx
import pytest
import torch

from tbsg import Retriever, TbsgError
from tbsg.model.layers import Dense
from tbsg.model.network import Graphs
from tbsg_calibration import int8
from tbsg_calibration.int8_layer import Observer, quantise_layer
from tbsg_export import precision_report
from tbsg_export.assemble import export
from tbsg_export.source import Source
from tests.helpers import tiny, untrained


def test_padding_is_left_out_of_the_ranges():
    seen = Observer()
    seen(None, (torch.tensor([[[1.0, -2], [900, 900], [-3, 1]]]), torch.tensor([[[1.0], [0], [1]]])))
    assert seen.largest.tolist() == [3, 2] and len(seen.rows) == 2


def test_what_the_pipeline_pads_is_marked_as_padding():
    from tbsg_export import parity

    source = untrained(tiny("paper"))
    seen = Observer()
    source.model.localiser.stem[0].expand.register_forward_pre_hook(seen)
    parity.case(source.model.spec, 9, 0).answer(source.serve(Graphs(source.model, source.text.encoder)))
    assert len(seen.rows) == 9  # of 12


@torch.no_grad()
def test_a_huge_channel_does_not_swamp_the_others():
    torch.manual_seed(0)
    layer, rows, seen = Dense(64, 32), torch.randn(500, 64), Observer()
    rows[:, 0] = 300 + rows[:, 0]
    layer.weight[0] /= 300
    seen(None, (rows,))
    assert (quantise_layer(layer, seen)(rows) - layer(rows)).norm() / layer(rows).norm() < 0.02


@torch.no_grad()
@pytest.mark.parametrize("inputs", [64, 65])
def test_no_input_can_overflow_the_16_bit_sums_of_a_cpu_without_vnni(inputs):
    torch.manual_seed(0)
    seen = Observer()
    seen(None, (torch.randn(500, inputs),))
    weight = quantise_layer(Dense(inputs, 32), seen).weight.int()[:64].reshape(32, 2, 32)
    for worst in (weight.clamp(min=0), weight.clamp(max=0)):
        assert 2**14 < 255 * worst.sum(1).abs().max() < 2**15


def test_the_most_fragile_layers_stay_in_floating_point():
    sizes = dict.fromkeys("abcdefghijklmn", 10)
    calm = dict.fromkeys(sizes, 0.001)
    assert int8.most_fragile(calm, sizes) == set()
    assert int8.most_fragile(calm | {"c": 0.5}, sizes) == {"c"}
    assert int8.most_fragile(calm | {"c": 0.5, "d": 0.9, "e": 0.7}, sizes) == {"d", "e"}  # There is room for two.


@pytest.fixture(scope="module")
def quantised(runs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("int8") / "bundle"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(int8, "NARROWEST", 32)  # The test model's layers are all small.
        export(Source.from_run(runs("paper")), folder, ["int8"], tensorrt=False)
    return folder


def test_an_int8_bundle_is_small_close_and_the_cpus_default(quantised, data):
    report = json.loads((quantised / "report.json").read_text())
    fp32, small = report["precisions"]["fp32"], report["precisions"]["int8"]
    assert small["bytes"] <= 0.3 * fp32["bytes"]
    assert small["same_top_moment"] >= 85 and small["cpu_total_ms"] > 0
    assert any(layer["int8"] for layer in report["int8_layers"]) and 0 < report["encoders"]["text"]["int8-cpu"] < 0.1
    assert all(layer["sensitivity"] > 0 for layer in report["int8_layers"])
    with Retriever(quantised, "cpu") as retriever:
        assert retriever.precision == "int8"
        sentences = [query.text for query in data.queries[:9]]
        alone = np.concatenate([retriever.embed([sentence]) for sentence in sentences])
        np.testing.assert_allclose(retriever.embed(sentences), alone, atol=5e-3)


def test_int8_graphs_have_the_form_that_tensorrt_takes(quantised):
    graph = onnx.load(quantised / "onnx/video.int8.onnx").graph
    stored = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    stored |= {
        node.output[0]: stored[node.input[0]]
        for node in graph.node
        if node.op_type == "Identity" and node.input[0] in stored
    }
    weights = [node.input for node in graph.node if node.op_type == "DequantizeLinear" and node.input[0] in stored]
    assert len(weights) > 10
    for weight, scale, zero in weights:
        assert (
            stored[weight].dtype == np.int8
            and stored[scale].shape == stored[weight].shape[1:]
            and not stored[zero].any()
        )


def test_a_precision_that_strays_on_held_out_data_is_refused(runs, data):
    good, bad = runs("fast").pipeline(), runs("fast").model()
    bad.localiser.out.weight.data *= -1
    assert precision_report._accuracy({"fp32": good, "int8": good}, data)["int8"]["same_top_moment"] == 100
    with pytest.raises(TbsgError, match="int8 strays too far"):
        precision_report._accuracy({"fp32": good, "int8": runs("fast").pipeline(bad)}, data)
