"""A pool of two vLLMs. Each refuses a seventh request, and stores its responses."""

import itertools
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from apis import CHAT, COMMON_APIS, LONG_OUTPUT, PROMPT
from clients import Client
from cut_answers import assert_is_one_stream, read_answer, resumes, serving_worker
from harness.testbed import Testbed
from harness.wait import eventually
from pools import MODES, Growth, Pool, assert_settles
from servers import Vllm

MAX_REQUESTS = 6


@pytest.fixture(scope="module")
def vllms(tmp_path_factory):
    flags = ["--max-num-seqs", 4, "--max-num-queued-reqs", MAX_REQUESTS]
    with Testbed(tmp_path_factory.mktemp("vllms")) as testbed:
        engines = [Vllm(testbed, *flags) for _ in range(2)]
        for engine in engines:
            engine.env["VLLM_ENABLE_RESPONSES_API_STORE"] = "1"
            engine.start()
        yield [engine.wait_until_ready() for engine in engines]


@pytest.fixture(params=MODES)
def pair(request, testbed, vllms):
    """A new gateway in front of both engines."""
    for engine in vllms:
        assert_settles(engine.open_requests, 0)
    return Pool(testbed, request.param, vllms)


def token_counters(engines):
    totals = Counter()
    for engine in engines:
        totals.update(engine.token_counters())
    return totals


@pytest.mark.parametrize("flow", ["proxy", "tickets"])
def test_24_clients_eject_no_worker_and_lose_no_request(testbed, pair, flow):
    gateway = pair.gateway
    target = gateway.proxy_flags() if flow == "proxy" else gateway.ticket_flags()
    load = "--concurrency 24 --requests 96 --max-tokens 12 --input-tokens 16".split()
    stage = testbed.run_load(*target, *load, check=False)

    slots = [engine["slots"] for engine in gateway.worker_values("engine")]
    print(f"{pair.counts()}, slots {slots}")
    assert (stage["completed"], stage["failed"]) == (96, 0)
    assert_settles(lambda: pair.counts()["completed"], 96)
    counts = pair.counts()
    assert (counts["failed"], counts["stalled"], counts["ejections"]) == (0, 0, 0)
    assert None not in slots


def test_the_usage_of_a_mixed_run_equals_the_engines_counters(pair, vllms):
    counters = Growth(lambda: token_counters(vllms))
    cases = list(itertools.product(COMMON_APIS, [False, True], [False, True], [3, 17]))

    def send(case):
        api, stream, has_ticket, limit = case
        client = pair.ticket_client() if has_ticket else pair.client
        return client.send(api, limit, stream=stream, prompt=PROMPT * limit)

    with ThreadPoolExecutor(4) as executor:
        for reply in executor.map(send, cases):
            assert reply.error is None, reply

    output_tokens = sum(limit for *_, limit in cases)
    assert_settles(lambda: counters.now()["completion_tokens"], output_tokens)
    print(f"{len(cases)} requests, {counters.now()}")
    assert_settles(pair.usage, {"requests": len(cases), **counters.now()})
    assert pair.gateway.metric_sum("usher_estimated_tokens_total") == 0


def test_each_turn_goes_to_the_engine_that_stores_the_one_before(pair, vllms):
    responses = pair.client.openai().responses
    request = {"model": pair.endpoint, "input": "Go on.", "max_output_tokens": 2}

    def converse(turns, stream):
        previous = openai.omit
        prompt_tokens = 0
        for _ in range(turns):
            response = responses.create(
                **request, previous_response_id=previous, stream=stream
            )
            if stream:
                response = list(response)[-1].response
            # The engine has put the earlier turns in front of this one.
            assert response.usage.input_tokens > prompt_tokens
            prompt_tokens = response.usage.input_tokens
            previous = response.id

    # Conversations that run at once make each engine the less loaded one at times.
    with ThreadPoolExecutor(3) as executor:
        list(executor.map(converse, [40] * 3, [False, True, False]))
    assert_settles(lambda: pair.counts()["completed"], 120)
    assert pair.counts()["invalid"] == 0


def test_only_its_own_key_can_use_a_stored_response(pair):
    request = {"model": pair.endpoint, "input": "Hi", "max_output_tokens": 2}
    responses = pair.client.openai().responses
    other_key = pair.gateway.admin_command("keys", "create", "other")
    strangers = Client(pair.gateway.url, other_key, pair.endpoint).openai().responses

    for created in [responses.create(**request) for _ in range(6)]:
        with pytest.raises(openai.NotFoundError):
            strangers.retrieve(created.id)
        with pytest.raises(openai.NotFoundError):
            strangers.create(**request, previous_response_id=created.id)
        assert responses.retrieve(created.id).output_text == created.output_text


def test_a_background_response_holds_a_slot_and_is_counted(pair, vllms):
    counters = Growth(lambda: token_counters(vllms))
    responses = pair.client.openai().responses
    request = {"model": pair.endpoint, "input": "Hi", "background": True}

    short = responses.create(**request, max_output_tokens=20)
    eventually(lambda: responses.retrieve(short.id).usage)
    assert counters.now()["completion_tokens"] == 20
    assert_settles(pair.usage, {"requests": 1, **counters.now()})
    assert_settles(pair.in_flight, 0)

    long = responses.create(**request, max_output_tokens=LONG_OUTPUT)
    # 50 tokens take a second, in which a slot that was given back would show as free.
    eventually(lambda: counters.now()["completion_tokens"] > 20 + 50)
    assert pair.in_flight() == 1
    assert responses.cancel(long.id).status == "cancelled"
    assert_settles(pair.in_flight, 0)
    assert_settles(lambda: sum(engine.open_requests() for engine in vllms), 0)


def test_a_background_response_that_vllm_drops_ends_and_ejects_no_worker(
    testbed, vllms
):
    pool = Pool(testbed, "bare", vllms)
    responses = pool.client.openai().responses
    # vLLM checks a schema only after it has answered, and then records no error.
    text = {"format": {"type": "json_schema", "name": "a", "schema": {"type": "nope"}}}
    dropped = responses.create(
        model=pool.endpoint, input="Hi", background=True, text=text
    )

    eventually(lambda: responses.retrieve(dropped.id).status == "cancelled", 40)
    assert_settles(pool.in_flight, 0)
    counts = pool.counts()
    assert (counts["failed"], counts["stalled"], counts["ejections"]) == (0, 0, 0)


def test_an_answer_goes_on_when_its_vllm_is_killed(testbed, vllms):
    """This test leaves one engine dead, so it has to be the last in this file."""
    pool = Pool(testbed, "bare", vllms)

    def kill():
        url = serving_worker(pool.gateway)["url"]
        [engine] = [engine for engine in vllms if engine.url == url]
        engine.process.kill_group()

    uncut = read_answer(pool.client, CHAT, 60)
    assert_settles(pool.in_flight, 0)
    cut = read_answer(pool.client, CHAT, 60, fault=kill, after_events=10)
    assert (cut.text, cut.tokens) == (uncut.text, uncut.tokens)
    assert_is_one_stream(CHAT, cut)
    assert resumes(pool.gateway) == {"ok": 1}
