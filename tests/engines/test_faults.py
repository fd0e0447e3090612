"""An engine that hangs, aborts or dies never leaves a client with a silent half answer.

A fault takes long or ends the server, so each test covers both modes at once.
"""

import signal
import time

import pytest

from apis import (
    CHAT,
    COMMON_APIS,
    COMPLETIONS,
    OLLAMA_CHAT,
    TGI,
    WEATHER_OPTIONS,
    WEATHER_QUESTION,
)
from broken_streams import assert_all_end_in_errors, begin_streams
from clients import in_background
from harness.client import call_text
from harness.wait import eventually
from pools import MODES, Pool, assert_settles
from servers import LlamaCpp

only = pytest.mark.only
# usher takes 20 s of silence for a hang, and may then need a trial request.
HANG_LIMIT_SECONDS = 30


def apis_of(engine):
    """Returns five APIs, whose streams in both modes fit in the engine's slots."""
    if engine.backend == "ollama":
        return [OLLAMA_CHAT if api is COMPLETIONS else api for api in COMMON_APIS]
    return COMMON_APIS


@only("vllm")
def test_a_frozen_core_loses_its_requests_to_another_worker(testbed, engine):
    requests = {
        "streamed": {"limit": 4, "stream": True},
        "plain": {"limit": 4, "stream": False},
        "tools": {
            "limit": 60,
            "stream": True,
            "prompt": WEATHER_QUESTION,
            **WEATHER_OPTIONS,
        },
    }
    # llama.cpp is the other worker, because it starts in a second.
    other = LlamaCpp(testbed).start().wait_until_ready()
    # Each request has a gateway of its own, which has to notice the hang from it alone.
    pools = {
        (mode, name): Pool(testbed, mode, [engine, other])
        for mode in MODES
        for name in requests
    }

    def set_other_drained(pool, is_drained):
        [worker] = [
            worker
            for worker in pool.gateway.workers()
            if worker["engine"]["backend"] == other.backend
        ]
        undo = [] if is_drained else ["--undo"]
        pool.gateway.admin_command("drain", *undo, worker["id"])

    def send_to_frozen_engine(pool, request):
        """Returns the seconds until usher moved the request, and the reply."""
        set_other_drained(pool, True)
        sent_at = time.monotonic()
        future = in_background(pool.client.send, CHAT, **request)
        eventually(lambda: pool.in_flight() == 1)
        set_other_drained(pool, False)
        eventually(lambda: pool.counts()["retries"] or future.done(), 45, interval=0.5)
        return time.monotonic() - sent_at, future.result()

    engine.signal_core(signal.SIGSTOP)
    try:
        futures = {
            (mode, name): in_background(send_to_frozen_engine, pool, requests[name])
            for (mode, name), pool in pools.items()
        }
        results = {case: future.result() for case, future in futures.items()}
        # This raises unless /health is still green.
        call_text(f"{engine.url}/health")
    finally:
        engine.signal_core(signal.SIGCONT)

    for case, (seconds, reply) in results.items():
        print(f"{case} moved after {seconds:.1f} s")
        assert reply.error is None, (case, reply)
        assert seconds < HANG_LIMIT_SECONDS, case
        assert_settles(lambda case=case: pools[case].counts()["stalled"], 1)


@only("sglang")
def test_streams_that_the_engine_aborts_end_in_errors(testbed, engine, subtests):
    pools = [Pool(testbed, mode, [engine]) for mode in MODES]
    # On /v1/messages, SGLang ends an aborted stream just like a finished one. On
    # /v1/responses, it sends `response.failed` itself.
    streams = begin_streams(pools, [CHAT, COMPLETIONS, TGI])
    call_text(f"{engine.url}/abort_request", {"abort_all": True})
    assert_all_end_in_errors(streams, subtests)


# Once a runner has died, the next request would upset the count of open ones.
@pytest.mark.last
@only("ollama")
def test_streams_whose_runner_dies_end_in_errors(testbed, engine, subtests):
    # On OpenAI's and Anthropic's routes, Ollama just ends such a stream, with no error.
    pools = [Pool(testbed, mode, [engine]) for mode in MODES]
    streams = begin_streams(pools, apis_of(engine))
    engine.kill_runners()
    assert_all_end_in_errors(streams, subtests)


@pytest.mark.last
def test_streams_whose_server_is_killed_end_in_errors(testbed, engine, subtests):
    pools = [Pool(testbed, mode, [engine]) for mode in MODES]
    streams = begin_streams(pools, apis_of(engine))
    engine.process.kill_group()
    assert_all_end_in_errors(streams, subtests)
    for pool in pools:
        assert_settles(lambda pool=pool: pool.counts()["failed"], len(apis_of(engine)))
        assert_settles(pool.in_flight, 0)
        eventually(
            lambda pool=pool: pool.gateway.worker_values("state") == ["unhealthy"]
        )
