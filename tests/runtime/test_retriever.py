import gc
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from tbsg import Retriever, TbsgError
from tbsg_export import parity
from tbsg_runtime.backends import slots
from tbsg_runtime.backends.cpu import CpuBackend
from tbsg_runtime.backends.cuda_device import CudaDevice
from tbsg_runtime.core.arrays import EVERY_STREAM
from tests import host_device
from tests.helpers import needs_gpu

QUERY = "a person holds the cup."


def encode(retriever, data, name="sample0"):
    return retriever.encode(data.read_rows(name), data.graph(name))


def assert_same(found, expected):
    np.testing.assert_allclose(found, expected, atol=2e-3)


@pytest.mark.parametrize("preset", ["fast", "paper"])
def test_every_backend_answers_as_pytorch_does_at_any_length(runs, bundles, preset, backend):
    torch_pipeline = runs(preset).pipeline()
    sentences = [f"a person opens the door {'again ' * count}" for count in range(40)]
    with Retriever(bundles(preset), backend, "fp32") as retriever:
        for rows, nodes in ((1, 2), (11, 3), (33, 30), (48, 3), (140, 20), (12, 0)):
            case = parity.case(retriever.spec, rows, rows, nodes, nodes)
            found, expected = (case.answer(each, sentences)["candidates"] for each in (retriever, torch_pipeline))
            assert_same(found, expected)


@pytest.mark.parametrize("preset", ["fast", "paper"])
def test_encoding_a_second_video_leaves_the_first_unchanged(bundles, preset, backend, data):
    with Retriever(bundles(preset), backend) as retriever:
        rows = data.read_rows("sample0").copy()
        first = retriever.encode(rows, data.graph("sample0"))
        before = retriever.find(first, QUERY)
        rows[:] = rows[::-1]
        others = [retriever.encode(rows, data.graph("sample0")), *(encode(retriever, data, v) for v in data.videos)]
        assert retriever.find(others[0], QUERY) != before
        del others
        gc.collect()
        assert retriever.find(first, QUERY) == before


def test_queries_in_one_call_answer_as_they_do_alone(bundle, backend, data):
    sentences = [query.text for query in data.queries[:45]]
    with Retriever(bundle, backend, "fp32") as retriever:
        video = encode(retriever, data)
        assert_same(retriever.find_many(video, sentences), [retriever.find(video, each) for each in sentences])
        assert retriever.find_many(video, retriever.embed(sentences)) == retriever.find_many(video, sentences)
        assert retriever.find_many(video, []) == []


def test_threads_get_their_own_answers(bundle, backend, data):
    with Retriever(bundle, backend) as retriever:

        def answer(query):
            return retriever.find(encode(retriever, data, query.video), query.text)

        with ThreadPoolExecutor(8) as pool:
            assert list(pool.map(answer, data.queries)) == [answer(query) for query in data.queries]


def test_moments_are_ranked_inside_the_video_and_obey_min_score(bundle, data):
    with Retriever(bundle, "cpu") as retriever:
        rows = data.read_rows("sample1")
        video = retriever.encode(rows, data.graph("sample1"), duration_s=len(rows) - 0.7)
        moments = retriever.find(video, QUERY, top_k=30)
        assert len(moments) == 30 and all(0 <= m.start < m.end <= len(rows) - 0.7 and 0 < m.score <= 1 for m in moments)
        assert sorted(moments, key=lambda moment: -moment.score) == moments
        assert retriever.find(video, QUERY, top_k=3) == moments[:3]
        assert retriever.find(video, QUERY, 30, min_score=moments[4].score) == moments[:5]


def test_a_moment_is_found_far_into_a_long_video(bundle, data):
    event = next(query for query in data.queries if "door" in query.text)
    rows, graph = data.read_rows(event.video), data.graph(event.video)
    background = np.median(rows, axis=0) + np.random.default_rng(0).standard_normal((400, rows.shape[1]))
    background[300 : 300 + len(rows)] = rows
    graph = replace(graph, frame_times_s=(np.arange(1600) + 0.5) / 4, object_frame=graph.object_frame + 1200)
    with Retriever(bundle, "cpu") as retriever:
        best = retriever.find(retriever.encode(background, graph), event.text)[0]
    assert (best.start - 300, best.end - 300) == pytest.approx(event.spans[0], abs=2)


