import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tbsg import TbsgError
from tbsg.data.check import check, render
from tbsg.data.survey import DataFiles, open_dataset
from tbsg_runtime.scene.graph import SceneGraph
from tests.helpers import write_data


@pytest.fixture
def files(tmp_path):
    write_data(tmp_path, 14)
    paths = {name: tmp_path / file for name, file in (("graphs", "graphs"), ("durations", "videos.csv"))}
    return DataFiles(annotations=[tmp_path / "all.txt"], features=[tmp_path / "features"], backbone="i3d", **paths)


def add_lines(files, *lines):
    with files.annotations[0].open("a") as file:
        file.writelines(f"{line}\n" for line in lines)


def test_the_counts_are_those_of_training(files):
    add_lines(files, "sample0 5 99##clipped", "sample0 8 7##inverted", "sample1 1 2##" + "door " * 80)
    report, data = json.loads(json.dumps(check(files))), open_dataset(files, for_training=True)
    counts = {"ok": True, "queries": 45, "videos": 14, "clipped": 1, "dropped": 1, "long_sentences": 1}
    assert report.items() >= (counts | {"widths": [1024], "step_s": 1, "missing_features": []}).items()
    assert len(data.queries) == 44
    assert report["duration_s"]["total"] == sum(video.duration_s for video in data.videos.values())
    assert "all.txt line 44" in render(report) and render(report).endswith("No faults.")


def test_every_fault_is_listed(files, tmp_path):
    add_lines(files, "no times", "absent 1 2##x", "sample3 x 2##x", "sample3 1 2##" + "door " * 500)
    for video, change in {0: np.transpose, 1: lambda rows: rows * np.nan, 2: lambda rows: rows[::2]}.items():
        path = tmp_path / f"features/sample{video}.npy"
        np.save(path, change(np.load(path)))
    (tmp_path / "graphs/sample4.safetensors").write_bytes(b"")
    path = tmp_path / "graphs/sample5.safetensors"
    replace(graph := SceneGraph.load(path), frame_times_s=graph.frame_times_s * 24).save(path)

    report = check(files.model_copy(update={"step_s": 1.0}))
    expected = [
        *["line 43", "line 45", "no features for 1 of the 15", "no scene graphs for 1", "transposed", "NaN"],
        *["sample4.safetensors", "sample2.npy has", "line 46 has a sentence of", "sample5 has frames from"],
    ]
    assert all(part in fault["message"] for part, fault in zip(expected, report["faults"], strict=True))
    assert (report["ok"], report["missing_features"], report["widths"]) == (False, ["absent"], [1024])


@pytest.mark.parametrize(
    "change",
    [{"step_s": 2.0}, {"durations": None}, {"backbone": "vgg"}]
    + [{name: (Path("nowhere"),)} for name in ("annotations", "features")]
    + [{name: Path("nowhere")} for name in ("durations", "graphs")],
)
def test_the_first_fault_is_the_one_that_stops_training(files, change):
    files = files.model_copy(update=change)
    with pytest.raises(TbsgError) as refusal:
        open_dataset(files, for_training=True)
    report = check(files)
    assert not report["ok"] and report["faults"][0]["message"] == str(refusal.value)
    assert str(refusal.value) in render(report)


def test_a_fault_of_every_video_is_listed_ten_times_and_counted(files):
    report = check(files.model_copy(update={"step_s": 2.0}))
    assert (len(report["faults"]), report["fault_counts"]["time"]) == (10, 14)
    assert "and 4 more" in render(report)


def test_annotations_alone(files):
    add_lines(files, "sample0 5 99##clipped")
    report = check(DataFiles(annotations=files.annotations, durations=files.durations))
    assert (report["ok"], report["clipped"], report["missing_features"], report["step_s"]) == (True, 1, None, None)


def test_it_loads_no_torch(files):
    program = (
        "import sys; from tbsg.data.check import DataFiles, check, render;"
        "print(render(check(DataFiles.model_validate_json(sys.argv[1]))), 'torch' in sys.modules)"
    )
    command = [sys.executable, "-c", program, files.model_dump_json()]
    assert subprocess.check_output(command, text=True, cwd=Path(__file__).parents[2]).endswith("No faults. False\n")
