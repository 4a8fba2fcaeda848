"""TensorRT: one engine per graph, and one context and CUDA graph per bucket. This file has not run on a GPU."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from tbsg_runtime.backends.cuda_device import CudaDevice
from tbsg_runtime.backends.engines import import_library, recording_logger
from tbsg_runtime.base.errors import TbsgError
from tbsg_runtime.core.arrays import DeviceArray
from tbsg_runtime.io.storage import cache_folder, digest, write_bytes


class TensorRtExecutor:
    def __init__(self, engine_file: Path, device: CudaDevice) -> None:
        trt = self._trt = import_library()
        self._device, self.library = device, f"{trt.__name__} {trt.__version__}"
        logger, self._messages = recording_logger(trt)
        self._messages.clear()
        try:
            self._runtime = trt.Runtime(logger)  # It must outlive its engine, and the engine its contexts.
        except (TypeError, RuntimeError) as error:  # The bindings raise TypeError where C++ gives a null pointer.
            raise self._failure("start") from error
        self._engine = self._runtime.deserialize_cuda_engine(engine_file.read_bytes())
        self._require(self._engine is not None, f"load {engine_file}")
        # Buckets run one at a time, so their contexts share one workspace.
        self._workspace_bytes = self._engine.device_memory_size_v2
        self._workspace = device.allocate(max(1, self._workspace_bytes))
        self._contexts: list[object] = []
        self._settings, self._kernels = trt.ExecutionContextAllocationStrategy.USER_MANAGED, None
        if trt.__name__ == "tensorrt_rtx":  # It compiles kernels for each context, unless its cache has them.
            strategy, self._settings = self._settings, self._engine.create_runtime_config()
            self._settings.set_execution_context_allocation_strategy(strategy)
            self._kernels = self._settings.create_runtime_cache()
            self._kernels_file = cache_folder() / "kernels" / digest([str(engine_file.resolve()), device.name])
            with suppress(OSError):
                self._kernels.deserialize(self._kernels_file.read_bytes())  # It ignores one that does not fit.
            self._settings.set_runtime_cache(self._kernels)

    def _failure(self, action: str) -> TbsgError:
        return TbsgError(f"TensorRT could not {action}: {'; '.join(list(self._messages)[-3:]) or 'it gave no reason'}")

    def _require(self, succeeded: bool, action: str) -> None:
        if not succeeded:
            raise self._failure(action)

    def bind(self, bucket: int, tensors: Mapping[str, DeviceArray]) -> Callable[[], None]:
        trt, stream = self._trt, self._device.stream
        context = self._engine.create_execution_context(self._settings)
        self._require(context is not None, "create a context")
        self._contexts.append(context)  # The captured graph uses the context's memory.
        self._require(context.set_optimization_profile_async(bucket, stream), "select a bucket's profile")
        context.set_device_memory(self._workspace, self._workspace_bytes)
        for name, array in tensors.items():
            if self._engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT:
                self._require(context.set_input_shape(name, array.shape), f"take {name} at {array.shape}")
            self._require(context.set_tensor_address(name, array.pointer), f"bind {name}")

        def enqueue() -> None:
            self._require(context.execute_async_v3(stream), "run")

        if self._kernels is None:
            return self._device.capture(enqueue)
        launch = self._device.capture(enqueue) if context.is_stream_capturable(stream) else enqueue
        with suppress(OSError):
            write_bytes(self._kernels_file, bytes(self._kernels.serialize()))
        return launch

    def close(self) -> None:
        self._device.synchronise()  # A context must not be destroyed while it runs.
        self._contexts.clear()
        del self._settings, self._kernels, self._engine, self._runtime
        self._device.free(self._workspace)
