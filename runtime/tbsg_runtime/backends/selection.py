"""Which backend and precision to try, and how to open each."""

from typing import Literal, get_args

from tbsg_runtime.backends.base import Backend, Precision
from tbsg_runtime.backends.bucketed import BucketedBackend, Executor
from tbsg_runtime.backends.cpu import CpuBackend
from tbsg_runtime.backends.cuda_device import CudaDevice
from tbsg_runtime.backends.engines import find_or_build, import_library, installed_library
from tbsg_runtime.backends.ort_cuda import OrtExecutor, cuda_session
from tbsg_runtime.backends.tensorrt import TensorRtExecutor
from tbsg_runtime.base.errors import TbsgError
from tbsg_runtime.bundles.bundle import Bundle

BackendName = Literal["auto", "cpu", "cuda", "tensorrt"]

# A CPU runs FP16 as FP32 plus casts, and ONNX Runtime on CUDA does the same with INT8.
FASTEST_FIRST: dict[str, tuple[Precision, ...]] = {
    "tensorrt": ("fp16", "fp32"),
    "cuda": ("fp16", "fp32"),
    "cpu": ("int8", "fp32"),
}


def choices(bundle: Bundle, backend: str, precision: str | None) -> list[tuple[str, Precision]]:
    """The pairs that the user's request allows, fastest first."""
    exported = bundle.manifest.tolerances
    if backend not in get_args(BackendName):
        raise TbsgError(f"There is no backend '{backend}'. Choose from {', '.join(get_args(BackendName))}.")
    if precision not in (None, "auto", *exported):
        remedy = f" Export it with --{precision}." if precision in get_args(Precision) else ""
        raise TbsgError(f"The bundle {bundle.folder} has {', '.join(exported)}, not {precision}.{remedy}")
    names = [backend]
    if backend == "auto":
        gpu_names = ["tensorrt", "cuda"] if installed_library() else ["cuda"]
        names = [*gpu_names, "cpu"] if CudaDevice.present() else ["cpu"]
    asked = tuple(name for name in exported if name == precision)
    return [(name, each) for name in names for each in asked or FASTEST_FIRST[name] if each in exported]


def open_backend(bundle: Bundle, name: str, precision: Precision, threads: int | None) -> Backend:
    if name == "cpu":
        return CpuBackend(bundle, precision, threads)
    if name == "tensorrt":
        import_library()

    def load(graph: str, device: CudaDevice) -> Executor:
        if name == "cuda":
            return OrtExecutor(cuda_session(bundle.graph_file(graph, precision), device), device)
        return TensorRtExecutor(find_or_build(bundle, graph, precision, device.name), device)

    return BucketedBackend(name, precision, bundle.manifest.graphs, CudaDevice, load)
