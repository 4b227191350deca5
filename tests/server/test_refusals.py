"""Bad requests and bad options get one line that names the cause."""

import json
import select
import socket

import pytest

from samebits import SamebitsError
from samebits.server import listening
from samebits.server.settings import Settings
from tests.evaluation.helpers import samebits
from tests.server.harness import CHAT, COMPLETIONS, CONTEXT, HELLO, model_folder, threaded, until

JSON = {"Content-Type": "application/json"}
BEAMS = {"use_beam_search": True}


def refusal(response, status):
    error = response.json()["error"]
    assert response.status_code == status and error.keys() == {"message", "type", "param", "code"}
    assert "\n" not in error["message"] and len(error["message"]) < 1000
    return error["message"]


def picture(url):
    return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        (CHAT, {"tools": [{"type": "function"}]}, "tools is not implemented"),
        (CHAT, {"tool_choice": "required"}, "tool_choice is not"),
        (CHAT, {"response_format": {"type": "json_object"}}, "response_format is not"),
        (CHAT, {"chat_template": "{{ 1 }}"}, "chat_template is not"),
        (CHAT, {"chat_template_kwargs": {"tools": "x"}}, "cannot set 'tools'"),
        (CHAT, {"messages": [{"role": "assistant", "content": "", "tool_calls": [{}]}]}, "tool_calls is not"),
        (CHAT, {"messages": [{"role": "tool", "content": ""}]}, "messages[0].role"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "file"}]}]}, "messages[0].content[0].type"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "must have the field text"),
        (CHAT, {"messages": picture("data:image/png;base64,AAAA")}, "pictures"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"top_logprobs": 2}, "needs logprobs"),
        (CHAT, {"logprobs": True, "top_logprobs": 21}, "--max-logprobs"),
        (COMPLETIONS, {"suffix": "end"}, "suffix is not"),
        (COMPLETIONS, {"best_of": 2}, "best_of is not"),
        (COMPLETIONS, {"guided_regex": "a+"}, "guided_regex is not"),
        (COMPLETIONS, {"temprature": 0}, "did you mean 'temperature'"),
        (COMPLETIONS, {"temperature": -1}, "temperature must be"),
        (COMPLETIONS, {"max_tokens": "3"}, "max_tokens"),
        (COMPLETIONS, {"seed": 2**64}, "seed must be"),
        (COMPLETIONS, {"prompt": None}, "prompt: Field required"),
        (COMPLETIONS, {"prompt": ""}, "empty"),
        (COMPLETIONS, {"prompt": []}, "empty"),
        (COMPLETIONS, {"prompt": [[1], [2, 1.5]]}, "prompt[1][1]"),
        (COMPLETIONS, {"prompt": [[1], [400]]}, "prompt 1: the prompt has the token id 400"),
        (COMPLETIONS, {"prompt": "\ud800"}, "Unicode"),
        (COMPLETIONS, {"prompt": [1] * CONTEXT}, "too long"),
        (COMPLETIONS, {"prompt": "a" * 2**20}, "characters cannot fit"),  # refused before it is tokenized
        (CHAT, {"messages": [{"role": "user", "content": "a" * 2**20}]}, "characters cannot fit"),
        (COMPLETIONS, {"prompt": "a" * (2**21 + 1)}, "--max-prompt-size"),
        (COMPLETIONS, {"prompt": [1] * 2000, "n": 100, "echo": True, "logprobs": 20}, "--max-prompt-size"),
        (COMPLETIONS, {"prompt": ["a"] * 257}, "--max-prompts"),
        (COMPLETIONS, {"prompt": ["a"] * 17, "n": 128}, "--max-queue"),
        (COMPLETIONS, {"n": 129}, "--max-n"),
        (COMPLETIONS, {"prompt_logprobs": 21}, "--max-logprobs"),
        (COMPLETIONS, {"stop": "a" * 1025}, "1,024 characters"),
        (COMPLETIONS, {"logit_bias": {"x": 1}}, "logit_bias"),
        (COMPLETIONS, {"length_penalty": 2}, "needs use_beam_search"),
        (COMPLETIONS, {**BEAMS, "stop": "a"}, "stop at this value"),
        (COMPLETIONS, {**BEAMS, "temperature": 1}, "temperature must be 0"),
        (COMPLETIONS, {**BEAMS, "n": 33}, "limit for beam search"),
        ("/tokenize", {}, "either prompt or messages"),
        ("/detokenize", {"tokens": [-1]}, "outside the vocabulary"),
    ],
)
def test_a_bad_field_is_named(server, path, body, words):
    valid = {COMPLETIONS: {"prompt": "a", "stream": True}, CHAT: {"messages": HELLO}}.get(path, {})
    assert words in refusal(server.post(path, **valid | body), 400)


