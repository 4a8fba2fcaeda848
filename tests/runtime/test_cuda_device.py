"""With no driver the real bindings still check each call's arguments, and then return an error status."""

import pytest

from tbsg_runtime.backends.cuda_device import CudaDevice

bindings = pytest.importorskip("cuda.bindings.runtime")


@pytest.mark.skipif(CudaDevice.present(), reason="on a GPU, the backend tests make these calls for real")
def test_the_installed_bindings_accept_every_call(monkeypatch):
    results = {
        "cudaGetDeviceProperties": bindings.cudaDeviceProp(),
        "cudaStreamCreateWithFlags": bindings.cudaStream_t(5),
        "cudaDeviceGetDefaultMemPool": bindings.cudaMemPool_t(6),
        "cudaStreamEndCapture": bindings.cudaGraph_t(7),
        "cudaGraphInstantiate": bindings.cudaGraphExec_t(8),
    }
    called = []

    def do(_, function, *arguments):
        assert isinstance(getattr(bindings, function)(*arguments)[0], bindings.cudaError_t)
        called.append(function)
        return results.get(function, 4096)

    monkeypatch.setattr(CudaDevice, "_do", do)
    device = CudaDevice()
    device.free(device.allocate(16))
    device.free_pinned(device.allocate_pinned(16))
    device.copy(4096, 8192, 16)
    device.zero(4096, 16)
    device.synchronise(1)
    assert (device.stream, device.used_bytes()) == (5, 0)
    called.clear()
    device.capture(lambda: called.append("work"))()
    assert called == [
        *["work", "cudaStreamSynchronize", "cudaStreamBeginCapture", "work", "cudaStreamEndCapture"],
        *["cudaGraphInstantiate", "cudaGraphDestroy", "cudaGraphLaunch"],
    ]
