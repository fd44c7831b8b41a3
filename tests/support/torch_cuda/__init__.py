"""Cases and oracles for the `torch-a100` and `torch-h100` profiles."""
