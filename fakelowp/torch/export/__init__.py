"""PyTorch's modules, scripts and exported programs as ONNX models."""
