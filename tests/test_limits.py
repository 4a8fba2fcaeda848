"""Input past a limit is refused for that reason, by a process that has no memory to spare for it."""

import io
import json
import pickle
import re
import struct
import zipfile
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
import torch

from tbsg_runtime.base import limits
from tests import children
from tests.children import command, in_child
from tests.imports import sttran_entry


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_refused(message, work, *arguments):
    ended = in_child(work, *arguments, spare_memory_bytes=400 << 20)
    assert ended.status == 1 and re.search(f"(TbsgError|error): .*{message}", ended.output), ended.output


def write_sparse(name, start, size):
    with Path(name).open("wb") as file:
        file.write(start)
        file.truncate(size)


@pytest.mark.parametrize(
    ("column", "shape", "held", "message"),
    [
        ("frame_times_s", [limits.MAX_GRAPH_FRAMES + 1], None, "2,500,001 rows"),
        ("object_frame", [limits.MAX_GRAPH_NODES + 1], None, "20,000,001 rows"),
        ("object_visual", [4, limits.MAX_NODE_WIDTH + 1], None, "65,537 columns"),
        ("object_visual", [10**12, 0], None, "1,000,000,000,000 rows"),
        ("object_visual", [10**6, 10**4], None, "bytes, and the limit"),
        ("object_visual", [10**6, 10**4], 8, "header"),
    ],
)
def test_a_scene_graph(column, shape, held, message):
    size = int(np.prod(shape))
    header = {
        "__metadata__": {"tbsg": json.dumps({"format_version": 1})},
        column: {"dtype": "U8", "shape": shape, "data_offsets": [0, size]},
    }
    start = struct.pack("<Q", len(text := json.dumps(header).encode())) + text
    write_sparse("graph", start, len(start) + (held or size))
    assert_refused(message, children.load_graph, "graph")


class Pickled:
    """Pickles as any call."""

    def __init__(self, *recipe):
        self.recipe = recipe

    def __reduce__(self):
        return self.recipe


def claiming(shape, dtype, data):
    rebuild, arguments, _ = np.empty(0).__reduce__()
    return pickle.dumps({"boxes": Pickled(rebuild, arguments, (1, shape, np.dtype(dtype), False, data))})


PICKLES = {
    "claims shape": claiming((10**9, 5), "f4", b"1234"),
    "only numbers and text": claiming((10**8,), object, [1]),
    "not callable": pickle.dumps({"boxes": Pickled(np.ndarray, ((10**8,), "O"))}),
    "damaged at byte": b"\x80\x02}r" + struct.pack("<I", 2**28) + b".",
    "expected 1099511627776 bytes": b"\x80\x05\x96" + struct.pack("<Q", 2**40) + b".",
    "1,000,000,001 frames": pickle.dumps({"boxes": np.array([[1e9, 0, 0, 1, 1]])}),
}


def assert_not_imported(message, name, *options):
    assert_refused(message, command, "import", "sttran", name, "--fps=1", "--out=out", *options)


@pytest.mark.parametrize("message", PICKLES)
def test_a_pickle(message):
    Path("a.pkl").write_bytes(PICKLES[message])
    assert_not_imported(message, "a.pkl")


def test_a_file_to_import():
    write_sparse("large.pkl", b"", limits.MAX_GRAPH_BYTES + 1)
    assert_not_imported("bytes, and the limit", "large.pkl")

    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (10**12, 5)})
    for name, unpacked, message in (("packed.npz", 2**40, "bytes unpacked"), ("header.npz", None, "cannot be read")):
        with zipfile.ZipFile(name, "w") as archive:
            archive.writestr("boxes.npy", header.getvalue())
            archive.filelist[0].file_size = unpacked or header.tell()
        assert_not_imported(message, name)

    tensors = {key: torch.from_numpy(value) for key, value in sttran_entry().items()}
    torch.save(tensors | {"features": torch.zeros(1).expand(3, 10**10)}, "repeated.pt")
    assert_not_imported("bytes of features", "repeated.pt")

    Path("frames.txt").write_text(f"a.mp4/{10**30}.png")
    assert_not_imported("line 1 .* frames, and the limit", "repeated.pt", "--frame-list=frames.txt")


def test_a_config():
    write_sparse("a.toml", b"", 1 << 30)
    assert_refused("bytes, and the limit", command, "train", "--config=a.toml")


def test_a_video():
    with av.open("a.mov", "w") as output:
        stream = output.add_stream("mjpeg", rate=1, width=640, height=480, pix_fmt="yuvj420p")
        stream.codec_context.sample_aspect_ratio = Fraction(250)
        output.mux([*stream.encode(av.VideoFrame.from_ndarray(np.zeros((480, 640, 3), np.uint8))), *stream.encode()])
    assert_refused("76,800,000 pixels in a frame", children.first_frame, Path("a.mov"))
    Path("b.mp4").write_bytes(b"YUV4MPEG2 W16000 H16000 F1:1 C420\nFRAME\n" + bytes(1000))
    assert_refused("pixels", children.first_frame, Path("b.mp4"))
