"""The gateway's spans decode with OpenTelemetry's own protobuf package, and join the
client's trace and the engine's."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import requests
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
)
from opentelemetry.proto.trace.v1.trace_pb2 import Status

from harness.gateway import API_KEY, ENDPOINT
from harness.ports import free_address
from harness.testbed import bare_engine_table
from harness.wait import eventually

TRACE_ID = "4bf92f3577b34da6a3ce929d0e0e4736"
CLIENT_SPAN_ID = "00f067aa0ba902b7"
PROMPT = "a confidential prompt"


@contextlib.contextmanager
def http_server(answer_post):
    """Serves `answer_post(headers, body) -> (status, bytes)`, and a model list."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply(200, json.dumps({"data": [{"id": "mock"}]}).encode())

        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            self.reply(*answer_post(self.headers, body))

        def reply(self, status, body):
            self.send_response(status)
            self.send_header("content-type", "application/json")
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def start_gateway(testbed, **variables):
    gateway = testbed.new_gateway()
    gateway.env = variables
    gateway.start().wait_until_up()
    return gateway


def ask(gateway, sampled=True):
    return requests.post(
        f"{gateway.url}/v1/completions",
        json={"model": ENDPOINT, "prompt": PROMPT, "max_tokens": 2},
        headers={
            "authorization": f"Bearer {API_KEY}",
            "traceparent": f"00-{TRACE_ID}-{CLIENT_SPAN_ID}-0{int(sampled)}",
        },
        timeout=60,
    )


def attributes(span):
    return {
        each.key: getattr(each.value, each.value.WhichOneof("value"))
        for each in span.attributes
    }


@pytest.mark.parametrize("has_sidecars", [False, True])
def test_spans_join_the_clients_trace_and_the_engines(testbed, has_sidecars):
    exports, engine_parents = [], []

    def collect(_headers, body):
        exports.append(body)
        return 200, b""

    def fail_once_then_answer(headers, body):
        if PROMPT.encode() in body:
            engine_parents.append(headers["traceparent"])
            if len(engine_parents) == 1:
                return 500, json.dumps({"error": f"cannot read {PROMPT}"}).encode()
        usage = {"prompt_tokens": 3, "completion_tokens": 2}
        choice = {"text": "an answer", "finish_reason": "stop"}
        return 200, json.dumps({"choices": [choice], "usage": usage}).encode()

    with (
        http_server(collect) as collector,
        http_server(fail_once_then_answer) as first,
        http_server(fail_once_then_answer) as second,
    ):
        bare = [] if has_sidecars else [first, second]
        testbed.write_config("".join(bare_engine_table(url) for url in bare))
        gateway = start_gateway(testbed, OTEL_EXPORTER_OTLP_ENDPOINT=collector)
        for url in [first, second] if has_sidecars else []:
            testbed.start_sidecar(gateway.url, url)
        gateway.wait_for_workers(2)
        reply = ask(gateway)
        assert reply.ok and ask(gateway, sampled=False).ok
        eventually(lambda: gateway.status()["endpoints"][0]["recent"]["requests"] == 2)
        assert gateway.stop() == 0

    resources = [
        resource
        for body in exports
        for resource in ExportTraceServiceRequest.FromString(body).resource_spans
    ]
    assert attributes(resources[0].resource)["service.name"] == "usher"
    spans = [
        span for each in resources for scope in each.scope_spans for span in scope.spans
    ]
    assert {span.trace_id.hex() for span in spans} == {TRACE_ID}
    assert all(span.start_time_unix_nano <= span.end_time_unix_nano for span in spans)
    [request] = [span for span in spans if span.name == "usher.request"]
    assert request.parent_span_id.hex() == CLIENT_SPAN_ID
    assert attributes(request)["usher.request_id"] == reply.headers["x-request-id"]
    assert attributes(request)["gen_ai.usage.output_tokens"] == 2
    assert attributes(request)["usher.usage.estimated"] is False

    children = [span for span in spans if span.parent_span_id == request.span_id]
    names = ["usher.queue", "usher.pick", "usher.attempt"]
    assert [span.name for span in children] == names * 2
    attempts = children[2::3]
    assert engine_parents[:2] == [
        f"00-{TRACE_ID}-{span.span_id.hex()}-01" for span in attempts
    ]
    assert engine_parents[2].endswith("-00")
    assert [span.status.code for span in attempts] == [
        Status.STATUS_CODE_ERROR,
        Status.STATUS_CODE_UNSET,
    ]
    for private in [PROMPT, "an answer", API_KEY]:
        assert private.encode() not in b"".join(exports)


@pytest.mark.parametrize("collector_is", ["down", "hung"])
def test_requests_go_on_without_the_collector(testbed, collector_is):
    test_has_ended = threading.Event()

    def hang(_headers, _body):
        test_has_ended.wait()
        return 200, b""

    with http_server(hang) as hung:
        collector = hung if collector_is == "hung" else f"http://{free_address()}"
        testbed.write_config(bare_engine_table(testbed.start_engine().url))
        # An export outlasts the test, and the queue is full after four requests.
        gateway = start_gateway(
            testbed,
            OTEL_EXPORTER_OTLP_ENDPOINT=collector,
            OTEL_EXPORTER_OTLP_TIMEOUT="600000",
            OTEL_BSP_MAX_QUEUE_SIZE="16",
            OTEL_BSP_SCHEDULE_DELAY="10",
        )
        gateway.wait_for_workers(1)
        try:
            assert all(ask(gateway).ok for _ in range(40))
            assert gateway.stop() == 0
        finally:
            test_has_ended.set()