def test_files_can_stand_for_arrays(bundle, data, tmp_path):
    np.save(tmp_path / "rows.npy", data.read_rows("sample0"))
    data.graph("sample0").save(tmp_path / "graph.safetensors")
    with Retriever(bundle, "cpu") as retriever:
        from_files = retriever.encode(str(tmp_path / "rows.npy"), tmp_path / "graph.safetensors")
        assert retriever.find(from_files, QUERY) == retriever.find(encode(retriever, data), QUERY)


def test_bad_input_is_named(bundle, data):
    rows, graph = data.read_rows("sample0"), data.graph("sample0")
    with Retriever(bundle, "cpu") as retriever, Retriever(bundle, "cpu") as other:
        video = retriever.encode(rows, graph)
        calls = {
            r"\[rows, 64\] is expected": lambda: retriever.encode(rows[:, :60], graph),
            "transposed": lambda: retriever.encode(rows.T, graph),
            "NaN": lambda: retriever.encode(rows * np.nan, graph),
            "0 rows": lambda: retriever.encode(rows[:0], graph),
            "No such file": lambda: retriever.encode("missing.npy", graph),
            "Pass one": lambda: retriever.encode(rows),
            "no object_visual": lambda: retriever.encode(rows, replace(graph, object_visual=None)),
            "comes from 'other'": lambda: retriever.encode(rows, replace(graph, source="other")),
            "cover the video": lambda: retriever.encode(rows[:10], graph),
            "would fit": lambda: retriever.encode(rows, graph, duration_s=200),
            "query is empty": lambda: retriever.find(video, " \n\u00a0"),
            "78 tokens": lambda: retriever.find(video, "door " * 76),
            "characters": lambda: retriever.find(video, "x" * 10**6),
            "top_k": lambda: retriever.find(video, QUERY, top_k=0),
            "list of sentences": lambda: retriever.find_many(video, QUERY),
            "same retriever": lambda: other.find(video, QUERY),
            "on the GPU": lambda: retriever.encode(host_device.OnDevice(rows), graph),
        }
        for message, call in calls.items():
            with pytest.raises(TbsgError, match=message):
                call()
        assert retriever.find(video, "door " * 75)
    with pytest.raises(TbsgError, match="closed"):
        retriever.find(video, QUERY)


@pytest.mark.skipif(CudaDevice.present(), reason="needs a machine with no GPU")
@pytest.mark.parametrize("name", ["cuda", "tensorrt"])
def test_a_backend_that_cannot_load_is_an_error(bundle, name):
    with pytest.raises(TbsgError, match=r"no usable NVIDIA GPU|TensorRT is not installed|cuda-bindings"):
        Retriever(bundle, name)


@pytest.mark.skipif(CudaDevice.present(), reason="needs a machine with no GPU")
def test_onnx_runtimes_quiet_fall_back_to_the_cpu_is_caught(bundle):
    from tbsg_runtime.backends.ort_cuda import cuda_session

    with pytest.raises(TbsgError, match="CUDA"):
        cuda_session(bundle / "onnx/query.fp32.onnx", host_device.HostDevice())


def test_default_precisions(bundle, monkeypatch):
    with Retriever(bundle, "cpu") as retriever:
        assert retriever.precision == "fp32"
    with pytest.raises(TbsgError, match="Export it with --int8"):
        Retriever(bundle, precision="int8")
    host_device.install(monkeypatch)
    with Retriever(bundle) as retriever:
        assert (retriever.backend, retriever.precision) == ("cuda", "fp16")


