import pytest

from spola import _core


@pytest.fixture(params=[*_core.units(), "torch"])
def unit(request, monkeypatch):
    """Each instruction set that this CPU has, and torch's products, as AMX and Arm take them."""
    monkeypatch.setenv("SPOLA_CPU_PRODUCTS", request.param)
    return request.param
