import numpy as np
import pytest


@pytest.fixture(autouse=True, scope="package")
def _quiet_reference():
    """The reference computes values that it then masks."""
    with np.errstate(all="ignore"):
        yield
