import ast
import json
import time
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest
import torch

from tbsg import Retriever, TbsgError
from tbsg_runtime.core.spec import RowSpec
from tbsg_runtime.core.timebase import TimeBase
from tbsg_runtime.io.features import join_streams, read_features, read_member

ROWS = np.arange(24, dtype=np.float32).reshape(6, 4)


def test_the_same_matrix_however_it_was_saved(tmp_path):
    np.save(tmp_path / "a.npy", np.asfortranarray(ROWS.astype(">f8")))
    np.savez_compressed(tmp_path / "b.npz", features=ROWS.astype(np.float16), other=np.ones((2, 2)))
    np.savez(tmp_path / "c.npz", image_embeddings=ROWS, names=np.array([{"pickled": 1}]))
    for name in ("a.npy", "b.npz", "c.npz"):
        np.testing.assert_array_equal(read_features(tmp_path / name).rows, ROWS)


@pytest.mark.parametrize(
    "saved",
    [
        torch.from_numpy(ROWS).bfloat16(),
        torch.nn.Parameter(torch.from_numpy(ROWS)),
        torch.from_numpy(ROWS)[None, :, :, None],
        {"video": "a", "fps": 1.0, "embeddings": torch.from_numpy(ROWS).half(), "mask": torch.ones(6, 4).bool()},
    ],
)
def test_tensors_as_people_save_them(tmp_path, saved):
    torch.save(saved, tmp_path / "a.pt")
    np.testing.assert_array_equal(read_features(tmp_path / "a.pt").rows, ROWS)


