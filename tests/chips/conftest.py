import pytest

from chips.compilers import CHIPS, INSTALLED


@pytest.fixture(params=CHIPS)
def chip(request):
    if request.param not in INSTALLED:
        pytest.skip(f"needs the compiler for the {request.param}, from the `chips` extra")
    return request.param
