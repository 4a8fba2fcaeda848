import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tbsg.config import PRESETS, LossConfig
from tbsg.model.paper import losses
from tests.helpers import tiny, untrained


@pytest.mark.parametrize("preset", ["fast", "paper"])
@pytest.mark.parametrize("rows", [1, 5, 16, 23])
@torch.no_grad()
def test_padding_and_batching_change_no_result(preset, rows):
    model = untrained(tiny(preset)).model
    localiser, text = model.localiser, F.normalize(torch.randn(3, 64))
    features, scene = torch.randn(2, 48, 64), torch.randn(2, 48, 2 * model.scene.width)  # The padding is noise.
    positions = torch.arange(1.0, 49) * (torch.arange(48) < torch.tensor([[rows], [48]]))

    def real(encoded, queries):
        found = localiser.candidates({name: tensor[:1] for name, tensor in encoded.items()}, queries)
        return found[:, found[0, :, 2] > found[0, :, 1]]

    least = math.ceil(rows / localiser.row_multiple) * localiser.row_multiple
    alone = localiser.encode(features[:1, :least], scene[:1, :least], positions[:1, :least])
    together = localiser.encode(features, scene, positions)
    expected = torch.cat([real(alone, query[None]) for query in text])
    assert expected.shape[1] >= 1
    torch.testing.assert_close(real(together, text), expected, atol=1e-4, rtol=1e-4)


def test_the_paper_preset_is_full_size():
    from tbsg.model.network import TbsgNet
    from tbsg_runtime.bench.workload import PAPER_FEATURES, PAPER_ROWS
    from tbsg_runtime.core.spec import GraphSpec

    graph = GraphSpec(source="any", features=PAPER_FEATURES, rules=PRESETS["paper"].graph.rules, t_max_s=194)
    model = TbsgNet(PRESETS["paper"], PAPER_ROWS, graph, 512, "untrained")
    assert 88e6 < model.parameter_count < 98e6
    assert model.localiser.sizes(288)[0] == 567 + 6  # UniMD's points at 288 rows, and a masked row after each level


@torch.no_grad()
def test_the_regression_head_is_a_convolution_with_the_querys_kernel():
    localiser = untrained(tiny("paper", "graph.enabled=false")).model.localiser
    encoded = localiser.encode(torch.randn(1, 8, 64), None, torch.arange(1.0, 9)[None])
    generated = []
    localiser.kernel_out.register_forward_hook(lambda _, __, output: generated.append(output.relu()[0]))
    _, distances = localiser.heads(encoded, torch.randn(1, 64))
    kernel = generated[0][:-2].reshape(32, 3, 2).permute(2, 0, 1) / 32
    first_level = F.conv1d(encoded["offsets"][:, :8].transpose(1, 2), kernel, generated[0][-2:], padding=1)
    torch.testing.assert_close(distances[:, :8], first_level.transpose(1, 2).relu() + 0.025)


def test_assignment_takes_central_points_on_the_level_that_fits():
    stride = torch.tensor([1.0] * 16 + [2.0] * 8 + [4.0] * 4)
    centre = torch.cat([torch.arange(0.0, 16, step) for step in (1, 2, 4)])
    positive, wanted = losses.assign(centre[None], stride[None], torch.tensor([[[2.5, 12.5], [0, 0]]]), 4)
    # The moment is 10 rows long, so the far end is never within 4 rows, which is stride 1's range.
    # From rows 6, 8 and 10 it is 4 to 8 rows away, and from rows 4 and 12 it is further.
    assert [(int(s), int(c)) for s, c in zip(stride[positive[0]], centre[positive[0]], strict=True)] == [
        (2, 6),
        (2, 8),
        (2, 10),
        (4, 4),
        (4, 12),
    ]
    assert wanted[positive].tolist() == [[3.5, 6.5], [5.5, 4.5], [7.5, 2.5], [1.5, 8.5], [9.5, 0.5]]


@pytest.mark.parametrize(
    ("settings", "classification", "regression"),
    [
        ({}, math.log(2) + math.log(4 / 3), 1 - 4 / 8),
        ({"classification": "focal"}, 0.25 * 0.5**2 * math.log(2) + 0.75 * 0.25**2 * math.log(4 / 3), 1 - 4 / 8),
        ({"regression": "diou"}, math.log(2) + math.log(4 / 3), 1 - 4 / 8 + (2 / 8) ** 2),
        ({"classification_weight": 0.5, "regression_weight": 2}, (math.log(2) + math.log(4 / 3)) / 2, 1.0),
    ],
)
def test_eq_14_to_16_worked_by_hand(settings, classification, regression):
    # One positive point with p = 1/2 that answers [-2, 2] for [-2, 6]; one negative with p = 1/4; one of padding.
    logits = torch.tensor([0.0, -math.log(3), 9.0])
    found, wanted = torch.full((3, 2), 2.0), torch.tensor([[2.0, 6.0]] * 3)
    positive, real = torch.tensor([True, False, False]), torch.tensor([True, True, False])
    total = losses.total(logits, found, positive, wanted, real, LossConfig(**settings))
    np.testing.assert_allclose(total, classification + regression, rtol=1e-5)