def test_a_torch_file_never_runs_code(tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    torch.save({"features": torch.from_numpy(ROWS), "extra": Touch()}, tmp_path / "a.pt")
    with pytest.raises(TbsgError, match=r"a.pt.*asks for \w+.open"):
        read_features(tmp_path / "a.pt")
    assert not (tmp_path / "touched").exists()


def test_the_old_torch_format_is_named(tmp_path):
    torch.save(torch.from_numpy(ROWS), tmp_path / "a.pt", _use_new_zipfile_serialization=False)
    with pytest.raises(TbsgError, match=r"since PyTorch 1\.6"):
        read_features(tmp_path / "a.pt")


def test_boxes_beside_the_rows_are_passed_over(tmp_path):
    np.savez(tmp_path / "a.npz", boxes=ROWS, embeddings=np.ones((6, 512)))
    assert read_features(tmp_path / "a.npz").rows.shape == (6, 512)


@pytest.mark.parametrize(
    ("way", "message"),
    [
        ("external link", "is a link"),
        ("soft link", "is a link"),
        ("external storage", "other files"),
        ("virtual", "other files"),
        ("unwritten", "not written in full"),
        ("half written", "not written in full"),
    ],
)
def test_hdf5_rows_must_be_in_the_file_itself(tmp_path, way, message):
    other = str(tmp_path / "other.h5")
    with h5py.File(other, "w") as file:
        file["x"] = ROWS
    with h5py.File(tmp_path / "a.h5", "w") as file:
        if way == "external link":
            file["x"] = h5py.ExternalLink(other, "x")
        elif way == "soft link":
            file["x"] = h5py.SoftLink("/hidden/x/x")
            file["hidden/x"] = h5py.ExternalLink(other, "/")
        elif way == "external storage":
            file.create_dataset("x", ROWS.shape, "f4", external=[(other, 0, ROWS.nbytes)])
        elif way == "virtual":
            layout = h5py.VirtualLayout(ROWS.shape, "f4")
            layout[:] = h5py.VirtualSource(other, "x", ROWS.shape)
            file.create_virtual_dataset("x", layout)
        elif way == "unwritten":
            file.create_dataset("x", ROWS.shape, "f4")
        else:
            file.create_dataset("x", ROWS.shape, "f4", chunks=(2, 4))[:4] = ROWS[:4]
    for read in (read_features, lambda path: read_member(path, "x")):
        with pytest.raises(TbsgError, match=f"a.h5.*{message}"):
            read(tmp_path / "a.h5")


def test_a_bundle_encodes_every_kind_of_file(bundle, data, tmp_path):
    rows, graph = data.read_rows("sample0"), data.graph("sample0")
    torch.save(torch.from_numpy(rows), tmp_path / "a.pt")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["rows"] = rows
    with Retriever(bundle, "cpu") as retriever:
        sources = rows, str(tmp_path / "a.pt"), tmp_path / "a.h5"
        expected, *found = (retriever.find(retriever.encode(each, graph), "a person holds the cup") for each in sources)
    assert found == [expected, expected]


def test_a_files_own_time_base_is_read(tmp_path):
    times = 0.25 + np.arange(6) / 2
    np.savez(tmp_path / "a.npz", x=ROWS, frame_timestamps=times, metadata_json=json.dumps({"duration": 2.9}))
    file = read_features(tmp_path / "a.npz")
    assert (file.time, file.duration_s) == (TimeBase(step_s=0.5, offset_s=0.25), 2.9)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": ROWS, "b": ROWS}, "expected one float matrix"),
        ({"a": ROWS.ravel()}, "expected one float matrix"),
        ({"a": np.where(ROWS == 9, np.nan, ROWS)}, "NaN.* in row 2"),
        ({"a": ROWS[:0]}, "0 rows"),
        ({"a": ROWS, "timestamps": np.array([0, 1, 2, 9, 10, 11.0])}, "evenly spaced"),
    ],
)
def test_bad_contents_are_named(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(TbsgError, match=f"a.npz.*{message}"):
        read_features(tmp_path / "a.npz")


def test_a_header_that_claims_a_huge_shape_is_refused_unread(tmp_path):
    with (tmp_path / "a.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (10**9, 512)})
    with pytest.raises(TbsgError, match="more than the file holds"):
        read_features(tmp_path / "a.npy")


def test_streams_are_put_in_the_models_order_and_may_differ_by_a_row(tmp_path):
    spec = RowSpec(backbone="sf-clip", widths=(4, 2), time=TimeBase(step_s=1))

    def joined(narrow_rows):
        np.save(tmp_path / "wide.npy", ROWS)
        np.save(tmp_path / "narrow.npy", -ROWS[:narrow_rows, :2])
        return join_streams([read_features(tmp_path / name) for name in ("narrow.npy", "wide.npy")], spec)

    np.testing.assert_array_equal(joined(5), np.hstack([ROWS[:5], -ROWS[:5, :2]]))
    with pytest.raises(TbsgError, match=r"has 3 rows and .* has 6"):
        joined(3)


def test_rows_from_another_clip_model_are_refused(tmp_path):
    def joined(model):
        np.savez(tmp_path / "a.npz", x=np.ones((3, 512)), metadata_json=json.dumps({"model_name": model}))
        spec = RowSpec(backbone="clip", widths=(512,), time=TimeBase(step_s=1))
        return join_streams([read_features(tmp_path / "a.npz")], spec)

    for model in ("ViT-B/32", "ViT-B-32-quickgelu", "openai/clip-vit-base-patch32"):
        assert joined(model).shape == (3, 512)
    with pytest.raises(TbsgError, match="made by ViT-B/16"):
        joined("ViT-B/16")


def test_threads_read_headers_one_at_a_time(tmp_path, monkeypatch):
    """Python before 3.12.2 now and then fails one of two threads that are in `ast` together."""
    np.save(tmp_path / "a.npy", ROWS)
    parse, inside, crowds = ast.literal_eval, [], []

    def slowly(text):
        inside.append(text)
        time.sleep(0.005)
        crowds.append(len(inside))
        return parse(inside.pop())

    monkeypatch.setattr(ast, "literal_eval", slowly)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(read_features, [tmp_path / "a.npy"] * 8))
    assert crowds == [1] * 8
