import dataclasses
import datetime
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest

from samebits import SamebitsError, SamplingParams
from samebits.engine.runner import Runner
from samebits.inputs.text import Tokenizer
from samebits.request import DefaultSeed, Request
from tests.support import DENSE, as_prompts, digests, greedy, load, random_ids, tiny_folder

PROMPTS = as_prompts(*(random_ids(seed, 5 + 20 * seed) for seed in range(6)))


def only_output(llm, prompt, params):
    return llm.generate(prompt, params, use_tqdm=False)[0].outputs[0]


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
def test_it_stops_on_every_end_id_of_either_file(tmp_path, file):
    folder = shutil.copytree(tiny_folder("llama-plain"), tmp_path / "model")
    tokens = only_output(load(folder), PROMPTS[0], greedy(12)).token_ids
    unused = [token for token in range(200) if token not in tokens]
    for name in ("config.json", "generation_config.json"):
        ends = [unused[0], tokens[5]] if name == file else unused[1]
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | {"eos_token_id": ends}))
    llm = load(folder)
    output = only_output(llm, PROMPTS[0], greedy(12))
    assert (output.token_ids, output.finish_reason) == (tokens[: tokens.index(tokens[5]) + 1], "stop")
    assert only_output(llm, PROMPTS[0], greedy(12, ignore_eos=True)).token_ids == tokens


def test_a_small_cache_fails_a_request_rather_than_shorten_it():
    folder = tiny_folder("llama-plain")
    output = only_output(load(folder, kv_cache_tokens=64), PROMPTS[0], greedy(100))
    assert output.finish_reason == "error" and "outgrew the KV cache" in output.error
    output = only_output(load(folder, max_model_len=64), PROMPTS[0], greedy(100))
    assert (output.finish_reason, len(output.token_ids)) == ("length", 59)
    with pytest.raises(SamebitsError, match="room for 64 tokens, not 100"):
        load(folder, kv_cache_tokens=64, max_model_len=100)


def test_threads_that_share_an_llm_get_their_own_bits():
    llm = load(tiny_folder("granitemoe-plain", "bfloat16"))
    expected = digests(llm, PROMPTS, greedy(30))
    with ThreadPoolExecutor(6) as pool:
        assert [one[0] for one in pool.map(lambda prompt: digests(llm, prompt, greedy(30)), PROMPTS)] == expected


def test_the_engine_is_whole_after_ctrl_c_and_after_an_abandoned_stream():
    llm = load(tiny_folder("llama-plain"))
    expected = digests(llm, PROMPTS, greedy(9))
    with mock.patch.object(Runner, "run", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        digests(llm, PROMPTS, greedy(9))
    stream = llm.stream(llm.request(PROMPTS[0], greedy(9)))
    next(stream)
    stream.close()
    assert not llm.engine.busy and llm.engine.pool.held == 0
    assert digests(llm, PROMPTS, greedy(9)) == expected


def test_scoring_one_token_gives_no_scores():
    assert load(tiny_folder("gpt2-plain")).score(as_prompts([5]))[0].shape == (0,)


@pytest.mark.slow
def test_a_chat_template_sees_a_fixed_date_unless_given_another():
    from transformers import AutoTokenizer

    tokenizer, messages = Tokenizer(AutoTokenizer.from_pretrained(DENSE)), [{"role": "user", "content": "hi"}]
    template = "\n{{ strftime_now('%d %b %Y, %A') }}"
    assert tokenizer.render_chat(messages, chat_template=template) == "\n01 Jan 2025, Wednesday"
    assert (
        tokenizer.render_chat(messages, chat_template=template, date=datetime.date(2030, 5, 6))
        == "\n06 May 2030, Monday"
    )
    expected = tokenizer.inner.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    assert tokenizer.render_chat(messages) == expected


def test_a_stream_that_is_collected_in_the_middle_of_a_step_disturbs_nobody():
    llm = load(tiny_folder("llama-plain"))
    expected, run = digests(llm, PROMPTS, greedy(9)), Runner.run
    next(stream := llm.stream(llm.request(PROMPTS[3], greedy(99))))
    with mock.patch.object(Runner, "run", lambda runner, batch: stream.close() or run(runner, batch)):
        assert digests(llm, PROMPTS, greedy(9)) == expected
    assert llm.engine.pool.held == 0


def test_copies_of_a_prompt_are_counted_for_each_adapter():
    seed, plain = DefaultSeed(0), Request([1, 2], SamplingParams())
    adapted = dataclasses.replace(plain, adapter=SimpleNamespace(digest="ab"))
    assert [seed.apply(request).params.sample_index for request in (plain, adapted, plain)] == [0, 0, 1]


def test_text_that_is_not_unicode_is_placed_within_its_message():
    with pytest.raises(SamebitsError, match="message 1 is not valid Unicode at character 2"):
        Tokenizer(mock.Mock()).render_chat([{"role": "user", "content": "a\ud800"}])
