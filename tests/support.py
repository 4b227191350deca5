"""Small random models, and comparisons of bits."""

import atexit
import json
import os
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

from samebits import LLM, SamplingParams
from samebits.models.families import families

MOE = "ibm-granite/granite-3.1-1b-a400m-instruct"
DENSE = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
ROOT = Path(__file__).parent.parent

# The back end under test: cpu, cuda, portable (a GPU with the CPU's bits) or interpreter (Triton's, without a GPU).
BACKEND = os.environ.get("SAMEBITS_TEST_BACKEND", "cpu")
DEVICE = {
    "cpu": {"device": "cpu"},
    "cuda": {"device": "cuda", "gpu_memory_utilization": 0.99, "kv_cache_tokens": 32768},
    "portable": {"device": "cuda", "numerics": "portable", "gpu_memory_utilization": 0.99, "kv_cache_tokens": 32768},
    "interpreter": {"device": "cuda", "kv_cache_tokens": 2048},
}[BACKEND]

TINY = [f"{name}-{variant}" for name, family in families().items() for variant in family.tiny]


def load(model, **options):
    return LLM(model, **{**DEVICE, **options})


def tiny_config(name, **changes):
    """The config.json of one of TINY."""
    model_type, variant = name.split("-", 1)
    no_end = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
    return {"model_type": model_type, **no_end, **families()[model_type].tiny[variant], **changes}


def tiny_oracle(name, seed=0, **changes):
    """A float32 `transformers` model whose attention and routing are sharp enough to show a small mistake."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    if name.startswith("fairseq-"):  # transformers has no such family
        from tests.fairseq.oracle import Oracle

        return Oracle(tiny_config(name, **changes), seed)
    config = AutoConfig.for_model(**json.loads(json.dumps(tiny_config(name, **changes))))
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager", dtype=torch.float32).eval()
    generator = torch.Generator().manual_seed(seed)
    for key, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        if weight.ndim == 1 or "norm" in key:
            weight.data = 0.2 * noise + (not key.endswith("bias"))
        else:
            weight.data = noise * 1.6 / weight.shape[-1] ** 0.5
    return model


def save(model, dtype="float32", **options):
    """Convert a `transformers` model and save it to a folder that lasts as long as this process."""
    import torch

    folder = Path(tempfile.mkdtemp(prefix="samebits-test-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    model.to(getattr(torch, dtype)).save_pretrained(folder, **options)
    return folder


@cache
def tiny_folder(name, dtype="float32"):
    """Shared between tests: copy it before changing it."""
    return save(tiny_oracle(name), dtype)


def oracle_scores(model, ids):
    """What `LLM.score` should give, from `transformers` at batch size 1."""
    import torch

    with torch.no_grad():
        logprobs = model(torch.tensor([ids[:-1]])).logits[0].float().log_softmax(-1)
    return logprobs[torch.arange(len(ids) - 1), torch.tensor(ids[1:])].numpy()


def random_ids(seed, length, vocab_size=200):
    return (np.random.PCG64(seed).random_raw(length) % vocab_size).tolist()  # the raw stream never changes


def as_prompts(*id_lists):
    return [{"prompt_token_ids": ids} for ids in id_lists]


def greedy(max_tokens, **options):
    return SamplingParams(temperature=0, max_tokens=max_tokens, **options)


def digests(llm, prompts, params):
    return [output.digest for result in llm.generate(prompts, params, use_tqdm=False) for output in result.outputs]


def assert_same_bits(actual, expected):
    """NaNs match whatever their payload."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape) and actual.dtype.itemsize == 4
    different = (actual.view(np.int32) != expected.view(np.int32)) & ~((actual != actual) & (expected != expected))
    assert not different.any(), (
        f"{different.sum()} of {different.size} values differ, first at {np.argwhere(different)[0]}: "
        f"{actual[different][0]!r} is not {expected[different][0]!r}"
    )


def run_python(*arguments, **environment):
    return subprocess.run(
        [sys.executable, *map(str, arguments)], cwd=ROOT, env=os.environ | environment, capture_output=True, text=True
    )
