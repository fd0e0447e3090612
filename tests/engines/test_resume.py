"""A stream that breaks off goes on with the very text that it would have had.

Both workers are the same server, each behind a connection that the test can cut. So no
server has to be started again. test_two_vllms.py and benches/resume.py kill servers.
"""

import contextlib

import openai
import pytest

from apis import CHAT, COMPLETIONS, MESSAGES, RESPONSES, TGI
from cut_answers import (
    THINKING_PROMPT,
    THINKING_TEMPLATE,
    assert_is_one_stream,
    read_answer,
    resumes,
    serving_worker,
)
from harness.forwarder import Forwarder
from harness.wait import eventually
from pools import Growth, Pool, assert_settles
from servers import LlamaCpp

only = pytest.mark.only
LIMIT = 24
RESUMABLE_APIS = {
    "vllm": [CHAT, COMPLETIONS, TGI, RESPONSES],
    "vllm-rust": [CHAT, COMPLETIONS, TGI],
    "sglang": [CHAT, COMPLETIONS, TGI],
    "llama-cpp": [CHAT, COMPLETIONS, TGI, MESSAGES],
}


class CuttablePool(Pool):
    """Two bare workers that both lead to `engine`."""

    def __init__(self, testbed, engine, forwarders):
        self.forwarders = {forwarder.url: forwarder for forwarder in forwarders}
        super().__init__(testbed, "bare", forwarders)

    def read_cut_answer(self, api, after_events, limit=LIMIT, **options):
        def cut():
            forwarder = self.forwarders[serving_worker(self.gateway)["url"]]
            forwarder.cut(reset=True)
            forwarder.restore()

        assert_settles(self.in_flight, 0)
        eventually(lambda: self.gateway.worker_values("state") == ["ready"] * 2)
        return read_answer(
            self.client, api, limit, fault=cut, after_events=after_events, **options
        )


@contextlib.contextmanager
def cuttable_pool(testbed, engine):
    with Forwarder(engine.address) as first, Forwarder(engine.address) as second:
        yield CuttablePool(testbed, engine, [first, second])


@only(*RESUMABLE_APIS)
def test_a_cut_answer_equals_the_uncut_one(testbed, engine, subtests):
    with cuttable_pool(testbed, engine) as pool:
        for api in RESUMABLE_APIS[engine.kind]:
            with subtests.test(api.name):
                usage = Growth(pool.usage)
                uncut = read_answer(pool.client, api, LIMIT)
                cut = pool.read_cut_answer(api, after_events=7)
                assert (cut.text, cut.tokens) == (uncut.text, uncut.tokens)
                assert_is_one_stream(api, cut)
                prompt_tokens, output_tokens = uncut.tokens
                usage.assert_reaches(
                    requests=2,
                    prompt_tokens=2 * prompt_tokens,
                    completion_tokens=2 * output_tokens,
                )
        assert resumes(pool.gateway) == {"ok": len(RESUMABLE_APIS[engine.kind])}


@only("vllm")
def test_an_answer_that_is_cut_inside_a_token_equals_the_uncut_one(testbed, engine):
    # vLLM holds back as many characters as could be the start of a stop word.
    options = {"stop": ["THE END"]}
    with cuttable_pool(testbed, engine) as pool:
        uncut = read_answer(pool.client, CHAT, LIMIT, **options)
        cut = pool.read_cut_answer(CHAT, after_events=7, **options)
        assert (cut.text, cut.tokens) == (uncut.text, uncut.tokens)
        assert resumes(pool.gateway) == {"ok": 1}


@only("ollama")
def test_ollama_is_not_asked_to_continue(testbed, engine):
    with cuttable_pool(testbed, engine) as pool:
        with pytest.raises(openai.APIError):
            pool.read_cut_answer(CHAT, after_events=3)
        assert resumes(pool.gateway) == {"engine": 1}


@only("llama-cpp")
def test_llama_cpp_goes_on_in_its_reasoning_and_after_it(testbed, engine):
    flags = ["--chat-template-file", THINKING_TEMPLATE]
    thinker = LlamaCpp(testbed, *flags).start().wait_until_ready()
    with cuttable_pool(testbed, thinker) as pool:
        options = {"limit": 40, "prompt": THINKING_PROMPT}
        uncut = read_answer(pool.client, CHAT, **options)
        assert uncut.reasoning and uncut.text
        # The first cut falls in the reasoning, and the second in the answer after it.
        for after_events in [4, 19]:
            cut = pool.read_cut_answer(CHAT, after_events, **options)
            assert (cut.reasoning, cut.text) == (uncut.reasoning, uncut.text)
            assert cut.tokens == uncut.tokens
        assert resumes(pool.gateway) == {"ok": 2}
