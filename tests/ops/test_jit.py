import numba
import pytest

from samebits.errors import ResourceError
from samebits.ops.cpu.jit import Native


def test_without_a_folder_for_compiled_code_the_error_names_the_remedy(monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_LOCATOR_CLASSES", "UserProvidedCacheLocator")
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    with pytest.raises(ResourceError, match="set NUMBA_CACHE_DIR"):
        Native(lambda value: value)(1)
