"""Run the main job from a built wheel and from a git URL, each in a new virtual environment outside the checkout.

    python tests/installs.py python3.12 python3.14

It tests the last commit. Each environment takes about 6 GB and is removed afterwards, so this is no part of CI.
It downloads both built-in encoders.
"""

import json
import os
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SENTENCE = "a person opens the door"
REQUIREMENTS = ("requirements.txt", "requirements-server.txt")
WRITE_FEATURES = """
import numpy as np
from tbsg.data.sample import sample
data = sample(5, seed=1)
for name in data.videos:
    data.graph(name).save(f"features/{name}.safetensors")
    np.save(f"features/{name}.npy", data.read_rows(name))
"""
WRITE_VIDEO = """
import os, av
from PIL import Image, ImageDraw
os.makedirs("videos", exist_ok=True)
with av.open("videos/shapes.mp4", "w") as file:
    stream = file.add_stream("mpeg4", rate=2, width=320, height=240)
    for shape, colour in (("rectangle", "blue"), ("ellipse", "red"), ("rectangle", "green")):
        image = Image.new("RGB", (320, 240), "white")
        getattr(ImageDraw.Draw(image), shape)((80, 40, 240, 200), fill=colour)
        for _ in range(16):
            file.mux(stream.encode(av.VideoFrame.from_image(image)))
    file.mux(stream.encode())
"""


def run(*command, cwd):
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def real_video(tbsg, work):
    """Each built-in encoder reads a video file, and finds the one thing that is in it."""
    run(tbsg.with_name("python"), "-c", WRITE_VIDEO, cwd=work)
    for number, model in enumerate(("zero-shot", "zero-shot:clip")):
        library = f"{tbsg.parent.parent.name}-library-{number}"
        run(tbsg, "index", model, "videos", "--library", library, cwd=work)
        for command in (["find", model, "videos/shapes.mp4"], ["search", library]):
            best = json.loads(run(tbsg, *command, "a red circle", "--min-score=0", "--json", cwd=work))[0]
            assert 8 <= (best["start"] + best["end"]) / 2 <= 16, (model, best)


def environment(python, folder, *requirements):
    run(python, "-m", "venv", folder, cwd=ROOT)
    run(folder / "bin/python", "-m", "pip", "install", "--quiet", *requirements, cwd=folder.parent)
    return folder / "bin"


def main_job(python, source, work):
    tbsg = (scripts := environment(python, work / "full", source)) / "tbsg"
    run(tbsg, "train", cwd=work)
    bundle = run(tbsg, "export", "--fp16", cwd=work)
    assert json.loads(run(tbsg, "serve-bench", "--json", cwd=work))["total"]["p50_ms"] > 0
    run(scripts / "python", "-c", WRITE_FEATURES, cwd=work)
    without_extra = subprocess.run([tbsg, "search", "library", SENTENCE], cwd=work, capture_output=True, text=True)
    assert "[server]" in without_extra.stderr
    extra = f"tbsg[server] @ {source.as_uri() if isinstance(source, Path) else source}"
    run(scripts / "python", "-m", "pip", "install", "--quiet", extra, cwd=work)
    real_video(tbsg, work)

    tbsg = environment(python, work / "serving", *(f"-r{bundle}/{each}" for each in REQUIREMENTS)) / "tbsg"
    assert not list((work / "serving").glob("lib/*/site-packages/torch"))
    run(tbsg, "index", bundle, "features", "--library", "library", cwd=work)
    assert json.loads(run(tbsg, "search", "library", SENTENCE, "--json", cwd=work))
    real_video(tbsg, work)  # The built-in bundles are in the cache now, and need no torch.
    with subprocess.Popen(
        [tbsg, "serve", "library", "--port=0"], cwd=work, stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            address = server.stdout.readline().strip()
            assert b"function searchAgain" in urllib.request.urlopen(f"{address}/page/address.js").read()
            run(tbsg, "serve-bench", "--url", address, "--seconds=1", cwd=work)
        finally:
            server.terminate()


if __name__ == "__main__":
    os.environ.pop("PYTHONPATH", None)
    url = f"git+{ROOT.as_uri()}"
    with tempfile.TemporaryDirectory() as wheels:
        run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", url, cwd=wheels)
        for python in sys.argv[1:] or [sys.executable]:
            for kind, source in {"a wheel": next(Path(wheels).glob("*.whl")), "a git URL": url}.items():
                with tempfile.TemporaryDirectory() as work:
                    os.environ["TBSG_CACHE"] = f"{work}/cache"
                    main_job(python, source, Path(work))
                print(f"{run(python, '--version', cwd=ROOT)}, from {kind}: passed.", flush=True)
