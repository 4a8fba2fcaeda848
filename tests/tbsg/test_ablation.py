import json

import numpy as np
import pytest

from tbsg.config import PRESETS
from tbsg.experiments import ablation
from tbsg.experiments.paper_tables import TABLES
from tests.helpers import as_options, write_data


@pytest.mark.parametrize("name", TABLES)
def test_each_row_is_a_different_valid_experiment(name):
    rows = TABLES[name].rows
    configs = [(PRESETS["paper"].with_settings(row.settings), row.noise) for row in rows]
    assert len(set(configs)) >= len(rows) - 1  # The default may stand in both halves of a figure.
    for row in rows:
        for figures in row.paper.values() if isinstance(row.paper, dict) else [row.paper]:
            assert len(figures) in (0, len(TABLES[name].metrics))


@pytest.fixture
def options(tmp_path):
    folds = ["--annotations", tmp_path / "data/first.txt", "--annotations", tmp_path / "data/second.txt"]
    return [*write_data(tmp_path / "data"), *folds, "--backbone=i3d", *as_options("fast", "train.epochs=8"), "--json"]


def test_a_table_runs_resumes_and_shares_its_runs(tbsg, options, tmp_path, monkeypatch):
    result = json.loads(tbsg("ablate", "viii", *options, "--seeds=2")[1])
    assert [row["paper"]["R1@0.5"] for row in result["rows"]] == [64.20, 65.46]
    for row in result["rows"]:
        first, second = row["values"]["R1@0.5"]
        assert row["mean"]["R1@0.5"] == pytest.approx((first + second) / 2, abs=0.01)
        assert row["spread"]["R1@0.5"] == pytest.approx(abs(first - second) / np.sqrt(2), abs=0.01)
    without, with_graphs = (row["mean"]["R1@0.5"] for row in result["rows"])
    assert with_graphs > without > 15
    assert len(list((tmp_path / "ablations").iterdir())) == 2 * 2 * 2

    monkeypatch.setattr(ablation, "create_run", None)  # Nothing more may be trained.
    assert json.loads(tbsg("ablate", "VIII", *options, "--seeds=2")[1]) == result
    corrupted = json.loads(tbsg("ablate", "XIII", *options, "--seeds=2")[1])["rows"]
    assert corrupted[0]["mean"]["R1@0.5"] == result["rows"][1]["mean"]["R1@0.5"]
    assert corrupted[3]["values"] != corrupted[0]["values"]
    assert "±" in tbsg("ablate", "VIII", *options[:-1], "--seeds=2")[1]


def test_graph_sizes_are_counted(tbsg, options):
    from tbsg.data.sample import sample

    row = json.loads(tbsg("ablate", "XIV", *options)[1])["rows"][1]["mean"]
    data, classes = sample(24, 3), []
    for name, video in data.videos.items():
        graph = data.graph(name)
        for clip in range(video.rows):  # With no --offset, a row is centred on a whole second.
            first = max(0, 4 * clip - 2)
            classes.append(
                len(set(graph.object_label[(graph.object_frame >= first) & (graph.object_frame < first + 4)]))
            )
    assert (row["mean objects"], row["most objects"]) == (pytest.approx(np.mean(classes), abs=0.01), max(classes))


def test_test_videos_can_lie_elsewhere(tbsg, options, tmp_path):
    write_data(tmp_path / "other", videos=5, seed=9)
    lengths = dict(line.split(",") for line in (tmp_path / "other/videos.csv").read_text().split()[1:])
    videos = {
        f"v_{name}": {"duration": float(length), "timestamps": [[1, 9]], "sentences": ["a cup"]}
        for name, length in lengths.items()
    }
    (tmp_path / "val.json").write_text(json.dumps(videos))
    elsewhere = ["--test", "val.json", "--test-features", "other/features", "--test-graphs", "other/graphs"]
    result = json.loads(tbsg("ablate", "V", *options, *elsewhere, "--seeds=1")[1])
    assert result["splits"] == 1 and result["rows"][0]["mean"]["R5@0.5"] in (20, 40, 60, 80, 100)
