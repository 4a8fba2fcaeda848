"""TensorRT: one engine per graph, and one context and CUDA graph per bucket. This file has not run on a GPU."""

from collections.abc import Callable, Mapping
from pathlib import Path

from tbsg_runtime.backends.cuda_device import CudaDevice
from tbsg_runtime.backends.engines import import_library, recording_logger
from tbsg_runtime.base.errors import TbsgError
from tbsg_runtime.core.arrays import DeviceArray


class TensorRtExecutor:
    def __init__(self, engine_file: Path, device: CudaDevice) -> None:
        self._trt, self._device = import_library(), device
        self.library = f"{self._trt.__name__} {self._trt.__version__}"
        logger, self._messages = recording_logger(self._trt)
        self._messages.clear()
        try:
            self._runtime = self._trt.Runtime(logger)  # It must outlive its engine, and the engine its contexts.
        except (TypeError, RuntimeError) as error:  # The bindings raise TypeError where C++ gives a null pointer.
            raise self._failure("start") from error
        self._engine = self._runtime.deserialize_cuda_engine(engine_file.read_bytes())
        self._require(self._engine is not None, f"load {engine_file}")
        # Buckets run one at a time, so their contexts share one workspace.
        self._workspace_bytes = self._engine.device_memory_size_v2
        self._workspace = device.allocate(max(1, self._workspace_bytes))
        self._contexts: list[object] = []

    def _failure(self, action: str) -> TbsgError:
        return TbsgError(f"TensorRT could not {action}: {'; '.join(list(self._messages)[-3:]) or 'it gave no reason'}")

    def _require(self, succeeded: bool, action: str) -> None:
        if not succeeded:
            raise self._failure(action)

    def bind(self, bucket: int, tensors: Mapping[str, DeviceArray]) -> Callable[[], None]:
        trt, stream = self._trt, self._device.stream
        context = self._engine.create_execution_context(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        self._require(context is not None, "create a context")
        self._contexts.append(context)  # The captured graph uses the context's memory.
        self._require(context.set_optimization_profile_async(bucket, stream), "select a bucket's profile")
        context.set_device_memory(self._workspace, self._workspace_bytes)
        for name, array in tensors.items():
            if self._engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT:
                self._require(context.set_input_shape(name, array.shape), f"take {name} at {array.shape}")
            self._require(context.set_tensor_address(name, array.pointer), f"bind {name}")
        return self._device.capture(lambda: self._require(context.execute_async_v3(stream), "run"))

    def close(self) -> None:
        self._device.synchronise()  # A context must not be destroyed while it runs.
        self._contexts.clear()
        del self._engine, self._runtime
        self._device.free(self._workspace)
