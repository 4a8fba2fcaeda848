"""ONNX Runtime on CUDA: one session per graph, bound to our buffers, with a CUDA graph per bucket."""

from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from io import StringIO
from itertools import count
from pathlib import Path

import onnxruntime

from tbsg_runtime.backends.cpu import ERRORS_ONLY, failure
from tbsg_runtime.backends.cuda_device import USE_CUDA_12, CudaDevice
from tbsg_runtime.base.errors import TbsgError, describe
from tbsg_runtime.core.arrays import DeviceArray

PROVIDER = "CUDAExecutionProvider"
REMEDY = (
    f"It needs cuBLAS and cuDNN: pip install 'onnxruntime-gpu[cuda,cudnn]'. With a driver older than 580, {USE_CUDA_12}"
)


def cuda_session(path: Path, device: CudaDevice) -> onnxruntime.InferenceSession:
    """It captures CUDA graphs on the device's stream."""
    if PROVIDER not in onnxruntime.get_available_providers():
        raise TbsgError("This onnxruntime has no CUDA provider. Uninstall it, then: pip install onnxruntime-gpu")
    options = onnxruntime.SessionOptions()
    options.log_severity_level = ERRORS_ONLY
    options.intra_op_num_threads = 1
    options.enable_mem_pattern = False  # It would allocate one more block for every bucket.
    # Keeps weights out of the arena, which would round each session's memory up.
    options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
    settings = {
        "enable_cuda_graph": "1",
        "user_compute_stream": str(device.stream),
        "use_tf32": "0",
        "cudnn_conv_algo_search": "HEURISTIC",
        "arena_extend_strategy": "kSameAsRequested",
    }
    try:
        with redirect_stdout(StringIO()):  # Both calls print advice to stdout, which holds our results.
            onnxruntime.preload_dlls()
            session = onnxruntime.InferenceSession(path, options, providers=[(PROVIDER, settings)], enable_fallback=0)
    except Exception as error:
        raise TbsgError(f"ONNX Runtime cannot load {path.name} on CUDA: {describe(error)}. {REMEDY}") from error
    if PROVIDER not in session.get_providers():  # It falls back to the CPU with only a log line.
        raise TbsgError(f"ONNX Runtime could not start its CUDA provider. {REMEDY}")
    session.disable_fallback()
    return session


class OrtExecutor:
    library = f"onnxruntime {onnxruntime.__version__}"

    def __init__(self, session: onnxruntime.InferenceSession, device: CudaDevice) -> None:
        self._session, self._device, self._ids = session, device, count(1)

    def bind(self, bucket: int, tensors: Mapping[str, DeviceArray]) -> Callable[[], None]:
        binding = self._session.io_binding()
        inputs = {node.name for node in self._session.get_inputs()}
        for name, array in tensors.items():
            attach = binding.bind_input if name in inputs else binding.bind_output
            attach(name, self._device.kind, 0, array.dtype.type, array.shape, array.pointer)
        options = onnxruntime.RunOptions()
        options.add_run_config_entry("gpu_graph_id", str(next(self._ids)))
        options.add_run_config_entry("disable_synchronize_execution_providers", "1")

        def launch() -> None:
            try:
                self._session.run_with_iobinding(binding, options)
            except Exception as error:
                raise failure(error) from error

        launch()  # The first run under a new id warms up and captures.
        return launch

    def close(self) -> None:
        del self._session
