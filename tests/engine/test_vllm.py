"""Scripts written for vLLM's offline interface."""

import pytest
import torch

from samebits import SamebitsError, SamplingParams, TokensPrompt
from tests.support import DENSE, GPT2, digests, load, run_python, tiny_folder

SCRIPT = """
from vllm import LLM, SamplingParams

llm = LLM(model=MODEL, dtype="auto", trust_remote_code=True, tensor_parallel_size=1, enforce_eager=True, seed=0,
          gpu_memory_utilization=0.9, max_model_len=512, quantization=None)
params = SamplingParams(temperature=0.8, top_p=0.95, top_k=-1, max_tokens=12, stop=None, logprobs=2, n=2)
for result in llm.generate(["The tallest mountain is", "A recipe for soup:"], params):
    for completion in result.outputs:
        token = completion.token_ids[0]
        print(repr(result.prompt), repr(completion.text), completion.finish_reason, completion.logprobs[0][token].rank)

conversation = [{"role": "user", "content": "What is the capital of France?"}]
text = llm.get_tokenizer().apply_chat_template(conversation, tokenize=False, add_generation_prompt=True)
print(llm.generate(text, SamplingParams(temperature=0))[0].outputs[0].text)
print(llm.chat(conversation, sampling_params=SamplingParams(temperature=0), use_tqdm=False)[0].outputs[0].text)
"""


@pytest.mark.slow
def test_a_script_needs_only_a_new_import():
    run = run_python("-c", SCRIPT.replace("from vllm", "from samebits").replace("MODEL", repr(DENSE)))
    assert run.returncode == 0, run.stderr
    *samples, by_hand, chat = run.stdout.splitlines()
    assert len(set(samples)) == 4 and by_hand == chat and "Paris" in chat


def test_options_that_mean_nothing_here_change_nothing():
    folder, prompt, params = tiny_folder("llama-plain"), TokensPrompt(prompt_token_ids=[1, 2]), SamplingParams(seed=0)
    options = {"enable_lora": True, "max_lora_rank": 8, "max_loras": 1, "swap_space": 4, "max_num_seqs": None}
    expected = digests(load(folder, dtype="float16"), prompt, params)
    for dtype in ("half", torch.float16):
        assert digests(load(folder, dtype=dtype, **options), prompt, params) == expected


@pytest.mark.parametrize(
    "options",
    [{"tensor_parallel_size": 2}, {"quantization": "awq"}, {"kv_cache_dtype": "fp8"}, {"hf_overrides": {}}],
    ids=str,
)
def test_other_options_are_refused_by_name(options):
    with pytest.raises(SamebitsError, match=next(iter(options))):
        load(tiny_folder("llama-plain"), **options)


@pytest.mark.slow
def test_another_tokenizer():
    folder = tiny_folder("llama-plain")
    assert load(folder, tokenizer=GPT2).generate("a", use_tqdm=False)[0].prompt_token_ids == [64]
    with pytest.raises(SamebitsError, match="has no tokenizer"):
        load(folder, tokenizer=folder)
