import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import TINY, as_options, write_data

PERCENTILES = {"p50_ms", "p95_ms", "p99_ms"}


def test_the_three_commands_work_in_an_empty_folder(tbsg):
    status, out, err = tbsg("train", *as_options("fast", "train.epochs=2"))
    assert (status, out) == (0, "runs/fast-1\n") and "synthetic sample" in err.splitlines()[0]
    status, out, err = tbsg("export", "--fp16", "--no-tensorrt")
    assert (status, out) == (0, "bundles/fast-1\n") and "runs/fast-1" in err
    status, out, err = tbsg("serve-bench", "--runs=3", "--plot=stages.png", "--backend=cpu")
    assert status == 0 and "bundles/fast-1" in err and "232.7" in out and "no speed-up is claimed" in out
    assert Path("stages.png").read_bytes().startswith(b"\x89PNG")
    assert tbsg("train", *as_options("fast", "train.epochs=1"))[1] == "runs/fast-2\n"


def test_serve_bench_json(tbsg, bundle):
    options = ["--runs=4", "--json", "--baseline", "--backend=cpu", "--sweep", "--callers=2", "--rate=50"]
    status, out, _ = tbsg("serve-bench", bundle, *options, "--p99-limit=60000")
    result = json.loads(out)
    assert status == 0 and (result["backend"], result["precision"]) == ("cpu", "fp32") and "speed_up" not in result
    assert result["parameters"] > 0 and result["input_bytes"] > 0 and result["cold_start_s"] > 0 and result["device"]
    assert list(result["stages"]) == ["construction", "transfer", "graph_encoder", "localiser", "decoding", "text"]
    for entry in (result["total"], result["query"], result["baseline"], *result["stages"].values()):
        assert set(entry) == PERCENTILES and 0 < entry["p50_ms"] <= entry["p95_ms"] <= entry["p99_ms"]
    assert [entry["duration_s"] for entry in result["sweep"]["duration_s"]] == [10, 30, 120, 300, 600]
    assert result["load"]["videos_per_s"] <= 50 * 4 / 3  # Four arrivals span three intervals.


def test_serve_bench_takes_the_users_inputs_and_a_limit(tbsg, bundle, data):
    np.save("rows.npy", data.read_rows("sample0"))
    data.graph("sample0").save("graph.safetensors")
    own = ["--features=rows.npy", "--graph=graph.safetensors", "--query=a cup", "--query=a door"]
    status, out, err = tbsg("serve-bench", bundle, *own, "--runs=2", "--json", "--p99-limit=0")
    work = json.loads(out)["workload"]
    assert (work["synthetic"], work["rows"], work["queries"]) == (False, data.videos["sample0"].rows, 2)
    assert status == 3 and "above the limit" in err


def test_an_untrained_bundle_has_the_papers_inputs_and_only_serve_bench_takes_it(tbsg, tmp_path):
    settings = [f"--set={setting}" for setting in (*TINY["fast"], "model.window_s=32")]
    assert tbsg("export", "--untrained=fast", *settings, "--no-tensorrt", "--out=bundle")[0] == 0
    result = json.loads(tbsg("serve-bench", "--runs=2", "--json")[1])
    assert result["input_bytes"] > 29e6 and result["speed_up"] == pytest.approx(
        232.7 / result["total"]["p50_ms"], abs=0.06
    )
    status, _, err = tbsg("eval", "bundle", *write_data(tmp_path / "data", 2), "--annotations=data/all.txt")
    assert status == 1 and "random weights" in err


def test_from_a_users_files_to_scores(tbsg, tmp_path):
    data = write_data(tmp_path / "data", 60)
    training = [*data, "--annotations=data/first.txt", "--backbone=i3d", "--offset=0.5"]
    assert tbsg("train", *training, *as_options("fast", "train.epochs=30"), "--out=run")[0] == 0
    assert tbsg("export", "run", "--no-tensorrt", "--out=bundle")[0] == 0
    test = [*data, "--annotations=data/second.txt", "--json"]
    in_pytorch = json.loads(tbsg("eval", "run", *test)[1])
    served = json.loads(tbsg("eval", "bundle", *test, "--backend=cpu", "--predictions=found.jsonl")[1])
    scored = json.loads(tbsg("score", "found.jsonl", "--annotations=data/second.txt", "--json")[1])
    keys = ["queries", "R1@0.3", "R1@0.5", "R1@0.7", "R5@0.3", "R5@0.5", "R5@0.7", "mIoU", "mAP"]
    assert list(served)[:9] == keys and served["queries"] == 90
    assert served["R1@0.5"] == in_pytorch["R1@0.5"] > served["baselines"]["blind: one fixed window"]["R1@0.5"] + 15
    assert [scored[key] for key in keys] == [served[key] for key in keys]
    rows = [json.loads(line) for line in Path("found.jsonl").read_text().splitlines()]
    assert [row["qid"] for row in rows] == list(range(90)) and set(rows[0]) == {
        "qid",
        "query",
        "vid",
        "pred_relevant_windows",
        "made_by",
    }

    assert json.loads(tbsg("eval", "bundle", *test, "--object-threshold=1")[1])["mIoU"] < served["mIoU"]
    Path("whole.txt").write_text("".join(f"sample{index} 0 24##a person.\n" for index in range(9)))
    assert "'blind: the whole video' beats this model" in tbsg("eval", "bundle", *data, "--annotations=whole.txt")[2]

    tuned = tbsg("train", *data, "--annotations=data/second.txt", "--init=run", "--set=train.epochs=1", "--out=tuned")
    assert tuned[0] == 0, tuned[2]
    for change, message in (
        (["--set=train.seed=5"], "train.seed=0"),
        ([*data, "--annotations=data/all.txt"], "other data"),
    ):
        status, _, err = tbsg("train", "--resume", "--out=run", *change)
        assert status == 1 and message in err