@pytest.mark.parametrize(
    "body",
    [
        {"top_k": 2**31 - 1, "sample_index": 2**31 - 1, "n": 2},
        {"temperature": 1e-320, "repetition_penalty": 1e-6, "logprobs": 3, "logit_bias": {"3": 10**400}},
        {"temperature": 1e6, "min_p": 1, "top_p": 1e-320},
        {"min_tokens": 2, "stop_token_ids": list(range(400)), "logprobs": 1},
        {"stop": "\ud800", "cache_salt": "\ud800"},
        {"prompt": "a" * 2**17, "truncate_prompt_tokens": 1, "echo": True, "logprobs": 1},
        {**BEAMS, "n": 2, "length_penalty": -10, "min_tokens": 2, "stop_token_ids": list(range(398)), "logprobs": 0},
    ],
)
def test_extreme_values_that_are_allowed_get_an_answer(server, body):
    assert len(server.ask(COMPLETIONS, **{"prompt": "the", "max_tokens": 3} | body)["choices"]) == body.get("n", 1)


def test_fields_that_ask_for_nothing_are_accepted(server):
    idle = {"tools": [], "tool_choice": "none", "response_format": {"type": "text"}, "user": "u", "top_p": None}
    replies = [server.ask(CHAT, messages=HELLO, seed=0, max_tokens=4, **more) for more in ({}, idle)]
    assert replies[0]["choices"] == replies[1]["choices"]


@pytest.mark.parametrize(
    "data",
    [b"", b"{", b"[]", b"\xff\xfe\x00", b"[" * 10**5, b'{"prompt":"a","top_p":NaN}', b'{"\\ud800":1}'],
    ids=range(7),
)
def test_a_broken_body(server, data):
    refusal(server.send("POST", COMPLETIONS, JSON, data=data), 400)


def test_wrong_places(server):
    assert "this server has tiny" in refusal(server.post(COMPLETIONS, prompt="a", model=str(model_folder())), 404)
    refusal(server.send("GET", "/v1/models/other"), 404)
    refusal(server.send("GET", "/docs"), 404)
    refusal(server.send("GET", COMPLETIONS), 405)
    assert "Content-Type" in refusal(server.send("POST", COMPLETIONS, data='{"prompt":"a"}'), 415)
    assert "Host" in refusal(server.send("GET", "/v1/models", {"Host": "site.invalid"}), 403)


def test_no_url_is_fetched_and_no_path_is_opened(server):
    with socket.create_server(("127.0.0.1", 0)) as mock:
        file = model_folder() / "config.json"
        for url in (f"http://127.0.0.1:{mock.getsockname()[1]}/a.png", file.as_uri(), str(file)):
            assert "data URL" in refusal(server.post(CHAT, messages=picture(url)), 400)
        assert not select.select([mock], [], [], 0)[0]


def test_the_size_of_a_body():
    data = json.dumps({"prompt": "a", "max_tokens": 1}).encode().ljust(1000)
    with threaded(max_body_bytes=1000) as server:
        assert server.send("POST", COMPLETIONS, JSON, data=data).ok
        refusal(server.send("POST", COMPLETIONS, JSON, data=data + b" "), 413)
        refusal(server.send("POST", COMPLETIONS, JSON, data=iter([data, b" "])), 413)  # of no declared length
        with server.open(COMPLETIONS, unsent=2000, prompt="a" * 2000) as connection:
            assert b" 413 " in connection.recv(100)

        uploads = [server.open(COMPLETIONS, unsent=1, prompt="a" * 980) for _ in range(32)]
        until(lambda: server.send("POST", COMPLETIONS, JSON, data=data).status_code == 429)
        for connection in uploads:
            connection.close()
        until(lambda: server.send("POST", COMPLETIONS, JSON, data=data).ok)


def test_the_key():
    with threaded(settings={"api_key": "secret"}) as server:
        for path in ("/v1/models", "/metrics", "/tokenizer_info", "/openapi.json", "/health/"):
            for wrong in (None, "Bearer", "Bearer secre", "Basic secret", "Bearer é"):
                refusal(server.send("GET", path, {"Authorization": wrong}), 401)
        assert server.send("GET", "/v1/models", {"Host": "site.invalid"}).ok
        assert server.send("GET", "/health", {"Authorization": None}).ok


class WouldBind(Exception):
    pass


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "0"])
def test_other_machines_need_a_key_or_the_flag(host, monkeypatch):
    def no_socket(*_):
        raise WouldBind

    monkeypatch.setattr(listening.socket, "socket", no_socket)
    monkeypatch.delenv("SAMEBITS_API_KEY", raising=False)
    with pytest.raises(SamebitsError, match="--allow-no-key"):
        samebits("serve", model_folder(), "--host", host)
    for permit in ("--allow-no-key", "--api-key=secret"):
        with pytest.raises(WouldBind):
            samebits("serve", model_folder(), "--host", host, permit)
    assert Settings().host == "127.0.0.1"


@pytest.mark.parametrize(
    ("option", "words"),
    [("--api-key=", "API key"), ("--lora-modules=x", "NAME=FOLDER"), ("--max-n=0", "--max-n"), ("--port=-1", "--port")],
)
def test_bad_options(option, words):
    with pytest.raises(SamebitsError, match=words):
        samebits("serve", model_folder(), option)


def test_a_port_in_use(server):
    with pytest.raises(SamebitsError, match="cannot listen"):
        samebits("serve", model_folder(), "--port", server.port)
