"""Starts the real servers, and reads what each knows about its own work.

A class holds everything that differs between the servers, so that the tests need not.
"""

import os
import signal
from pathlib import Path

import pytest

from harness.client import call, call_text, metrics
from harness.ports import free_address, port_of
from harness.processes import Server
from harness.procfs import process_tree
from harness.programs import REPOSITORY
from harness.wait import eventually

START = Path(__file__).with_name("start")
MODELS_FOLDER = Path(os.environ.get("MODELS_FOLDER", "/not-set"))
# SmolLM2's own chat template has no tools. This one also shows an example call, which
# so small a model needs before it makes one itself.
TOOL_TEMPLATE = REPOSITORY / "tests/real/tools.jinja"
# test_faults.py runs ten streams at once, so that one kill is enough for each server.
SLOTS = 12
START_TIMEOUT_SECONDS = 300


class Engine(Server):
    """A real server of a model. Making one skips the test if it is not installed."""

    # The server's name for `start`, and in the ids of tests.
    kind: str
    # What usher should detect.
    backend: str
    model = "smol"
    stated_slots = None
    context_tokens = 2048
    # A route whose reply has the server's version in it.
    version_path: str
    health_path = "/health"
    # The server refuses a request when it has this many, or never if this is None.
    refuses_at = None
    # A request option that the server refuses.
    bad_option = {"top_p": -1}

    def __init__(self, owner, *flags):
        """`flags` go to the server, and override the class's own."""
        for needed in [self.weights(), self.marker()]:
            if not needed.exists():
                pytest.skip(f"{self.kind} or its model is not installed; run .ci/tools")
        address = free_address()
        command = [START, self.kind, port_of(address), *self.flags(), *flags]
        super().__init__(owner, self.kind, address, command)
        # A killed server leaves its temporary files behind.
        self.env = {"TMPDIR": str(owner.folder)}

    def weights(self):
        return Path(os.environ.get("SMOLLM2_GGUF", "/not-set"))

    def marker(self):
        """Returns a path that exists if the server is installed."""
        folder = os.environ.get("ENGINES_FOLDER", "/not-set")
        return Path(folder, self.backend, "installed")

    def flags(self):
        return []

    def wait_until_ready(self):
        def answers():
            if self.process.poll() is not None:
                raise RuntimeError(
                    f"{self.kind} ended:\n{self.log.read_text()[-3000:]}"
                )
            return call_text(self.url + self.health_path) is not None

        eventually(answers, START_TIMEOUT_SECONDS, interval=0.2)
        return self

    def metric_sum(self, name):
        """Returns the sum of all the series of one of the server's own metrics."""
        series = metrics(self.url).items()
        return int(sum(value for text, value in series if text.split("{")[0] == name))

    def open_requests(self):
        """Returns how many requests the server says are running or waiting."""
        raise NotImplementedError

    def token_counters(self):
        """Returns the server's own totals, named as the columns of usher's usage."""
        raise NotImplementedError

    def children(self, containing):
        """Returns the ids of the descendants that have this in their command line."""
        return [
            pid
            for pid in process_tree(self.process.pid)[1:]
            if containing in Path(f"/proc/{pid}/cmdline").read_text()
        ]


class Vllm(Engine):
    kind = "vllm"
    backend = "vllm"
    version_path = "/version"
    refuses_at = SLOTS + 4

    def flags(self):
        return [
            *["--max-num-seqs", SLOTS, "--max-num-queued-reqs", self.refuses_at],
            *["--enable-auto-tool-choice", "--tool-call-parser", "hermes"],
            *["--chat-template", TOOL_TEMPLATE],
        ]

    def open_requests(self):
        running = self.metric_sum("vllm:num_requests_running")
        return running + self.metric_sum("vllm:num_requests_waiting")

    def token_counters(self):
        return {
            "prompt_tokens": self.metric_sum("vllm:prompt_tokens_total"),
            "completion_tokens": self.metric_sum("vllm:generation_tokens_total"),
        }

    def signal_core(self, number):
        """Signals the process that runs the model, and not the API server."""
        [core] = self.children("VLLM::EngineCore")
        os.kill(core, number)


class VllmRust(Vllm):
    """vLLM with its API server in Rust, in place of the one in Python."""

    kind = "vllm-rust"


