"""Saves what DeepSpeed's own gate and layer give. It runs apart: other libraries import DeepSpeed if they can."""

import json
import sys
from pathlib import Path

import torch
from deepspeed.moe.layer import MoE
from deepspeed.moe.sharded_moe import top1gating, top2gating

from tests.vision.oracles import MoeLlava, picture


def layer(width, expert, experts, k):
    options = {"eval_capacity_factor": 4.0, "min_capacity": 0, "use_rts": False, "top2_2nd_expert_sampling": False}
    moe = MoE(width, expert, num_experts=experts, k=k, **options)
    moe.register_forward_hook(lambda _, __, output: output[0])
    return moe


def table(gating):
    return gating[1].sum(2).tolist()


def model(k, ids):
    oracle = MoeLlava("phi", k=k, moe=layer)
    return {
        "tensors": {n: t.tolist() for n, t in oracle.tensors().items()},
        "logprobs": oracle.logprobs(ids, [picture(0)]).tolist(),
    }


if __name__ == "__main__":
    path = Path(sys.argv[1])
    job = json.loads(path.read_text())
    logits = torch.tensor(job["logits"])
    torch.manual_seed(0)
    results = {
        "top1": table(top1gating(logits.clone(), 4.0, 0, use_rts=False)),
        "top2": table(top2gating(logits.clone(), 2.0, 0, top2_2nd_expert_sampling=False)),
        "dropping": table(top2gating(logits.clone(), 0.5, 0, top2_2nd_expert_sampling=False)),
        "sampled": [table(top2gating(logits.clone(), 2.0, 0)) for _ in range(job["draws"])],
        "models": [model(k, job["ids"]) for k in (1, 2)],
    }
    path.write_text(json.dumps(results))
