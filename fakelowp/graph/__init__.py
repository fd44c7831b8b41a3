"""ONNX graphs: loading, partitioning, the Onnxifi node, backends and execution."""
