"""Clients that leave, lag or crowd in, and an engine that dies."""

import logging
import time

import pytest

from tests import support
from tests.server.harness import COMPLETIONS, events, meanwhile, model_folder, threaded, until

LONG = {"prompt": "a", "max_tokens": 1000, "ignore_eos": True, "seed": 0}


def until_handed_over(server, orders):
    """Until the held worker has this many orders to carry out."""
    until(lambda: server.app.state.dispatcher._worker._orders.qsize() == orders)


@pytest.mark.parametrize("kind", [{}, {"stream": True}, {"use_beam_search": True}])
def test_a_client_that_leaves_frees_its_pages_before_the_next_step(kind):
    with threaded(held=True) as server:
        with server.open(COMPLETIONS, **LONG, **kind, n=3):
            server.brake.allow(3)
            assert server.metric("vllm:kv_cache_usage_perc") > 0 and server.metric("vllm:num_requests_running") == 3
        until(lambda: server.metric("samebits:queued_choices") == 0)
        server.brake.release()
        until(lambda: server.metric("vllm:kv_cache_usage_perc") == 0)
        assert len(server.brake.computed) == 4  # the one that it was held in, and no other
        assert server.metric("vllm:request_success_total", finished_reason="abort") > 0


def test_a_client_that_reads_nothing_stalls_nobody():
    with threaded() as server, server.open(COMPLETIONS, **LONG, stream=True, logprobs=20):
        until(lambda: server.metric("vllm:generation_tokens_total") == 1000)
        assert server.ask(COMPLETIONS, prompt="a")["choices"]
        assert server.metric("vllm:kv_cache_usage_perc") == 0
        until(lambda: server.metric("samebits:queued_choices") == 1)  # its reply is still not out


def test_clients_that_stand_still_are_dropped():
    with (
        threaded(client_timeout=1) as server,
        server.open(COMPLETIONS, **LONG, stream=True, logprobs=20),
        server.open(COMPLETIONS, unsent=1, **LONG) as upload,
    ):
        assert b" 408 " in upload.recv(100)
        until(lambda: server.metric("vllm:generation_tokens_total") and not server.metric("samebits:queued_choices"))


def test_a_long_prompt_comes_in_small_steps_beside_a_stream():
    with threaded(held=True) as server, server.open(COMPLETIONS, **LONG, stream=True):
        server.brake.allow(1)
        with server.open(COMPLETIONS, prompt=support.random_ids(1, 1000)):
            until_handed_over(server, 1)
            server.brake.allow(21)
    assert all(sequences == 2 and 32 <= tokens <= 34 for sequences, tokens in server.brake.computed[2:22])


def test_without_a_stream_prompts_get_whole_steps():
    with threaded() as server:
        server.ask(COMPLETIONS, prompt=support.random_ids(2, 512), max_tokens=1)
        assert server.brake.computed == [(1, 256)] * 2


def test_a_full_queue():
    with threaded(held=True, max_queue=4) as server:
        with meanwhile(server.ask, COMPLETIONS, prompt="a", n=3) as accepted:
            until(lambda: server.metric("samebits:queued_choices") == 3)
            response = server.post(COMPLETIONS, prompt=["a", "b"])
            assert (response.status_code, response.json()["error"]["type"]) == (429, "rate_limit_error")
            server.brake.release()
            assert len(accepted.result()["choices"]) == 3
        until(lambda: server.post(COMPLETIONS, prompt=["a", "b"]).ok)


def test_when_the_engine_dies():
    with (
        threaded(held=True) as server,
        meanwhile(server.post, COMPLETIONS, **LONG, stream=True) as stream,
    ):
        server.brake.allow(2)
        with meanwhile(server.post, COMPLETIONS, **LONG) as whole:
            until_handed_over(server, 1)
            assert server.send("GET", "/health").ok
            server.brake.failure = RuntimeError("the device is gone")
            server.brake.release()
            assert whole.result().status_code == 503
        assert events(stream.result())[-1]["error"]["code"] == "engine_dead"
        assert server.send("GET", "/health").status_code == server.post(COMPLETIONS, **LONG).status_code == 503


def test_a_request_that_outgrows_the_cache_fails_alone():
    with threaded(support.load(model_folder(), kv_cache_tokens=128)) as server:
        response = server.post(COMPLETIONS, **LONG)
        assert response.status_code == 400 and "outgrew" in response.text
        assert "outgrew" in server.ask(COMPLETIONS, **LONG, stream=True)[-1]["error"]["message"]
        assert server.ask(COMPLETIONS, prompt="a")["choices"] and server.metric("vllm:kv_cache_usage_perc") == 0


def test_metrics_count_the_work():
    with threaded() as server:
        server.ask(COMPLETIONS, prompt=[[1, 2, 3], [4, 5]], max_tokens=7, ignore_eos=True)
        assert server.metric("vllm:request_success_total", finished_reason="length", model_name="tiny") == 2
        expected = {
            "prompt_tokens_total": 5,
            "prefix_cache_queries_total": 5,
            "generation_tokens_total": 14,
            "request_generation_tokens_sum": 14,
            "time_to_first_token_seconds_count": 2,
            "inter_token_latency_seconds_count": 12,
            "e2e_request_latency_seconds_count": 2,
            "num_requests_waiting": 0,
        }
        assert {name: server.metric(f"vllm:{name}") for name in expected} == expected


@pytest.mark.parametrize("wanted", [False, True])
def test_prompts_are_logged_only_on_request(wanted, caplog):
    with caplog.at_level(logging.INFO, "samebits"), threaded(settings={"log_prompts": wanted}) as server:
        reply = server.ask(COMPLETIONS, prompt="private\nwords")
    assert reply["id"] in caplog.text and ("private\\nwords" in caplog.text) == ("private" in caplog.text) == wanted


@pytest.mark.slow
def test_a_slow_reader_that_keeps_reading_gets_everything():
    body = {"prompt": support.random_ids(3, 1500), "echo": True, "logprobs": 20, "max_tokens": 1, "stream": True}
    with threaded(client_timeout=2) as server, server.open(COMPLETIONS, **body) as connection:
        received = bytearray()
        while b"[DONE]" not in received[-100:]:
            piece = connection.recv(4096)
            assert piece
            received += piece
            time.sleep(len(piece) / 200_000)
    assert len(received) > 3 * 200_000  # so its one event took longer than the timeout
