"""Damaged files either work or are refused with one of the documented errors.

The runs are seeded. For a longer one, pass `--fuzz 20000`.
"""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st


@pytest.fixture
def fuzz(request):
    """Runs the function that it decorates on hypothesis's `data`; a costly one less often."""

    def run(check, cost=1):
        examples = max(request.config.getoption("--fuzz") // cost, 1)
        settings(max_examples=examples)(given(st.data())(check))()

    return run