class Sglang(Engine):
    kind = "sglang"
    backend = "sglang"
    stated_slots = SLOTS
    version_path = "/server_info"
    refuses_at = 2 * SLOTS

    def flags(self):
        return [
            *["--max-running-requests", SLOTS, "--max-queued-requests", SLOTS],
            *["--tool-call-parser", "qwen", "--chat-template", TOOL_TEMPLATE],
        ]

    def open_requests(self):
        # The gauges in /metrics are updated only every 40 steps.
        [load] = call(f"{self.url}/v1/loads")["loads"]
        return load["num_running_reqs"] + load["num_waiting_reqs"]

    def token_counters(self):
        return {
            "prompt_tokens": self.metric_sum("sglang:prompt_tokens_total"),
            "completion_tokens": self.metric_sum("sglang:generation_tokens_total"),
        }


class Ollama(Engine):
    kind = "ollama"
    backend = "ollama"
    model = "smol:latest"
    context_tokens = 512
    version_path = "/api/version"
    health_path = "/"
    bad_option = {"temperature": "hot"}

    def __init__(self, owner, **variables):
        super().__init__(owner)
        self.env |= {
            "OLLAMA_MODELS": str(owner.folder / f"models-{self.port}"),
            "OLLAMA_NUM_PARALLEL": str(SLOTS),
            # `open_requests` reads the debug log.
            "OLLAMA_DEBUG": "1",
            **variables,
        }

    def wait_until_ready(self):
        super().wait_until_ready()
        self.create_model("smol")
        return self

    def create_model(self, name):
        client = self.owner.start(START, "ollama", self.port, "create", name)
        assert client.wait() == 0, client.log.read_text()

    def open_requests(self):
        # Ollama has no gauges. Its scheduler logs each time that a request takes the
        # loaded model, and each time that one gives it back.
        log = self.log.read_text(errors="replace")
        taken = log.count("evaluating already loaded") + log.count(
            "finished setting up"
        )
        return taken - log.count("context for request finished")

    def token_counters(self):
        return {}

    def runners(self):
        """Returns the ids of the processes that each run one loaded model."""
        return self.children("--model")

    def kill_runners(self):
        for runner in self.runners():
            os.kill(runner, signal.SIGKILL)


class LlamaCpp(Engine):
    kind = "llama-cpp"
    backend = "llama-cpp"
    stated_slots = SLOTS
    version_path = "/props"
    bad_option = {"repeat_last_n": -5}

    def marker(self):
        return Path(os.environ.get("LLAMA_SERVER", "/not-set"))

    def flags(self):
        return [
            *["--parallel", SLOTS, "--ctx-size", SLOTS * self.context_tokens],
            *["--jinja", "--chat-template-file", TOOL_TEMPLATE],
            *["--embeddings", "--pooling", "mean"],
        ]

    def open_requests(self):
        # llama.cpp looks whether the client of a plain request has left only after a
        # second without other calls. Polling its gauges would prevent that.
        log = self.log.read_text(errors="replace")
        return log.count("| processing task") - log.count("| stop processing")

    def token_counters(self):
        # The counter of prompt tokens is of no use here: it leaves out cached ones.
        return {"completion_tokens": self.metric_sum("llamacpp:tokens_predicted_total")}


class Embedder(LlamaCpp):
    kind = "embedder"
    model = "sentence-transformers/all-MiniLM-L6-v2"

    def weights(self):
        return MODELS_FOLDER / self.model / "model.gguf"

    def flags(self):
        return []


class Reranker(Embedder):
    kind = "reranker"
    model = "cross-encoder/ms-marco-MiniLM-L6-v2"


class Whisper(Engine):
    """Whisper in `transformers serve`, which refuses any other name for its model."""

    kind = "whisper"
    model = "openai/whisper-tiny"

    def weights(self):
        return MODELS_FOLDER / self.model / "model.safetensors"

    def marker(self):
        folder = os.environ.get("ENGINES_FOLDER", "/not-set")
        return Path(folder, "transformers", "installed")


# These serve SmolLM2, and each runs the tests that take the fixture `engine`.
ENGINES = [Vllm, VllmRust, Sglang, Ollama, LlamaCpp]
