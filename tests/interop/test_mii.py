"""`samebits.pipeline`."""

import json
import re

import pytest
import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import samebits
from samebits import SamebitsError, SamplingParams
from tests.models.published import PHI3_4K, PHI3_128K
from tests.models.test_long_context import narrow
from tests.support import DEVICE, digests, load, random_ids, save, tiny_oracle

PROMPTS = ["t5 t6 t7", "t9", "t5 t6 t7"]


def with_words(model):
    """Saved with a tokenizer in which token n is the word tn, and which adds no start token."""
    words = Tokenizer(models.WordLevel({f"t{token}": token for token in range(model.config.vocab_size)}))
    words.pre_tokenizer, words.decoder = pre_tokenizers.WhitespaceSplit(), decoders.WordPiece()
    folder = save(model)
    hf.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return folder


def text_of(ids):
    return "".join(f" t{token}" for token in ids)


def pipeline(folder, **options):
    return samebits.pipeline(folder, **{**DEVICE, **options})


@pytest.fixture(scope="module")
def folder():
    return with_words(tiny_oracle("llama-plain", eos_token_id=list(range(180, 200))))


@pytest.fixture(scope="module")
def pipe(folder):
    return pipeline(folder)


def test_it_samples_with_miis_defaults_and_the_seed_0(folder, pipe):
    responses = pipe(PROMPTS, max_new_tokens=20, temperature=0.8, top_k=30)
    params = SamplingParams(top_p=0.9, temperature=0.8, top_k=30, max_tokens=20)
    assert [response.digest for response in responses] == digests(load(folder, seed=0), PROMPTS, params)
    assert pipe(PROMPTS) == pipe(PROMPTS) != pipe(PROMPTS, seed=1) == pipeline(folder, seed=1)(PROMPTS)
    assert responses[0] != responses[2]


def test_a_response_has_miis_fields(pipe):
    [response] = pipe(PROMPTS[0], max_new_tokens=4, ignore_eos=True, do_sample=False)
    assert (response.prompt_length, response.generated_length, response.finish_reason) == (3, 4, "length")
    assert str(response) == response.generated_text == text_of(response.token_ids)
    [full] = pipe(PROMPTS[0], max_length=7, max_new_tokens=9, ignore_eos=True, do_sample=False, return_full_text=True)
    assert full.generated_text == PROMPTS[0] + response.generated_text


def test_a_stop_string_may_span_tokens_and_leaves_the_end_ids_on(pipe):
    [plain] = pipe(PROMPTS[0], min_new_tokens=5)
    assert plain.finish_reason == "stop" and pipe(PROMPTS[0], min_new_tokens=5, stop=["never"]) == [plain]
    [free] = pipe(PROMPTS[0], max_new_tokens=9, ignore_eos=True)
    [stopped] = pipe(PROMPTS[0], ignore_eos=True, stop=[text_of(free.token_ids[4:6])])
    assert (stopped.generated_text, stopped.finish_reason) == (text_of(free.token_ids[:4]), "stop")


def test_min_new_tokens_does_not_count_the_prompt(pipe):
    prompt = text_of(random_ids(0, 90))
    assert pipe(prompt)[0].generated_length < 60 < pipe(prompt, min_new_tokens=60)[0].generated_length


def test_engine_settings_are_mapped_and_change_no_bit(folder, pipe):
    manager = {"max_tracked_sequences": 2, "max_ragged_sequence_count": 5, "max_ragged_batch_size": 7}
    manager |= {"max_context": 8192, "memory_config": {"mode": "allocate", "size": 17}}
    small = samebits.pipeline(
        folder,
        {"inference_engine_config": {"state_manager": manager}, "tensor_parallel": 1},
        **{name: value for name, value in DEVICE.items() if name != "kv_cache_tokens"},
    )
    config = small.llm.config
    assert (config.max_num_seqs, config.max_num_batched_tokens) == (2, 7)
    assert (config.kv_cache_tokens, config.max_model_len) == (17 * 64, 1024)
    assert small(PROMPTS) == pipe(PROMPTS)
    assert pipeline(folder, max_length=8)(PROMPTS[0], ignore_eos=True)[0].generated_length == 5
    small.destroy()
    with pytest.raises(SamebitsError, match="destroyed"):
        small(PROMPTS)


@pytest.mark.parametrize(
    ("options", "params", "message"),
    [
        ({"tensor_parallel": 2}, {}, "tensor_parallel"),
        ({"quantization_mode": "wf6af16"}, {}, "quantization_mode"),
        ({"inference_engine_config": {"manager": {"max_contxt": 5}}}, {}, "did you mean 'max_context'"),
        ({"inference_engine_config": {"manager": {"max_ragged_batch_size": 0}}}, {}, "max_ragged_batch_size"),
        ({"inference_engine_config": {"manager": {"offload": True}}}, {}, "offload"),
        ({"inference_engine_config": 5}, {}, "inference_engine_config must be a dict"),
        ({}, {"max_tokens": 5}, "unknown parameter 'max_tokens'"),
        ({}, {"max_length": 3}, "prompt 0: max_length is 3"),
        ({}, {"max_new_tokens": 2, "min_new_tokens": 3}, "min_new_tokens"),
        ({}, {"top_p": 2}, "top_p"),
        ({}, {"seed": "a"}, "seed"),
        ({}, {"stream": True}, "stream"),
    ],
)
def test_bad_settings_are_named(folder, pipe, options, params, message):
    with pytest.raises(SamebitsError, match=re.escape(message)):
        (pipeline(folder, **options) if options else pipe)(PROMPTS, **params)


@pytest.mark.slow
@pytest.mark.parametrize(("config", "length"), [(PHI3_4K, 1800), (PHI3_128K, 3500)], ids=["window", "longrope"])
def test_phi3_follows_transformers_through_a_long_answer_and_stops_on_a_listed_end_id(config, length):
    """Random weights. The answer passes the window of 2,047, or the switch at 4,096."""
    oracle = tiny_oracle("phi3-window", **narrow(config))
    oracle.set_attn_implementation("sdpa")
    folder, prompt = with_words(oracle), random_ids(0, length, 2000)
    settings = {"state_manager": {"max_tracked_sequences": 16, "max_ragged_batch_size": 768}}
    pipe = pipeline(folder, inference_engine_config=settings)
    _, response = pipe([text_of(prompt[:37]), text_of(prompt)], max_new_tokens=1000, do_sample=False)
    assert (response.prompt_length, response.generated_length) == (length, 1000)
    assert response.generated_text == text_of(response.token_ids) and len(set(response.token_ids)) > 100

    ids = torch.tensor([prompt + response.token_ids[:-1]])
    with torch.no_grad():
        logits = oracle(ids).logits[0]
        if ids.shape[1] > 4096:  # transformers puts a whole text under one set of factors
            logits[:4096] = oracle(ids[:, :4096]).logits[0]
    logits = logits[length - 1 :]
    assert (logits.max(1).values - logits[torch.arange(1000), response.token_ids]).max() < 5e-3

    end = list(dict.fromkeys(response.token_ids))[-1]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [end]}))
    [stopped] = pipeline(folder)(text_of(prompt), max_new_tokens=1000, do_sample=False)
    assert stopped.finish_reason == "stop"
    assert stopped.generated_text == text_of(response.token_ids[: response.token_ids.index(end)])
