"""Golden files: a graph, its profile, inputs and outputs, which replay on any backend."""

from fakelowp.testing.golden.container import GoldenFileError
from fakelowp.testing.golden.record import Golden, Replay

__all__ = ["Golden", "GoldenFileError", "Replay"]
