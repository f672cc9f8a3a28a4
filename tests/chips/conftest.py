import pytest

import chips
from chips.compilers import CHIPS


@pytest.fixture(autouse=True)
def _needs_the_compilers():
    if not chips.INSTALLED:
        pytest.skip("needs the `chips` extra")


@pytest.fixture(params=CHIPS)
def chip(request):
    return request.param
