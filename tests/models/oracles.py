"""What `transformers` says, at batch size 1."""

import numpy as np

from samebits.models.families import families
from samebits.models.family import transformers_config
from tests.support import TINY, oracle_scores, tiny_config, tiny_oracle

# The tiny configs whose families are classes of transformers, and the first of each such family.
HUB_TINY = [name for name in TINY if families()[name.split("-")[0]].config is transformers_config]
FIRST_HUB_TINY = [name for name in HUB_TINY if name.split("-", 1)[1] == next(iter(families()[name.split("-")[0]].tiny))]


def expected_scores(name, ids, **changes):
    """transformers puts a whole text under one set of LongRoPE factors, so each side of the switch has its own pass."""
    config, oracle = tiny_config(name, **changes), tiny_oracle(name, **changes)
    scaling = config.get("rope_scaling") or {}
    if "long_factor" not in scaling:
        return oracle_scores(oracle, ids)
    switch = oracle.config.rope_parameters["original_max_position_embeddings"]
    short = oracle_scores(oracle, ids[: switch + 1])
    if config["model_type"] == "phimoe":  # transformers never takes this family's long factors, so it is handed them
        oracle = tiny_oracle(name, **{**changes, "rope_scaling": {**scaling, "short_factor": scaling["long_factor"]}})
    return np.concatenate([short, oracle_scores(oracle, ids)[switch:]])
