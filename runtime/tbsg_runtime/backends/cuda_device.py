"""The calls that we make to the CUDA runtime: one stream, its memory, copies and graph capture."""

import shutil
import weakref
from collections.abc import Callable
from typing import Any

from tbsg_runtime.base.console import log
from tbsg_runtime.base.errors import TbsgError, describe
from tbsg_runtime.core.arrays import EVERY_STREAM

OLDEST_FOR_CUDA_13 = (7, 5)
USE_CUDA_12 = "use the builds for CUDA 12: pip install 'onnxruntime-gpu[cuda,cudnn]<1.27' 'cuda-bindings<13'"
BINDINGS_REMEDY = (
    "Try: pip install cuda-bindings. To serve a bundle, install its requirements-gpu.txt in a new environment."
)


def _old_driver(driver: int) -> str:
    return f"Its driver is for CUDA {driver // 1000}, which is too old. Update the driver, or {USE_CUDA_12}"


class CudaDevice:
    """GPU 0 of those that CUDA_VISIBLE_DEVICES allows. Pointers and streams are plain integers."""

    kind = "cuda"  # ONNX Runtime's name for this memory

    @staticmethod
    def present() -> bool:
        try:
            from cuda.bindings import runtime

            (status, count), (_, driver) = runtime.cudaGetDeviceCount(), runtime.cudaDriverGetVersion()
        except (ImportError, RuntimeError, OSError) as error:
            if shutil.which("nvidia-smi"):
                log.warning("The GPU is not used: %s. %s", describe(error), BINDINGS_REMEDY)
            return False
        if driver and status == runtime.cudaError_t.cudaErrorInsufficientDriver:
            log.warning("The GPU is not used. %s", _old_driver(driver))
        elif driver and status not in (runtime.cudaError_t.cudaSuccess, runtime.cudaError_t.cudaErrorNoDevice):
            log.warning("The GPU is not used: CUDA reports %s. Check the driver with nvidia-smi.", status.name)
        return bool(count)

    def __init__(self) -> None:
        try:
            from cuda.bindings import driver, runtime
        except ImportError as error:
            raise TbsgError(f"CUDA needs NVIDIA's bindings. {BINDINGS_REMEDY}") from error
        self._cuda = runtime
        try:
            self._do("cudaSetDevice", 0)
        except (TbsgError, RuntimeError, OSError) as error:
            remedy = "Check that nvidia-smi lists one, and that CUDA_VISIBLE_DEVICES allows it."
            if "InsufficientDriver" in str(error) and (version := runtime.cudaDriverGetVersion()[1]):
                remedy = _old_driver(version)
            raise TbsgError(f"There is no usable NVIDIA GPU: {error} {remedy}") from error
        properties = self._do("cudaGetDeviceProperties", 0)
        name = properties.name.partition(b"\0")[0].decode()
        self.name = f"{name} (sm{properties.major}{properties.minor})"
        if (properties.major, properties.minor) < OLDEST_FOR_CUDA_13 and runtime.CUDART_VERSION >= 13000:
            raise TbsgError(f"CUDA 13 has no kernels for the {self.name}. To run on it, {USE_CUDA_12}")
        self.driver, self.is_only_one = self._do("cudaDriverGetVersion"), self._do("cudaGetDeviceCount") == 1
        self._free_at_start = self._do("cudaMemGetInfo")
        self._stream = self._do("cudaStreamCreateWithFlags", runtime.cudaStreamNonBlocking)
        self.stream = int(self._stream)
        weakref.finalize(self, runtime.cudaStreamDestroy, self._stream).atexit = False
        # By default the pool gives freed memory back at every synchronisation, and the next call pays to map it.
        pool = self._do("cudaDeviceGetDefaultMemPool", 0)
        threshold = runtime.cudaMemPoolAttr.cudaMemPoolAttrReleaseThreshold
        self._do("cudaMemPoolSetAttribute", pool, threshold, driver.cuuint64_t(256 << 20))

    def _do(self, function: str, *arguments: Any) -> Any:
        """Call the runtime, which returns a status and then its results. Gives the first result."""
        status, *results = getattr(self._cuda, function)(*arguments)
        if status != self._cuda.cudaError_t.cudaSuccess:
            raise TbsgError(f"{function} failed with {status.name}.")
        return results[0] if results else None

    def allocate(self, size: int) -> int:
        return int(self._do("cudaMallocAsync", size, self._stream))

    def free(self, pointer: int) -> None:
        self._do("cudaFreeAsync", pointer, self._stream)

    def allocate_pinned(self, size: int) -> int:
        return int(self._do("cudaHostAlloc", size, self._cuda.cudaHostAllocDefault))

    def free_pinned(self, pointer: int) -> None:
        self._do("cudaFreeHost", pointer)

    def copy(self, target: int, source: int, size: int) -> None:
        """Queue a copy. The runtime tells host from device by the addresses."""
        self._do("cudaMemcpyAsync", target, source, size, self._cuda.cudaMemcpyKind.cudaMemcpyDefault, self._stream)

    def zero(self, pointer: int, size: int) -> None:
        self._do("cudaMemsetAsync", pointer, 0, size, self._stream)

    def synchronise(self, stream: int | None = None) -> None:
        if stream == EVERY_STREAM:
            self._do("cudaDeviceSynchronize")
        else:
            self._do("cudaStreamSynchronize", self._stream if stream is None else stream)

    def capture(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        """Record what `enqueue` puts on the stream as a CUDA graph, and return a function that replays it."""
        enqueue()  # Libraries allocate and choose kernels on their first run, which cannot be captured.
        self.synchronise()
        mode = self._cuda.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal
        self._do("cudaStreamBeginCapture", self._stream, mode)
        try:
            enqueue()
        except BaseException:
            self._cuda.cudaStreamEndCapture(self._stream)  # It fails too, and would hide the cause.
            raise
        graph = self._do("cudaStreamEndCapture", self._stream)
        executable = self._do("cudaGraphInstantiate", graph, 0)
        self._do("cudaGraphDestroy", graph)

        def replay() -> None:
            self._do("cudaGraphLaunch", executable, self._stream)

        weakref.finalize(replay, self._cuda.cudaGraphExecDestroy, executable).atexit = False
        return replay

    def used_bytes(self) -> int:
        return int(self._free_at_start - self._do("cudaMemGetInfo"))