def test_a_plot_replaces_only_a_plot(tbsg, bundle):
    Path("photo.png").write_bytes(b"mine")
    assert "not replaced" in tbsg("serve-bench", bundle, "--plot=photo.png")[2]
    assert Path("photo.png").read_bytes() == b"mine"


def test_exporting_over_a_bundle_keeps_what_the_user_put_in_it(tbsg, runs, bundle):
    shutil.copytree(bundle, "out")
    Path("out/onnx/notes.txt").write_text("mine")
    assert tbsg("export", runs("fast").folder, "--only=fp32", "--no-tensorrt", "--out=out", "--overwrite")[0] == 0
    assert Path("out/onnx/notes.txt").read_text() == "mine" and not list(Path("out").glob("onnx/*fp16*"))
    Path("site").mkdir()
    Path("site/manifest.json").write_text("{}")
    assert "never replaced" in tbsg("export", runs("fast").folder, "--out=site", "--overwrite")[2]


DATA = "--features data/features --graphs data/graphs --annotations data/all.txt --step 1 --backbone i3d"
TRAIN = f"train {' '.join(as_options('fast', 'train.epochs=1'))} {DATA}"
BAD = {
    "export": "no run",
    "serve-bench": "no bundle",
    "export nowhere": "does not exist",
    "serve-bench data": "not a bundle",
    "serve-bench BUNDLE --query=": "query is empty",
    "serve-bench BUNDLE --plot=a.txt": "ending in",
    "serve-bench BUNDLE --precision=int8": "not int8",
    "export RUN --out=data": "is not a bundle, so it is never replaced",
    "export RUN --out=data --overwrite": "is not a bundle, so it is never replaced",
    "export RUN --out=BUNDLE": "already holds a bundle",
    "export RUN --untrained=fast": "not both",
    f"eval BUNDLE {DATA}": "synthetic sample",
    f"eval BUNDLE {DATA} --predictions=data/all.txt": "not replaced",
    "eval BUNDLE": "needs data",
    "score nowhere.jsonl --annotations data/all.txt": "No such file",
    f"ablate XV {DATA}": "no table",
    f"ablate IV {DATA}": "--test FILE",
    "train --set train.epoks=3": "unknown key 'train.epoks'",
    "train --config data/all.txt": "cannot be read as TOML",
    "train --annotations data/all.txt": "both --annotations FILE and --features DIR",
    "train --out=RUN": "already holds a run",
    "train --out=.": "folder of its own",
    f"{TRAIN} --out=data/all.txt/run": "data/all.txt",
    f"{TRAIN} --offset=nan": "finite",
    f"{TRAIN} --annotations=long.txt": "long.txt line 1: The query",
    f"{TRAIN} --annotations=nan.txt": "nan.npy has NaN",
    f"{TRAIN} --annotations=narrow.txt": "narrow.npy has shape [30, 1000]",
    f"{TRAIN} --annotations=corrupt.txt": "corrupt.npy cannot be read",
}


@pytest.mark.parametrize("command", BAD)
def test_bad_input_gets_one_message_and_loses_nothing(tbsg, tmp_path, runs, bundle, command):
    write_data(tmp_path / "data", 3)
    Path("long.txt").write_text("sample0 0 5##" + "door " * 800)
    for name, rows in {
        "nan": np.full((30, 1024), np.nan),
        "narrow": np.ones((30, 1000)),
        "corrupt": np.ones(1),
    }.items():
        np.save(f"data/features/{name}.npy", rows)
        Path(f"data/graphs/{name}.safetensors").write_bytes(Path("data/graphs/sample0.safetensors").read_bytes())
        Path(f"{name}.txt").write_text(f"{name} 0 5##a door")
    Path("data/features/corrupt.npy").write_bytes(b"not an array")

    def files():
        folders = (tmp_path, runs("fast").folder, bundle)
        return {path: path.stat().st_mtime_ns for folder in folders for path in folder.rglob("*") if path.is_file()}

    before = files()
    status, out, err = tbsg(
        *(part.replace("BUNDLE", str(bundle)).replace("RUN", str(runs("fast").folder)) for part in command.split())
    )
    errors = [line for line in err.splitlines() if line.startswith("error: ")]
    assert (status, out, len(errors)) == (1, "", 1) and BAD[command] in errors[0]
    assert files() == before
