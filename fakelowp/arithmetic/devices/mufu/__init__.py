"""The coefficients of MUFU, NVIDIA's special-function unit, which are not part of the package."""
