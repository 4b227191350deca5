"""`samebits serve` as a process, with the clients that people use."""

import random
import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from samebits import SamplingParams
from tests import support
from tests.engine.test_lora import adapt
from tests.evaluation.test_lm_eval import TASKS, task_folder  # noqa: F401
from tests.server.harness import CHAT, COMPLETIONS, HELLO, meanwhile, model_folder, offline, process, until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def adapter():
    from transformers import AutoModelForCausalLM

    return adapt(AutoModelForCausalLM.from_pretrained(model_folder()), r=4, target_modules=["q_proj", "v_proj"])[1]


@pytest.fixture(scope="module")
def server(tmp_path_factory, adapter):
    options = ["--served-model-name=tiny", f"--lora-modules=tuned={adapter}", "--kv-cache-tokens=2048"]
    with process(tmp_path_factory.mktemp("server") / "log", *options, key="secret") as client:
        yield client
        assert "Traceback" not in client.log.read_text()


@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # of its completions call
def test_the_openai_client(server, adapter):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key=server.key, max_retries=0)
    assert [model.id for model in client.models.list()] == ["tiny", "tuned"]
    assert client.models.retrieve("tuned").parent == "tiny"
    params, digests = {"seed": 7, "max_tokens": 20}, set()
    for model, lora in (("tiny", None), ("tuned", adapter)):
        expected = offline().chat(HELLO, SamplingParams(**params), lora_request=lora, use_tqdm=False)[0].outputs[0]
        request = {"model": model, "messages": HELLO, "logprobs": True, "n": 2, **params}
        choice, _ = choices = client.chat.completions.create(**request).choices
        assert (choice.message.content, choice.digest) == (expected.text, expected.digest)
        with client.chat.completions.stream(**request) as stream:
            streamed = stream.until_done().current_completion_snapshot.choices
        for one, other in zip(choices, streamed, strict=True):
            assert (one.message.content, one.logprobs.content) == (other.message.content, other.logprobs.content)
        digests.add(choice.digest)
    assert len(digests) == 2
    assert client.chat.completions.create(model="tiny", messages=[*HELLO, choice.message, *HELLO], **params).choices

    request = {"model": "tiny", "prompt": "the", "logprobs": 1, **params}
    whole = client.completions.create(**request).choices[0]
    pieces = [chunk.choices[0] for chunk in client.completions.create(**request, stream=True)]
    assert "".join(piece.text for piece in pieces) == whole.text and len(whole.logprobs.text_offset) > 1
    for name in ("text_offset", "token_logprobs", "tokens"):
        joined = [value for piece in pieces if piece.logprobs for value in getattr(piece.logprobs, name)]
        assert joined == getattr(whole.logprobs, name)
    with pytest.raises(openai.BadRequestError) as refusal:
        client.chat.completions.create(model="tiny", messages=HELLO, response_format={"type": "json_object"})
    assert refusal.value.param == "response_format"
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()


def test_one_request_amid_random_traffic_has_one_digest(server):
    prompt, params = support.random_ids(0, 90), {"seed": 5, "max_tokens": 16, "top_p": 0.9, "ignore_eos": True}

    def send(number):
        rng = random.Random(number)
        other = {
            "prompt": prompt[: rng.randrange(90)] + support.random_ids(number, rng.randrange(1, 200)),
            "model": rng.choice(["tiny", "tuned"]),
            "max_tokens": rng.randrange(1, 30),
            "n": rng.randrange(1, 4),
            **rng.choice([{}, {"stream": True}, {"use_beam_search": True}, {"echo": True, "logprobs": 0}]),
        }
        with server.open(COMPLETIONS, **other):  # it leaves when this one has its answer
            reply = server.ask(COMPLETIONS, prompt=prompt, **params, stream=number % 2 == 0)
        return (reply[-1] if number % 2 == 0 else reply)["choices"][0]["digest"]

    with ThreadPoolExecutor(16) as pool:
        digests = set(pool.map(send, range(200)))
    assert digests == set(support.digests(offline(), support.as_prompts(prompt), SamplingParams(**params)))
    until(lambda: server.metric("vllm:kv_cache_usage_perc") == server.metric("samebits:queued_choices") == 0)


def test_lm_eval_gives_the_same_figures_at_any_concurrency(server, task_folder, monkeypatch):  # noqa: F811
    import lm_eval
    from lm_eval.tasks import TaskManager

    monkeypatch.setenv("OPENAI_API_KEY", server.key)
    manager = TaskManager(include_path=str(task_folder), include_defaults=False)

    def evaluate(concurrency):
        arguments = {"base_url": server.url + COMPLETIONS, "model": "tiny", "auth_token": server.key}
        arguments |= {"num_concurrent": concurrency, "header": server.headers, "max_retries": 1}
        report = lm_eval.simple_evaluate(
            "local-completions", arguments, list(TASKS), task_manager=manager, bootstrap_iters=0
        )
        return report["results"], {task: [row["resps"] for row in rows] for task, rows in report["samples"].items()}

    figures, responses = evaluate(1)
    assert (figures, responses) == evaluate(32) and responses.keys() == TASKS.keys()


def test_schemathesis_finds_no_server_error(server):
    import schemathesis
    from hypothesis import given, settings
    from hypothesis import strategies as st
    from schemathesis import GenerationMode
    from schemathesis.specs.openapi.checks import content_type_conformance, response_schema_conformance

    schema = schemathesis.openapi.from_url(f"{server.url}/openapi.json", headers=server.headers)
    checks = [schemathesis.checks.not_a_server_error, content_type_conformance, response_schema_conformance]
    answered = set()
    for operation in (result.ok() for result in schema.get_all_operations()):
        modes = list(GenerationMode) if operation.method.upper() == "POST" else [GenerationMode.POSITIVE]

        @settings(max_examples=settings.default.max_examples // 2)
        @given(st.one_of(*(operation.as_strategy(generation_mode=mode) for mode in modes)))
        def fuzz(case):
            if case.call_and_validate(base_url=server.url, headers=server.headers, checks=checks).status_code == 200:
                answered.add(case.path)

        fuzz()
    assert {CHAT, "/detokenize", "/v1/models"} <= answered


def test_sigterm_finishes_running_requests(tmp_path):
    body = {"prompt": "private words", "max_tokens": 1000, "ignore_eos": True, "seed": 1}
    with (
        process(tmp_path / "log") as server,
        server.open(COMPLETIONS, unsent=1, **body),  # never finishes its request, and must not keep the process
        meanwhile(server.post, COMPLETIONS, **body) as reply,
    ):
        until(lambda: server.metric("vllm:num_requests_running"))
        server.child.send_signal(signal.SIGTERM)
        assert reply.result().json()["usage"]["completion_tokens"] == 1000
        assert server.child.wait(30) == 0
    assert "private" not in server.log.read_text() and "Traceback" not in server.log.read_text()
