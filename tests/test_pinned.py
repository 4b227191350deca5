"""Digests that every machine must reproduce. If one has to change, so does numerics.VERSION."""

import hashlib
import json
from pathlib import Path

import pytest

from samebits import SamplingParams, numerics
from tests.support import BACKEND, DENSE, GPT2, MOE, as_prompts, digests, greedy, load, random_ids
from tests.synthetic import synthetic_checkpoint

pytestmark = pytest.mark.skipif(BACKEND not in ("cpu", "portable"), reason="tensor cores have bits of their own")

PINNED = json.loads(Path(__file__).with_name("pinned.json").read_text())
SAMPLED = SamplingParams(seed=5, top_k=50, top_p=0.9, repetition_penalty=1.1, frequency_penalty=0.2, max_tokens=12)
REVISIONS = {
    MOE: "0da7a48b0276d500ce5922fd2b33944091fc6c09",
    DENSE: "12fd25f77366fa6b3b4b768ec3050bf629380bac",
    GPT2: "607a30d783dfa663caf39e06633721c8d4cfcd7e",
}


def small_model_result(name, dtype):
    llm = load(synthetic_checkpoint(PINNED["configs"][name], dtype))
    prompts = as_prompts(random_ids(1, 1), random_ids(2, 70), random_ids(3, 300))
    results = [*digests(llm, prompts, greedy(12)), *digests(llm, prompts, SAMPLED), llm.score(prompts)[2].tolist()]
    return [llm.fingerprint, hashlib.sha256(json.dumps(results).encode()).hexdigest()]


def real_model_result(model):
    llm, question = load(model, revision=REVISIONS[model]), "Why is the sky blue?"
    if model == GPT2:
        result = llm.generate(question, greedy(24), use_tqdm=False)
    else:  # Granite's template asks for the date
        result = llm.chat([{"role": "user", "content": question}], greedy(24), use_tqdm=False)
    return [llm.fingerprint, result[0].outputs[0].digest, result[0].outputs[0].text]


def test_the_pins_are_of_this_numerics_version():
    assert PINNED["numerics"] == numerics.VERSION


@pytest.mark.parametrize("case", PINNED["small"])
def test_small_models(case):
    assert small_model_result(*case.split()) == PINNED["small"][case]


@pytest.mark.slow
@pytest.mark.parametrize("model", REVISIONS)
def test_real_models(model):
    assert real_model_result(model) == PINNED["real"][model]
