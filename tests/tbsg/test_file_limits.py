"""Small files that claim to be huge are refused, in a process that has too little memory to believe them."""

import io
import json
import subprocess
import sys
import zipfile
import zlib
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

from tbsg_runtime.base.limits import MAX_TEXT_BYTES

READER = """
import json, resource, sys
from pathlib import Path
import h5py, psutil
from tbsg_runtime.io.features import SUFFIXES, read_features
from tbsg import TbsgError
from tbsg.data.annotations import read_annotations, read_durations
from tbsg.evaluation.predictions import read_predictions

resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (100 << 20),) * 2)
TEXT = {".txt": lambda p: read_annotations([p]), ".csv": read_durations, ".jsonl": lambda p: read_predictions(p, [])}
messages = {}
for path in Path(sys.argv[1]).iterdir():
    try:
        messages[path.name] = f"{len(TEXT.get(path.suffix, read_features)(path).rows)} rows"
    except TbsgError as error:
        messages[path.name] = str(error)
print(json.dumps(messages | {"torch": str("torch" in sys.modules)}))
"""
BIG = (80_000, 512)  # 164 MB: within the limits on rows and bytes, and past the reader's memory
EXPECTED = {
    "honest.pt": "3 rows",
    "torch": "False",
    **dict.fromkeys(["claim.npy", "bomb.npz", "empty.h5", "chunk.h5", "expanded.pt"], "far more than the file holds"),
    "unused-bomb.npz": "3 rows",
    "short.npy": "cut short",
    "header.npy": "array header",
    "memo.pt": "damaged",
    "length.pt": "bytes in a bytes8",
    **dict.fromkeys(["big.txt", "big.csv", "big.jsonl"], "limit of 256 MB"),
}


def npy_header(shape):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": shape})
    return header.getvalue()


def write_files(folder):
    (folder / "claim.npy").write_bytes(npy_header(BIG))
    (folder / "short.npy").write_bytes(npy_header(BIG) + bytes(2 << 20))
    (folder / "header.npy").write_bytes(b"\x93NUMPY\x02\x00\xff\xff\xff\xff{")
    with zipfile.ZipFile(folder / "bomb.npz", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("zeros.npy", npy_header(BIG) + bytes(BIG[0] * BIG[1] * 4))
    (folder / "unused-bomb.npz").write_bytes((folder / "bomb.npz").read_bytes())
    with zipfile.ZipFile(folder / "unused-bomb.npz", "a") as archive:
        archive.writestr("features.npy", npy_header((3, 4)) + bytes(48))

    with h5py.File(folder / "empty.h5", "w") as file:
        file.create_dataset("x", BIG, "f4", chunks=True)
    with h5py.File(folder / "chunk.h5", "w") as file:
        dataset = file.create_dataset("x", (3, 512), "f4", maxshape=(None, 512), chunks=BIG, compression="gzip")
        dataset.id.write_direct_chunk((0, 0), zlib.compress(bytes(1000)))

    torch.save(torch.ones(3, 4), folder / "honest.pt")
    torch.save(torch.ones(1, 1).expand(BIG), folder / "expanded.pt")
    for name, pickled in {"memo": b"Nr\xff\xff\xff\x7f.", "length": b"\x8e\x00\x00\x00\x00\x01\x00\x00\x00."}.items():
        with zipfile.ZipFile(folder / f"{name}.pt", "w") as archive:
            archive.writestr("archive/data.pkl", pickled)

    for name in ("big.txt", "big.csv", "big.jsonl"):
        with (folder / name).open("wb") as file:
            file.truncate(MAX_TEXT_BYTES + 1)


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on address space")
def test_huge_claims_are_refused_under_a_memory_cap(tmp_path):
    write_files(tmp_path)
    root = Path(__file__).parents[2]
    child = subprocess.run([sys.executable, "-c", READER, tmp_path], capture_output=True, text=True, cwd=root)
    assert child.returncode == 0, child.stderr
    messages = json.loads(child.stdout)
    assert {name: messages[name] for name, part in EXPECTED.items() if part not in messages[name]} == {}