def test_a_backend_with_wrong_outputs_does_not_serve(bundle, monkeypatch, tmp_path):
    monkeypatch.setenv("TBSG_CACHE", str(tmp_path))
    host_device.install(monkeypatch)
    bind = host_device.QueuedExecutor.bind

    def wrong_in_one_bucket(self, bucket, tensors):
        launch = bind(self, bucket, tensors)
        return (lambda: None) if bucket == 3 and "rows" in tensors else launch

    monkeypatch.setattr(host_device.QueuedExecutor, "bind", wrong_in_one_bucket)
    with pytest.raises(TbsgError, match="does not reproduce"):
        Retriever(bundle, "cuda")
    with Retriever(bundle) as retriever:
        assert retriever.backend == "cpu"


def test_verification_happens_once_per_machine(bundle, monkeypatch, tmp_path):
    monkeypatch.setenv("TBSG_CACHE", str(tmp_path))
    calls, run = [], CpuBackend.run
    monkeypatch.setattr(CpuBackend, "run", lambda *arguments: calls.append(1) or run(*arguments))
    Retriever(bundle, "cpu").close()
    first = len(calls)
    Retriever(bundle, "cpu").close()
    assert len(calls) == first > 0


@pytest.mark.parametrize("damage", ["truncate", "flip", "delete", "manifest", "escape", "garbage", "newer"])
def test_a_damaged_bundle_is_refused(bundle, tmp_path, damage):
    from tbsg_runtime.bundles.bundle import Manifest

    folder = shutil.copytree(bundle, tmp_path / "moved")
    Retriever(folder, "cpu").close()
    graph, manifest = folder / "onnx/video.fp32.onnx", folder / "manifest.json"
    content, about = graph.read_bytes(), json.loads(manifest.read_text())
    escaping = Manifest.model_validate(about | {"files": about["files"] | {"../moved/config.json": ""}}).sealed()
    {
        "truncate": lambda: graph.write_bytes(content[:-100]),
        "flip": lambda: graph.write_bytes(content[:9000] + bytes([content[9000] ^ 1]) + content[9001:]),
        "delete": (folder / "model.safetensors").unlink,
        "manifest": lambda: manifest.write_text(manifest.read_text().replace('"step_s": 1.0', '"step_s": 2.0')),
        "escape": lambda: manifest.write_text(escaping.model_dump_json()),
        "garbage": lambda: manifest.write_text("[1"),
        "newer": lambda: manifest.write_text(json.dumps(about | {"format_version": 99})),
    }[damage]()
    with pytest.raises(TbsgError, match={"garbage": "cannot be read", "newer": "Upgrade"}.get(damage, "is damaged")):
        Retriever(folder, "cpu")


@pytest.mark.parametrize("is_only_gpu", [True, False])
def test_the_gpu_path_captures_only_while_warming_and_frees_what_it_takes(bundle, data, monkeypatch, is_only_gpu):
    host_device.install(monkeypatch)
    monkeypatch.setattr(host_device.HostDevice, "is_only_one", is_only_gpu)
    with Retriever(bundle, "cuda") as retriever:
        retriever.warm()
        encode(retriever, data)  # Its labels stay on the device.
        device, captures = retriever.engine.device, retriever.engine.device.captures
        gc.collect()
        retriever.embed(["free what was collected"])
        used = retriever.engine.device_bytes(), retriever.engine.device_bytes()
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda name: retriever.find(encode(retriever, data, name), QUERY), data.videos))
        gc.collect()
        assert (retriever.engine.device_bytes(), retriever.engine.device_bytes())[1] == used[1]
        assert len(device.threads) == 1 + is_only_gpu and (threading.get_ident() in device.threads) == is_only_gpu
        retriever.warm()
        assert device.captures == captures


def test_a_query_on_the_latest_video_is_one_copy_each_way_and_one_wait(bundle, data, monkeypatch):
    host_device.install(monkeypatch)
    with Retriever(bundle, "cuda") as retriever:
        video, device = encode(retriever, data), retriever.engine.device
        retriever.find(video, QUERY)
        before, live = device.calls, set(device.live)
        retriever.find(video, "someone sits down")
        assert device.calls - before == 5 and set(device.live) == live  # with the text and query graphs


