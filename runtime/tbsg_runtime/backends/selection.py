"""Which backend and precision to try, and how to open each."""

from typing import Literal, get_args

from tbsg_runtime.backends.base import Backend, Form, Precision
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


def _backends(backend: str) -> list[str]:
    if backend not in get_args(BackendName):
        raise TbsgError(f"There is no backend '{backend}'. Choose from {', '.join(get_args(BackendName))}.")
    if backend != "auto":
        return [backend]
    gpu_names = ["tensorrt", "cuda"] if installed_library() else ["cuda"]
    return [*gpu_names, "cpu"] if CudaDevice.present() else ["cpu"]


def forms(backend: str, precision: str | None) -> list[Form]:
    """What a bundle that is made on demand should hold, in the order to try: each backend's fastest, then FP32."""
    if precision not in (None, "auto", *get_args(Precision)):
        raise TbsgError(f"There is no precision '{precision}'. Choose from {', '.join(get_args(Precision))}.")
    names, asked = _backends(backend), [each for each in get_args(Precision) if each == precision]
    fastest = [(name, asked[0] if asked else FASTEST_FIRST[name][0]) for name in names]
    found: list[Form] = ["int8-cpu" if pair == ("cpu", "int8") else pair[1] for pair in fastest]
    return list(dict.fromkeys(found if asked else [*found, "fp32"]))


def choices(bundle: Bundle, backend: str, precision: str | None) -> list[tuple[str, Precision]]:
    """The pairs that the user's request allows, fastest first."""
    exported, names = bundle.precisions, _backends(backend)
    asked = tuple(name for name in exported if name == precision)
    if precision not in (None, "auto", *exported):
        remedy = {"fp32": " Export it without --only."}.get(precision or "", f" Export it with --{precision}.")
        remedy *= precision in get_args(Precision)
        raise TbsgError(f"The bundle {bundle.folder} has {', '.join(exported)}, not {precision}.{remedy}")
    pairs = [(name, each) for name in names for each in asked or FASTEST_FIRST[name] if each in exported]
    pairs = [(name, each) for name, each in pairs if name == "cpu" or bundle.is_portable(each)]
    if not pairs:
        raise TbsgError(f"The bundle {bundle.folder} has no form that {names[0]} uses. Export it again.")
    return pairs


def open_backend(bundle: Bundle, name: str, precision: Precision, threads: int | None) -> Backend:
    if name == "cpu":
        return CpuBackend(bundle, precision, threads)
    if name == "tensorrt":
        import_library()

    def load(graph: str, device: CudaDevice) -> Executor:
        if name == "cuda":
            return OrtExecutor(cuda_session(bundle.cuda_graph_file(graph, precision), device), device)
        return TensorRtExecutor(find_or_build(bundle, graph, precision, device.name), device)

    return BucketedBackend(name, precision, bundle.graphs, CudaDevice, load)
