"""Two llama.cpp servers share an endpoint, and only one can hold a long prompt."""

import pytest

from apis import CHAT
from clients import Client
from harness.gateway import API_KEY, ENDPOINT
from harness.testbed import Testbed, bare_engine_table
from pools import MODES
from servers import LlamaCpp

SMALL_CONTEXT = 256
LARGE_CONTEXT = 2048
# Each prompt has about 300 tokens. SmolLM2 makes a token of each digit, so the second
# looks short by its characters, and only the engine's refusal shows that it is not.
LONG_PROMPTS = {"words": "river " * 300, "digits": "1234567890" * 30}


@pytest.fixture(scope="module")
def llamas(tmp_path_factory):
    """The small server and the large one."""
    with Testbed(tmp_path_factory.mktemp("llamas")) as testbed:
        engines = [
            LlamaCpp(testbed, "--parallel", 1, "--ctx-size", context).start()
            for context in [SMALL_CONTEXT, LARGE_CONTEXT]
        ]
        yield [engine.wait_until_ready() for engine in engines]


@pytest.fixture(params=MODES)
def gateway(request, testbed, llamas):
    # Under this policy, every second request would go to the small server.
    tables = 'policy = "round-robin"\n'
    if request.param == "bare":
        tables += "".join(bare_engine_table(engine.url) for engine in llamas)
    testbed.write_config(tables)
    gateway = testbed.start_gateway()
    if request.param == "sidecar":
        for engine in llamas:
            testbed.start_sidecar(gateway.url, engine.url)
    gateway.wait_for_workers(2)
    return gateway


@pytest.fixture
def client(gateway):
    return Client(gateway.url, API_KEY, ENDPOINT)


@pytest.mark.parametrize("prompt", LONG_PROMPTS.values(), ids=LONG_PROMPTS)
def test_a_prompt_that_fits_only_the_larger_always_succeeds(gateway, client, prompt):
    for stream in [False, False, True, True] * 2:
        reply = client.send(CHAT, 2, stream=stream, prompt=prompt)
        assert reply.error is None, reply
    assert gateway.metric_sum("usher_requests_total", '"failed"') == 0
    assert gateway.metric_sum("usher_ejections_total") == 0


def test_short_prompts_still_reach_the_smaller(client, llamas):
    small, _ = llamas
    before = small.token_counters()
    for _ in range(4):
        assert client.send(CHAT, 2, stream=False, prompt="Hi").error is None
    assert small.token_counters() != before


def test_the_largest_context_is_listed_and_a_longer_prompt_is_refused(client):
    [model] = client.openai().models.list()
    assert model.max_model_len == LARGE_CONTEXT
    reply = client.send(CHAT, 2, stream=False, prompt="river " * 2 * LARGE_CONTEXT)
    assert reply.status == 400, reply
