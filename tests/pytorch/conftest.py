import pytest
import torch

from fakelowp.torch import compiled_graphs


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.manual_seed(0)
    torch.compiler.reset()
    compiled_graphs(clear=True)
