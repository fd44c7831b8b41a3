"""The one kind of error that Caffe2's runtime reports."""

from fakelowp.errors import FakelowpError


class NetError(FakelowpError, RuntimeError):
    """A net or an operator is invalid, or cannot run on the blobs in the workspace."""
