"""How near a real model's logprobs are to those of `transformers` in float32.

python -m benchmarks.agreement microsoft/phi-1_5
"""

import argparse

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from samebits import LLM
from tests.support import ROOT, as_prompts, oracle_scores


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=256)
    options = parser.parse_args()

    llm = LLM(options.model, device="cpu")
    ids = llm.tokenizer.encode((ROOT / "LICENSE").read_text(), add_special_tokens=True)[: options.tokens]
    scores, dtype = llm.score(as_prompts(ids))[0], llm.model.dtype
    del llm
    expected = oracle_scores(AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32), ids)
    errors = np.abs(scores - expected)
    print(f"{len(errors)} logprobs in {dtype}: mean error {errors.mean():.1e}, largest {errors.max():.1e}")


if __name__ == "__main__":
    main()
