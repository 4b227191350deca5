"""What the server answers, against `LLM` and the tokenizer."""

import base64
import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from samebits import BeamSearchParams, SamplingParams
from samebits.inputs.text import Tokenizer
from samebits.server.vocabulary import Vocabulary
from tests import support
from tests.server.harness import CHAT, COMPLETIONS, HELLO, meanwhile, offline, threaded
from tests.vision import oracles

PROMPT = "Licensed under the é€ License"


def generate(prompt, **params):
    return offline().generate(prompt, SamplingParams(**params), use_tqdm=False)


def merge(whole, piece):
    for name, value in piece.items():
        if isinstance(value, dict):
            merge(whole.setdefault("message" if name == "delta" else name, {}), value)
        elif isinstance(value, list) or name in ("text", "content"):
            whole[name] = whole.get(name, value[:0]) + value
        else:
            assert whole.get(name) in (None, value)
            whole[name] = value


def assemble(chunks):
    choices = {}
    for chunk in chunks:
        for piece in chunk["choices"]:
            assert not choices.get(piece["index"], {}).get("finish_reason")
            merge(choices.setdefault(piece["index"], {}), piece)
    return [choices[index] for index in range(len(choices))]


SAMPLING = st.fixed_dictionaries(
    {"seed": st.integers(-(2**63), 2**63 - 1), "max_tokens": st.integers(0, 40)},
    optional={
        "n": st.integers(1, 3),
        "temperature": st.sampled_from([0, 0.7, 3]),
        "top_k": st.integers(-1, 30),
        "top_p": st.just(0.8),
        "min_p": st.just(0.05),
        "sample_index": st.integers(0, 5),
        "presence_penalty": st.just(0.5),
        "frequency_penalty": st.just(-0.5),
        "repetition_penalty": st.just(1.3),
        "logit_bias": st.just({"1": 3, "77": 4}),
        "stop": st.lists(st.text("et oi", min_size=1, max_size=3), max_size=8),
        "stop_token_ids": st.just([77, 300]),
        "ignore_eos": st.booleans(),
        "include_stop_str_in_output": st.booleans(),
        "skip_special_tokens": st.booleans(),
    },
)


@given(SAMPLING, st.lists(st.text("the é€\n", min_size=1), min_size=1, max_size=3), st.booleans(), st.integers(0, 3))
def test_completions_equal_the_library_and_streams_equal_both(server, sampling, prompts, echo, logprobs):
    body = {"prompt": prompts, "echo": echo, "logprobs": logprobs, "return_token_ids": True, **sampling}
    whole, results = server.ask(COMPLETIONS, **body), generate(prompts, **sampling)
    expected = [(result, output) for result in results for output in result.outputs]
    assert [choice["index"] for choice in whole["choices"]] == list(range(len(expected)))
    for choice, (result, output) in zip(whole["choices"], expected, strict=True):
        assert choice["text"] == result.prompt * echo + output.text
        assert choice["prompt_token_ids"] == result.prompt_token_ids
        for name in ("token_ids", "digest", "finish_reason", "stop_reason", "seed"):
            assert choice[name] == getattr(output, name)
        skipped, offsets = len(result.prompt_token_ids) * echo, choice["logprobs"]["text_offset"]
        assert choice["logprobs"]["token_logprobs"][skipped:] == output.token_logprobs.tolist()
        assert offsets == sorted(offsets) and max(offsets, default=0) <= len(choice["text"])
        assert {len(column) for column in choice["logprobs"].values()} == {skipped + len(output.token_ids)}
    assert whole["system_fingerprint"] == offline().fingerprint
    assert whole["usage"]["prompt_tokens"] == sum(len(result.prompt_token_ids) for result in results)
    assert whole["usage"]["completion_tokens"] == sum(len(output.token_ids) for _, output in expected)

    chunks = server.ask(COMPLETIONS, **body, stream=True, stream_options={"include_usage": True})
    assert assemble(chunks) == whole["choices"] and chunks[-1]["usage"] == whole["usage"]


@given(SAMPLING, st.integers(0, 3))
def test_chat_equals_the_library_and_streams_equal_both(server, sampling, top):
    body = {"messages": HELLO, "logprobs": True, "top_logprobs": top, **sampling}
    choices = server.ask(CHAT, **body)["choices"]
    outputs = offline().chat(HELLO, SamplingParams(**sampling), use_tqdm=False)[0].outputs
    for choice, output in zip(choices, outputs, strict=True):
        assert (choice["message"], choice["digest"]) == ({"role": "assistant", "content": output.text}, output.digest)
        assert [entry["logprob"] for entry in choice["logprobs"]["content"]] == output.token_logprobs.tolist()
        assert all(len(entry["top_logprobs"]) == top for entry in choice["logprobs"]["content"])
    assert assemble(server.ask(CHAT, **body, stream=True)) == choices


