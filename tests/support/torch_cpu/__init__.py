"""Programs to run under `torch-cpu` and in PyTorch itself."""
