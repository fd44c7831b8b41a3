"""Operators that ONNX lacks, in the domain ai.fakelowp."""
