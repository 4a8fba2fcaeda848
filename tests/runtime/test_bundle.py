import shutil

import pytest

from tbsg import Retriever, TbsgError
from tbsg.evaluation.evaluate import open_model
from tbsg_runtime.base.errors import DamagedBundleError
from tbsg_runtime.bundles.bundle import MANIFEST, Bundle
from tbsg_runtime.io.storage import write_record

NOT_SERVED = (
    *("config.json", "model.safetensors", "report.json", "requirements", "wheels/", "onnx/text.fp16.fused"),
    *("Dockerfile", "MODEL_CARD.md", "trained-on"),
)


@pytest.fixture
def copy(bundle, tmp_path):
    return shutil.copytree(bundle, tmp_path / "bundle")


def test_every_file_that_serving_reads_is_refused_when_cut_altered_or_missing(copy, tmp_path, monkeypatch):
    monkeypatch.setenv("TBSG_CACHE", str(tmp_path / "cache"))
    names = [name for name in Bundle(copy).manifest.files if not name.startswith(NOT_SERVED)]
    assert len(names) >= 14
    for name in names:
        whole = (copy / name).read_bytes()
        for damaged in (whole[:-1], whole[:-1] + bytes([whole[-1] ^ 1]), None):
            (copy / name).write_bytes(damaged) if damaged else (copy / name).unlink()
            precision = "fp16" if "fp16" in name else "fp32"
            with pytest.raises(DamagedBundleError, match=name), open_model(copy, "cpu", precision) as model:
                model.pipeline.warm()
        (copy / name).write_bytes(whole)


def test_a_precision_can_be_removed_whole(copy, bundle):
    for file in copy.glob("onnx/*.fp16.*"):
        file.unlink()
    with Retriever(copy, "cpu") as smaller, Retriever(bundle, "cpu") as whole:
        assert (smaller.embed(["a cup"]) == whole.embed(["a cup"])).all()
    with pytest.raises(TbsgError, match="has fp32, not fp16"):
        Retriever(copy, "cpu", "fp16")
    shutil.rmtree(copy / "onnx")
    with pytest.raises(DamagedBundleError, match="every precision is missing"):
        Retriever(copy)


def test_a_manifest_that_was_edited_is_refused(copy):
    (copy / MANIFEST).write_text((copy / MANIFEST).read_text().replace('"step_s": 1.0', '"step_s": 2.0'))
    with pytest.raises(DamagedBundleError, match=r"manifest\.json does not match"):
        Retriever(copy)


@pytest.mark.parametrize("field", ["files", "graphs"])
@pytest.mark.parametrize("name", ["../outside", "onnx/../../outside", "ABSOLUTE", "..\\outside", "C:outside", "a\0"])
def test_a_path_in_the_manifest_cannot_leave_the_bundle(copy, field, name):
    (outside := copy.parent / "outside").touch()
    manifest = Bundle(copy).manifest
    listed = getattr(manifest, field)
    listed = listed | {name.replace("ABSOLUTE", str(outside)): next(iter(listed.values()))}
    write_record(copy / MANIFEST, manifest.model_copy(update={field: listed}).sealed())
    with pytest.raises(TbsgError, match="not a path inside the bundle"):
        Bundle(copy)
