import gc

import hypothesis
import numpy as np
import pytest

import fakelowp as fl
from fakelowp import _native
from fakelowp.caffe2._engine.flags import FLAGS
from fakelowp.caffe2.python import workspace
from fakelowp.cli import main

from support.mufu import _no_users_table, _synthetic_file, mufu_cache, real_mufu, synthetic_mufu  # noqa: F401

hypothesis.settings.register_profile(
    "fakelowp",
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("fakelowp")


ALLOCATIONS_PER_COLLECTION = 50_000
OPT_IN = {"download": "downloads a model", "huge": "needs 12 GB of memory"}


def pytest_addoption(parser):
    for marker, reason in OPT_IN.items():
        parser.addoption(f"--{marker}", action="store_true", help=f"also run what {reason}")
    parser.addoption("--fuzz", type=int, default=150, help="examples per fuzz test")


def pytest_configure():
    gc.set_threshold(ALLOCATIONS_PER_COLLECTION)


def pytest_collection_finish():
    # Looking for cycles among the imported libraries, again and again, is slow.
    gc.freeze()


def pytest_runtest_setup(item):
    for marker, reason in OPT_IN.items():
        if item.get_closest_marker(marker) and not item.config.getoption(marker):
            pytest.skip(f"{reason}; pass --{marker}")


@pytest.fixture(autouse=True)
def _fresh_caffe2_state():
    flags = dict(FLAGS)
    workspace.SwitchWorkspace("default")
    workspace.ResetWorkspace()
    yield
    FLAGS.update(flags)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=["native", "reference"])
def backend(request):
    return request.param


@pytest.fixture(params=_native.instruction_sets())
def isa(request):
    before = _native.instruction_set()
    _native.set_instruction_set(request.param)
    yield request.param
    _native.set_instruction_set(before)


@pytest.fixture
def threads():
    before = fl.get_num_threads()
    yield fl.set_num_threads
    fl.set_num_threads(before)


@pytest.fixture
def cli(capsys):
    """Runs a command line, and returns its exit status, output and errors."""

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def minilm():
    from huggingface_hub import hf_hub_download

    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
