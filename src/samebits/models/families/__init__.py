"""One module for each family, with a FAMILY in it. They are found by listing this package."""

import importlib
import pkgutil
from functools import cache

from samebits.models.family import Family


@cache
def families() -> dict[str, Family]:
    modules = (importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__))
    return {module.FAMILY.model_type: module.FAMILY for module in modules}
