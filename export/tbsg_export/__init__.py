"""Assembles bundles: PyTorch to ONNX, precisions, parity checks and TensorRT engines; and the eager baseline."""
