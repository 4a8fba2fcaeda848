"""With no driver the real bindings still check each call's arguments, and then return an error status."""

import pytest

from tbsg import TbsgError
from tbsg_runtime.backends.cuda_device import CudaDevice
from tbsg_runtime.core.arrays import EVERY_STREAM

bindings = pytest.importorskip("cuda.bindings.runtime")


@pytest.mark.skipif(CudaDevice.present(), reason="on a GPU, the backend tests make these calls for real")
def test_the_installed_bindings_accept_every_call(monkeypatch):
    properties = bindings.cudaDeviceProp()
    properties.major = 9
    results = {
        "cudaGetDeviceProperties": properties,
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
    device.synchronise(EVERY_STREAM)
    assert called[-2:] == ["cudaStreamSynchronize", "cudaDeviceSynchronize"]
    assert (device.stream, device.used_bytes()) == (5, 0)
    called.clear()
    device.capture(lambda: called.append("work"))()
    assert called == [
        *["work", "cudaStreamSynchronize", "cudaStreamBeginCapture", "work", "cudaStreamEndCapture"],
        *["cudaGraphInstantiate", "cudaGraphDestroy", "cudaGraphLaunch"],
    ]
    properties.major = 6
    if bindings.CUDART_VERSION >= 13000:
        with pytest.raises(TbsgError, match=r"no kernels for the .*sm60.*cuda-bindings<13"):
            CudaDevice()


def test_an_old_driver_is_named_with_its_remedy(monkeypatch, caplog):
    too_old = bindings.cudaError_t.cudaErrorInsufficientDriver
    monkeypatch.setattr(bindings, "cudaDriverGetVersion", lambda: (bindings.cudaError_t.cudaSuccess, 12040))
    monkeypatch.setattr(bindings, "cudaGetDeviceCount", lambda: (too_old, None))
    monkeypatch.setattr(bindings, "cudaSetDevice", lambda _: (too_old,))
    assert not CudaDevice.present() and "Update the driver" in caplog.text
    with pytest.raises(TbsgError, match=r"driver is for CUDA 12.*pip install"):
        CudaDevice()