def test_a_stream_read_after_every_step_holds_back_what_a_stop_string_cuts():
    body = {"prompt": PROMPT, "seed": 3, "max_tokens": 30, "ignore_eos": True, "logprobs": 0}
    with threaded() as server:
        free = server.ask(COMPLETIONS, **body)["choices"][0]
        offsets = free["logprobs"]["text_offset"]
        body["stop"] = free["text"][offsets[10] : offsets[16]]
        whole = server.ask(COMPLETIONS, **body)["choices"]
    with threaded(held=True) as server, meanwhile(server.ask, COMPLETIONS, **body, stream=True) as reply:
        for _ in range(len(whole[0]["logprobs"]["tokens"]) - 1):
            server.brake.allow(1)
            server.send("GET", "/health")  # the event loop has caught up
        server.brake.release()
        chunks = reply.result()
    assert len(chunks) > 8 and assemble(chunks) == whole and whole[0]["text"] == free["text"][: offsets[10]]


@pytest.mark.parametrize("prompt", [PROMPT, [5, 300, 1, 7, 399], [9]])
def test_echo_without_new_tokens_scores_the_prompt(server, prompt):
    reply = server.ask(COMPLETIONS, prompt=prompt, echo=True, logprobs=2, max_tokens=0, n=2, return_token_ids=True)
    for choice in reply["choices"]:
        ids, logprobs = choice["prompt_token_ids"], choice["logprobs"]
        assert ids == (offline().get_tokenizer().encode(prompt) if prompt == PROMPT else prompt)
        assert logprobs["token_logprobs"] == [None, *offline().score({"prompt_token_ids": ids})[0].tolist()]
        assert logprobs["top_logprobs"][0] is None and all(len(top) in (2, 3) for top in logprobs["top_logprobs"][1:])
    if prompt == PROMPT:
        spans = offline().get_tokenizer()(prompt, return_offsets_mapping=True)["offset_mapping"]
        assert choice["text"] == prompt and logprobs["text_offset"] == [start for start, _ in spans]


def test_an_end_token_has_its_entry(server):
    (choice,) = server.ask(COMPLETIONS, prompt=[5, 6], echo=True, logprobs=1, max_tokens=1, logit_bias={"1": 100})[
        "choices"
    ]
    assert choice["finish_reason"] == "stop" and choice["logprobs"]["tokens"][2:] == ["</s>"]


def test_alternatives_are_the_best_tokens(server):
    body = {"seed": 1, "max_tokens": 5, "temperature": 5, "prompt_logprobs": 2, "return_tokens_as_token_ids": True}
    (choice,) = server.ask(COMPLETIONS, prompt=PROMPT, logprobs=3, **body)["choices"]
    (result,) = generate(PROMPT, logprobs=3, seed=1, max_tokens=5, temperature=5, prompt_logprobs=2)
    for top, expected in zip(choice["logprobs"]["top_logprobs"], result.outputs[0].logprobs, strict=True):
        assert top == {f"token_id:{token}": entry.logprob for token, entry in expected.items()}
    for top, expected in zip(choice["prompt_logprobs"][1:], result.prompt_logprobs[1:], strict=True):
        assert {int(k): (e["logprob"], e["rank"]) for k, e in top.items()} == {
            k: (e.logprob, e.rank) for k, e in expected.items()
        }


def test_a_fresh_seed_replays(server):
    first, second = (server.ask(COMPLETIONS, prompt=PROMPT, n=3)["choices"][2] for _ in range(2))
    (again,) = server.ask(COMPLETIONS, prompt=PROMPT, seed=first["seed"], sample_index=first["sample_index"])["choices"]
    assert again["digest"] == first["digest"] != second["digest"]


def test_beams(server):
    body = {"prompt": [PROMPT, "the"], "use_beam_search": True, "n": 3, "max_tokens": 9, "length_penalty": 0.5}
    choices = server.ask(COMPLETIONS, **body, logprobs=0)["choices"]
    results = offline().beam_search(body["prompt"], BeamSearchParams(3, 9, length_penalty=0.5))
    beams = [beam.completion for result in results for beam in result.sequences]
    assert [(choice["text"], choice["digest"]) for choice in choices] == [(beam.text, beam.digest) for beam in beams]
    assert assemble(server.ask(COMPLETIONS, **body, logprobs=0, stream=True)) == choices


def test_routed_experts(server):
    (choice,) = server.ask(COMPLETIONS, prompt=PROMPT, seed=0, return_routed_experts=True)["choices"]
    expected = generate(PROMPT, seed=0, return_routed_experts=True)[0].outputs[0].routed_experts
    assert np.array_equal(np.load(io.BytesIO(base64.b64decode(choice["routed_experts"]))), expected)


