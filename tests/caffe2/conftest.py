import pytest

from fakelowp.caffe2._engine.flags import FLAGS
from fakelowp.caffe2.python import workspace


@pytest.fixture(autouse=True)
def _fresh_process_state():
    flags = dict(FLAGS)
    workspace.SwitchWorkspace("default")
    workspace.ResetWorkspace()
    yield
    FLAGS.update(flags)


@pytest.fixture(params=["", "NATIVE"], ids=["reference", "native"])
def engine(request):
    return request.param
