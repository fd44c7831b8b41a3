import os

import pytest
import torch

from fakelowp.torch import compiled_graphs

from support.pytorch import Route

# A device cannot be unregistered, so test_device.py runs its tests in a process of their own.
ROUTES = os.environ.get("FAKELOWP_TEST_ROUTES", "emulate,compile").split(",")


def pytest_generate_tests(metafunc):
    """A test that takes `other_route` compares it with `emulate`."""
    left_out = {"route": None, "eager_route": "compile", "other_route": "emulate"}
    for argument in left_out.keys() & set(metafunc.fixturenames):
        names = [name for name in ROUTES if name != left_out[argument]]
        metafunc.parametrize(argument, list(map(Route, names)), ids=names)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.manual_seed(0)
    torch.compiler.reset()
    compiled_graphs(clear=True)


@pytest.fixture(autouse=True, scope="module")
def _one_thread():
    """These tensors are tiny, and idle threads spin."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
