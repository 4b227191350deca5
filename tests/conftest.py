import os

import pytest
from hypothesis import HealthCheck, Phase, settings

os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
if os.environ.get("SAMEBITS_TEST_BACKEND") == "interpreter":
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:  # torch's threads would fight the other workers'
    os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    # On a GPU each new shape is a compilation, too slow to shrink with.
    phases=[Phase.explicit, Phase.generate] if "SAMEBITS_TEST_BACKEND" in os.environ else list(Phase),
    max_examples=int(os.environ.get("SAMEBITS_TEST_EXAMPLES", "40")),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.support", "tests.ops.harness")
