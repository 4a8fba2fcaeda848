"""The manual's commands and Python, run as they are written, on small synthetic files under the names that it uses.

The presets are shrunk, and the encoders are replaced by small random towers.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import typer
from PIL import Image

from tbsg import config
from tbsg_cli import main as cli
from tbsg_runtime.backends import engines
from tbsg_runtime.backends.cuda_device import CudaDevice
from tests import tones
from tests.helpers import WIDE_TEXT, timeline_library, tiny, write_data
from tests.imports import sttran_entry, write_action_genome
from tests.videos import write_scenes

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
START = ROOT / "docs/getting-started.md"


def blocks(page):
    return re.findall(r"^ *```(\w+)\n(.*?)^ *```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def commands(block):
    """The arguments of each `tbsg` line."""
    lines = (shlex.split(line, comments=True) for line in block.replace("\\\n", " ").splitlines() if "tbsg " in line)
    return [words[words.index("tbsg") + 1 :] for words in lines if "tbsg" in words[:2]]


@pytest.fixture(scope="module")
def files(tmp_path_factory, zero_shot, zero_shot_clip):
    folder = tmp_path_factory.mktemp("manual")
    write_data(folder / "i3d-set", videos=8)
    write_data(folder / "clip-set", videos=8, width=512)
    (folder / "videos").mkdir()
    for seed, name in enumerate(["video.mp4", *(f"videos/sample{index}.mp4" for index in range(8))]):
        write_scenes(folder / name, seconds=8, seed=seed)
    Image.effect_mandelbrot((64, 48), (-2, -1, 1, 1), 20).save(folder / "bird.jpg")
    moments = [(f"sample{index}", at, at + 4, f"thing {at}") for index in range(8) for at in (0, 4)]
    (folder / "moments.csv").write_text(
        "video,start,end,query\n" + "".join("{},{},{},{}\n".format(*m) for m in moments)
    )
    line = '{{"vid": "{}", "relevant_windows": [[{}, {}]], "query": "{}"}}\n'
    (folder / "marks.jsonl").write_text("".join(line.format(*moment) for moment in moments))
    lines = (folder / "clip-set/all.txt").read_text().splitlines(keepends=True)
    for fold in range(4):
        (folder / f"fold{fold}.txt").write_text("".join(lines[6 * fold : 6 * fold + 6]))
    for path in (folder / "i3d-set/features").iterdir():
        np.save(path, np.load(path).repeat(6, axis=0))
    copies = {
        "clip-set/features": ["clip", "features"],
        "i3d-set/features": ["i3d"],
        "i3d-set/graphs": ["graphs"],
        "clip-set/first.txt": ["train.txt", "charades_sta_train.txt"],
        "clip-set/second.txt": ["test.txt", "charades_sta_test.txt"],
        "clip-set/videos.csv": ["videos.csv", "Charades_v1_train.csv", "Charades_v1_test.csv"],
    }
    for source, names in copies.items():
        for name in names:
            (shutil.copytree if (folder / source).is_dir() else shutil.copy)(folder / source, folder / name)
    for name in ("outputs", "Charades_v1_480"):
        (folder / name).mkdir()
    np.savez(folder / "outputs/A.npz", **sttran_entry())
    write_action_genome(folder / "annotations")
    write_scenes(folder / "Charades_v1_480/A.mp4")
    return folder


def follow(page, tbsg):
    address = "http://127.0.0.1:8000"
    with ExitStack() as servers:
        for language, block in blocks(page):
            if language == "python" and "import" in block:
                exec(block, {"features": np.ones((20, 768)), "graph": None})
            for arguments in commands(block) if language == "sh" else ():
                if arguments[0] == "serve":
                    command = [sys.executable, "-m", "tbsg", *arguments, "--port=0"]
                    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
                    server = servers.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, env=environment))
                    servers.callback(server.terminate)
                    served = server.stdout.readline().decode().strip()
                    assert served.startswith("http")
                    continue
                arguments = [served if each == address else each for each in arguments]
                shorter = {"serve-bench": ["--runs=2", "--seconds=0.2"], "ablate": ["--seeds=1"]}.get(arguments[0], [])
                status, _, err = tbsg(*arguments, *shorter)
                needs_a_gpu = "tensorrt" in arguments and not (CudaDevice.present() and engines.installed_library())
                if "'opentimelineio', which is not installed" in err:
                    timeline_library()
                assert status == needs_a_gpu, f"tbsg {shlex.join(arguments)}\n{err}"


@pytest.fixture(scope="module")
def made():
    """What getting started leaves behind, which other pages refer to."""
    return {}


@pytest.mark.parametrize("page", sorted(PAGES, key=lambda page: page != START), ids=lambda page: page.name)
def test_the_page_can_be_followed(page, files, made, tbsg, tmp_path, monkeypatch):
    for preset in config.PRESETS:
        monkeypatch.setitem(config.PRESETS, preset, tiny(preset, *WIDE_TEXT, "train.epochs=1"))
    monkeypatch.setattr(engines, "LIBRARIES", engines.LIBRARIES * CudaDevice.present())  # Engines have their own tests.
    tones.stand_in(monkeypatch)
    shutil.copytree(files, tmp_path, dirs_exist_ok=True)
    if page.name == "deployment.md":
        if not made:
            pytest.skip("it starts from the run that getting-started.md makes")
        shutil.copytree(made["run"], "run")
    follow(page, tbsg)
    if page == START:
        made["run"] = tmp_path / "run"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_what_a_page_names_exists(page):
    """Links, files, options, and the commands that need a cluster and so are not run."""
    text, known = page.read_text(encoding="utf-8"), typer.main.get_command(cli.app).commands
    for target, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", text):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], anchor
    for path in re.findall(r"\b(?:benchmarks|runtime|tbsg|export|calibration|tests)/[\w/]+\.py", text):
        assert (ROOT / path).is_file(), path
    for name, *words in (each for _, block in blocks(page) for each in commands(block)):
        options = {
            option for parameter in known[name].params for option in (*parameter.opts, *parameter.secondary_opts)
        }
        assert {word for word in words if word.startswith("--")} <= options