@pytest.mark.parametrize("staged_bytes", [0, 4096, 1 << 20])
@pytest.mark.parametrize("preset", ["fast", "paper"])
def test_no_call_leaves_anything_behind_for_a_later_one(bundles, preset, staged_bytes, monkeypatch):
    """Videos of all lengths are encoded, dropped and queried in any order, between calls that are full of NaN."""
    host_device.install(monkeypatch)
    monkeypatch.setattr(slots, "STAGED_BYTES", staged_bytes)
    rng = np.random.default_rng(staged_bytes)
    with Retriever(bundles(preset), "cuda", "fp32") as retriever, Retriever(bundles(preset), "cpu", "fp32") as oracle:
        text, videos = oracle.embed([f"door {'again ' * count}" for count in range(40)]), {}
        for step in range(30):
            case = parity.case(oracle.spec, rng.choice([1, 9, 20, 33, 48, 150]), step, *rng.choice([0, 3, 25], 2))
            if step % 5 == 0:
                visual = host_device.OnDevice(case.graph.object_visual * np.float16("nan"))
                spoilt = retriever.encode(
                    host_device.OnDevice(case.rows * np.nan), replace(case.graph, object_visual=visual)
                )
                with pytest.raises(TbsgError, match="not finite"):
                    retriever.find_many(spoilt, host_device.OnDevice(text * np.nan))
            videos[rng.integers(3)] = [each.encode(case.rows, case.graph) for each in (retriever, oracle)]
            for ours, theirs in (videos[key] for key in rng.choice(list(videos), 2)):
                queries = [QUERY] if rng.random() < 0.4 else text[: rng.choice([1, 3, 40])]
                for pair in zip(retriever.candidates(ours, queries), oracle.candidates(theirs, queries), strict=True):
                    assert_same(*(found[:, found[0, :, 2] > found[0, :, 1]] for found in pair))


def test_a_tensor_with_a_gradient_is_read(bundle, data):
    import torch

    with Retriever(bundle, "cpu") as retriever:
        video = retriever.encode(torch.tensor(data.read_rows("sample0"), requires_grad=True), data.graph("sample0"))
        assert retriever.find(video, QUERY) == retriever.find(encode(retriever, data), QUERY)


def check_device_arrays(retriever, data, to_device):
    rows, graph = data.read_rows("sample0"), data.graph("sample0")
    expected = retriever.find_many(retriever.encode(rows, graph), [QUERY])
    video = retriever.encode(to_device(rows), replace(graph, object_visual=to_device(graph.object_visual)))
    assert retriever.find_many(video, to_device(retriever.embed([QUERY]))) == expected
    assert retriever.find_many(retriever.encode(retriever.pin(rows), retriever.load_graph(graph)), [QUERY]) == expected
    with pytest.raises(TbsgError, match="Convert it to float32"):
        retriever.encode(to_device(rows.astype(np.float16)), graph)


def test_arrays_on_the_device_are_taken_by_pointer(bundle, data, monkeypatch):
    host_device.install(monkeypatch)
    with Retriever(bundle, "cuda") as retriever:
        check_device_arrays(retriever, data, host_device.OnDevice)
        assert EVERY_STREAM in retriever.engine.device.waited_for  # They name no stream.
        with pytest.raises(TbsgError, match="contiguous"):
            retriever.encode(host_device.OnDevice(np.zeros((64, 30), np.float32).T), data.graph("sample0"))


@needs_gpu
@pytest.mark.parametrize("library", ["torch", "cupy", "pycuda"])
def test_other_libraries_gpu_arrays(bundle, data, library):
    module = pytest.importorskip(library)
    if library == "pycuda":
        pytest.importorskip("pycuda.autoprimaryctx")
        to_device = pytest.importorskip("pycuda.gpuarray").to_gpu
    else:
        to_device = module.asarray if library == "cupy" else lambda array: module.from_numpy(array).cuda()
    with Retriever(bundle, "cuda") as retriever:
        check_device_arrays(retriever, data, to_device)
