import numpy as np
import torch

from tbsg.data.annotations import Query
from tbsg.data.dataset import Dataset, Video
from tbsg.evaluation import metrics
from tbsg.evaluation.baselines import Baselines
from tbsg.model.fast import matching
from tbsg.model.layers import unit
from tbsg_runtime.core.spec import RowSpec
from tbsg_runtime.core.timebase import TimeBase

CLIP_ROWS = RowSpec(backbone="clip", widths=(512,), time=TimeBase(step_s=1))


def test_training_queries_get_the_vector_of_a_fit_without_their_video(monkeypatch):
    torch.manual_seed(0)
    targets, whitened = [], matching._whitened
    monkeypatch.setattr(matching, "_whitened", lambda *arguments: targets.append(whitened(*arguments)) or targets[-1])
    spans = torch.tensor([[1.0, 4], [5, 9]])
    pieces = [matching.Piece(unit(torch.randn(12, 20)), torch.tensor([2 * i, 2 * i + 1]), spans) for i in range(15)]
    text = unit(torch.randn(30, 8))
    model = matching.Matching(CLIP_ROWS.model_copy(update={"backbone": "i3d", "widths": (20,)}), 8, 4, 4, 0)
    correction = model.fit(lambda: pieces, text, None, keep_axes=False)

    queries, (target,) = unit(text - text.mean(0)), targets
    without_first = torch.linalg.solve(
        queries[2:].T @ queries[2:] + matching.RIDGE * torch.eye(8), queries[2:].T @ target[2:]
    )
    torch.testing.assert_close(
        queries[:2] @ model.key_map - correction[:2], queries[:2] @ without_first, atol=1e-4, rtol=1e-3
    )


def test_each_baseline_finds_the_habit_that_it_is_for():
    """Sentences of one kind are always early and of the other always late, and CLIP sees both."""
    rng = np.random.default_rng(0)
    kinds, spans = np.eye(512, dtype=np.float32)[:2], [(0.0, 8.0), (28.0, 36.0)]
    kind = (np.arange(800) % 4 == 0).astype(int)
    queries = [Query(i, str(i), "x", (spans[k],), None, "") for i, k in enumerate(kind)]

    def rows(name):
        start, end = spans[kind[int(name)]]
        return 1 + np.outer((np.arange(40) >= start) & (np.arange(40) < end), 5 * kinds[kind[int(name)]])

    data = Dataset(queries, {str(i): Video(40, 40.0, 0) for i in range(800)}, CLIP_ROWS, rows, None)
    embeddings = kinds[kind] + rng.standard_normal((800, 512), np.float32) / 1000
    found = Baselines.fit(data, embeddings).predict(data, embeddings, clip_text=True)
    assert {name: metrics.score(each, queries)["R1@0.7"] for name, each in found.items()} == {
        "blind: one fixed window": 75,
        "blind: query only": 100,
        "training-free CLIP": 100,
    }
