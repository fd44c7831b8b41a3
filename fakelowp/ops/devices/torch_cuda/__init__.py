"""PyTorch's CUDA kernels."""
