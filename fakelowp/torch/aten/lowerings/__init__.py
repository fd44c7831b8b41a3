"""ATen operators that map onto ONNX operators, by family."""