def test_prompt_options(server):
    def ids(path, **body):
        reply = server.ask(path, max_tokens=0, return_token_ids=True, **body)
        return (reply if path == CHAT else reply["choices"][0])["prompt_token_ids"]

    tokenizer = offline().get_tokenizer()
    plain = tokenizer.encode(PROMPT, add_special_tokens=False)
    assert ids(COMPLETIONS, prompt=PROMPT, add_special_tokens=False) == plain
    assert ids(COMPLETIONS, prompt=PROMPT, truncate_prompt_tokens=3) == plain[-3:]
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [{"role": "developer", "content": parts}, {"role": "assistant", "content": "So", "refusal": None}]
    assert (
        tokenizer.decode(ids(CHAT, messages=messages, continue_final_message=True))
        == "<s>[system] a\nb\n[assistant] So"
    )
    assert server.ask(CHAT, messages=messages, echo=True, max_tokens=0)["choices"][0]["message"]["content"] == "So"
    assert server.ask("/tokenize", messages=messages)["tokens"] == ids(CHAT, messages=messages)
    assert server.ask("/tokenize", prompt=PROMPT)["tokens"] == [0, *plain]
    assert server.ask("/detokenize", tokens=plain) == {"prompt": PROMPT}


def test_a_cache_salt_keeps_prefixes_apart(server):
    def hits(**body):
        before = server.metric("vllm:prefix_cache_hits_total")
        digests.add(server.ask(COMPLETIONS, prompt=support.random_ids(5, 100), seed=0, **body)["choices"][0]["digest"])
        return server.metric("vllm:prefix_cache_hits_total") - before

    digests = set()
    assert [hits(cache_salt="a"), hits(cache_salt="b"), hits(cache_salt="a")] == [0, 0, 99] and len(digests) == 1


def test_a_model_without_a_tokenizer_takes_ids():
    with threaded(support.load(support.tiny_folder("llama-plain"))) as server:
        (choice,) = server.ask(COMPLETIONS, prompt=[3, 4], echo=True, logprobs=1, max_tokens=2)["choices"]
        assert choice["logprobs"]["tokens"][:2] == ["token_id:3", "token_id:4"]
        assert "no tokenizer" in server.post(COMPLETIONS, prompt="text").json()["error"]["message"]


def test_a_dense_model_has_no_routed_experts():
    with threaded(support.load(support.tiny_folder("llama-plain"))) as server:
        response = server.post(COMPLETIONS, prompt=[3, 4], return_routed_experts=True)
    assert (response.status_code, response.json()["error"]["param"]) == (400, "return_routed_experts")


@pytest.mark.parametrize("family", ["phi", "llava"])
def test_pictures(family):
    def messages(data):
        url = {"url": "data:image/png;base64," + base64.b64encode(data).decode(), "detail": "high"}
        return [{"role": "user", "content": [{"type": "image_url", "image_url": url}, {"type": "text", "text": "a"}]}]

    oracle, digests = support.load(oracles.folder(family)), set()
    with threaded(support.load(oracles.folder(family))) as server:
        for seed in range(2):
            oracles.picture(seed).save(file := io.BytesIO(), "PNG")
            asked = messages(file.getvalue())
            (expected,) = oracle.chat(asked, support.greedy(5), use_tqdm=False)
            reply = server.ask(CHAT, messages=asked, temperature=0, max_tokens=5, logprobs=True, prompt_logprobs=1)
            assert reply["choices"][0]["digest"] == expected.outputs[0].digest
            assert server.ask("/tokenize", messages=asked)["tokens"] == expected.prompt_token_ids
            digests.add(expected.outputs[0].digest)
        assert len(digests) == 2 and server.send("GET", "/tokenizer_info").ok
        assert server.post(CHAT, messages=messages(file.getvalue()[:60])).status_code == 400
        assert server.post(COMPLETIONS, prompt="<image>").status_code == 400
        assert server.post("/tokenize", prompt="<image>", return_token_strs=True).status_code in (200, 400)


def byte_fallback_tokenizer():
    import tokenizers
    from tokenizers import decoders
    from transformers import PreTrainedTokenizerFast

    pieces = ["▁", "a", "t", "▁t", *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({p: i for i, p in enumerate(pieces)}, [("▁", "t")], byte_fallback=True)
    )
    backend.normalizer = tokenizers.normalizers.Sequence(
        [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
    )
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return Tokenizer(PreTrainedTokenizerFast(tokenizer_object=backend))


def test_the_bytes_of_tokens_add_up_to_the_text():
    text = "t té 😀\u00ad\ufffd t"
    for tokenizer, lead in ((offline().tokenizer, ""), (byte_fallback_tokenizer(), " ")):
        vocabulary, ids = Vocabulary(tokenizer), tokenizer.encode(text, add_special_tokens=False)
        assert b"".join(map(vocabulary.token_bytes, ids)) == (lead + text).encode()
        assert vocabulary.offsets(ids, text)[list(map(vocabulary.token_text, ids)).index("bytes:\\xf0")] == 5
