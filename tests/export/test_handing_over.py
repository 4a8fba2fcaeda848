import json
import os
import re
import shutil
import subprocess
import sysconfig
import urllib.request
import venv
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import tbsg
from tbsg_export.card import ZERO_SHOT_ACCURACY
from tbsg_export.serving import write_serving_files

ABSENT = ("torch", "scipy", "onnx", "open_clip", "matplotlib", "cuda", "lancedb", "pyarrow", "opentimelineio")


def named(path):
    return {re.match(r"[\w\[\],-]+", line)[0] for line in path.read_text().splitlines() if line[0].isalpha()}


@pytest.mark.parametrize(
    ("forms", "runtime", "has_gpu_file"),
    [
        (["int8-cpu"], "onnxruntime", False),
        (["fp32", "fp16"], "onnxruntime", True),
        (["fp16"], "onnxruntime-gpu[cuda,cudnn]", True),
    ],
)
def test_requirements_follow_the_target(tmp_path, forms, runtime, has_gpu_file):
    write_serving_files(tmp_path, forms)
    names = named(tmp_path / "requirements.txt")
    assert [name for name in names if "onnx" in name] == [runtime] and not names & {"torch", "lancedb"}
    assert ("cuda-bindings" in names) == ("gpu" in runtime) and "lancedb" in named(tmp_path / "requirements-server.txt")
    assert (tmp_path / "requirements-gpu.txt").exists() == has_gpu_file
    if has_gpu_file:
        for_gpu = named(tmp_path / "requirements-gpu.txt")
        assert for_gpu == (names - {"onnxruntime"}) | {"cuda-bindings", "onnxruntime-gpu[cuda,cudnn]"}


def test_the_dockerfiles_commands_serve_with_no_torch_cuda_or_lancedb(bundle, tmp_path):
    """A new environment borrows this one's packages, so that nothing is downloaded, and cannot import those."""
    folder = shutil.copytree(bundle, tmp_path / "bundle")
    venv.create(tmp_path / "env")
    (site,) = (tmp_path / "env").glob("lib/*/site-packages")
    hidden = f"import sys; sys.modules.update(dict.fromkeys({ABSENT}))"
    (site / "borrowed.pth").write_text(f"{sysconfig.get_path('purelib')}\n{hidden}\n")
    (record := site / "onnxruntime-1.99.dist-info").mkdir()  # The package here may be onnxruntime-gpu.
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: onnxruntime\nVersion: 1.99\n")
    settings = {"PATH": f"{tmp_path}/env/bin:{os.environ['PATH']}", "PIP_NO_INDEX": "1", "PIP_NO_COMPILE": "0"}
    settings |= {"PYTHONPATH": "", "TBSG_TOKEN": "a-secret"}
    place = {"cwd": folder, "env": os.environ | settings, "text": True}
    steps = re.findall(r"^(RUN|CMD) (.*)", (folder / "Dockerfile").read_text(), re.MULTILINE)
    assert [kind for kind, _ in steps] == ["RUN", "CMD"]
    subprocess.run(steps[0][1], shell=True, check=True, **place)
    assert (site / "tbsg_runtime").is_dir()

    on_loopback = [*json.loads(steps[1][1]), "--host=127.0.0.1", "--port=0"]
    with subprocess.Popen(on_loopback, stdout=subprocess.PIPE, **place) as server:
        try:
            request = urllib.request.Request(f"{server.stdout.readline().strip()}/metrics")
            request.add_header("Authorization", "Bearer a-secret")
            assert urllib.request.urlopen(request).status == 200
        finally:
            server.terminate()
    refused = subprocess.run(["tbsg", "search", "library", "a cup"], capture_output=True, **place)
    assert refused.returncode == 1 and "pip install -r requirements-server.txt" in refused.stderr


def test_the_card_says_what_the_model_is(bundle, runs, zero_shot):
    card, run = (bundle / "MODEL_CARD.md").read_text(), runs("fast")
    last = json.loads((run.folder / "metrics.jsonl").read_text().splitlines()[-1])
    assert "synthetic sample" in card and f"R1@0.5 {last['R1@0.5']:.1f}" in card and str(run.folder.parent) not in card
    assert "ViT-B-16-SigLIP2/webli`. Licence: Apache 2.0" in (Path(zero_shot) / "MODEL_CARD.md").read_text()


def test_the_cards_figures_are_the_manuals():
    manual = (Path(__file__).parents[2] / "docs/accuracy.md").read_text()
    rows = [re.findall(r"([\d.]+) /", re.search(rf"\| {name} \| \*\*.*", manual)[0]) for name in ("Edited", "Unedited")]
    assert [tuple(float(row[column]) for row in rows) for column in (0, 2)] == list(ZERO_SHOT_ACCURACY.values())


def test_a_bundle_is_fine_tuned_as_its_run_is(bundle, runs, tmp_path):
    parents = {"bundle": bundle, "run": runs("fast").folder}
    made = [tbsg.train(out=tmp_path / name, init=each, settings=["train.epochs=1"]) for name, each in parents.items()]
    ours, theirs = (load_file(folder / "model.safetensors") for folder in made)
    assert ours.keys() == theirs.keys() and all(np.array_equal(ours[name], theirs[name]) for name in ours)
