"""Ways to run a bundle's graphs: ONNX Runtime on a CPU or CUDA, and TensorRT."""
