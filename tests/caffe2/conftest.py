import pytest


@pytest.fixture(params=["", "NATIVE"], ids=["reference", "native"])
def engine(request):
    return request.param
