"""Both versions have the same metrics, and the same JSON fields for events they share.

Dashboards, alerts and log pipelines depend on them. The same scenario runs once on each
binary, and the two results are compared.
"""

import json
import re
import signal
from collections import defaultdict
from dataclasses import dataclass

import requests

from calls import assert_serves, assert_whole, post_completion, spend, usage_total
from harness.client import call_text
from harness.gateway import API_KEY
from harness.testbed import Testbed, bare_engine_table, simulated_engine_command
from harness.wait import eventually

# The names of the metrics that have been added since the release.
ADDED_METRICS = {
    "usher_body_memory_bytes",
    "usher_budget_used_ratio",
    "usher_connections_displaced_total",
    "usher_fallback_dollars_per_day",
    "usher_fallback_dollars_today",
    "usher_fallback_requests_total",
    "usher_fallback_up",
    "usher_max_body_memory_bytes",
    "usher_resumed_streams_total",
    "usher_rollout_halted",
    "usher_rollout_proving",
    "usher_rollout_undecided",
    "usher_worker_lacks",
    "usher_worker_seconds_per_unit",
}
# The labels that older metrics have gained since the release.
ADDED_LABELS = {'outcome="budget_exceeded"'}
# The fields that have been added to log events since the release.
ADDED_LOG_FIELDS = {"pid"}
# This metric comes and goes with the timing of probes, so it cannot be compared.
TRANSIENT_METRICS = {"usher_worker_foreign_requests"}
# These metrics appear only once the gateway has learned their values.
LEARNED_METRICS = {"usher_worker_tokens_per_second", "usher_group_start_seconds"}
# Both logs need an event that starts with each of these, or the comparison is empty.
EXPECTED_EVENTS = [
    "gateway: the gateway is up",
    "gateway: joined",
    "gateway: ready",
    "gateway: routed",
    "gateway: proxied",
    "gateway: completed",
    "gateway: a key was",
    "gateway: a new signing key",
    "gateway: the config has been reloaded",
    "gateway: removed:",
    "sidecar: the sidecar is up",
    "sidecar: joined",
    "sidecar: completed",
    "sidecar: draining",
    "sidecar: left the pool",
]


@dataclass
class Telemetry:
    """What one version has shown, without the values that differ between runs."""

    # Each metric's type, such as "counter", by the metric's name.
    metric_types: dict
    # Each series, such as `usher_workers{endpoint="llm",state="ready"}`.
    series: set
    # The sets of fields that each event was logged with, by the event.
    log_fields: dict


def is_ignored(name):
    family = re.sub("_(bucket|sum|count)$", "", name)
    return bool({name, family} & (ADDED_METRICS | TRANSIENT_METRICS))


def metric_types(gateway):
    page = call_text(f"{gateway.admin_url}/metrics")
    types = re.findall(r"^# TYPE (\S+) (\S+)$", page, re.MULTILINE)
    return {name: kind for name, kind in types if not is_ignored(name)}


def series_of(gateway):
    """Returns the series, with their labels sorted and with workers' ids masked."""
    found = set()
    for series in gateway.metrics():
        name, _, label_text = series.partition("{")
        label_text = re.sub(r'worker=".*?"', 'worker="*"', label_text)
        labels = sorted(re.findall(r'\w+=".*?"', label_text))
        if not is_ignored(name) and not ADDED_LABELS.intersection(labels):
            found.add(f"{name}{{{','.join(labels)}}}")
    return found


def log_fields(*servers):
    """Returns the level, and the fields' names and types, of each event in the logs.

    An event is the server's role and the message, with numbers and ids masked.
    """
    fields_by_event = defaultdict(set)
    for server in servers:
        for line in server.log.read_text().splitlines():
            entry = json.loads(line)
            message = re.sub(r"\S*\d\S*", "*", entry["message"])
            fields = [
                f"{name}: {type(value).__name__}"
                for name, value in entry.items()
                if name not in ADDED_LOG_FIELDS
            ]
            shape = (entry["level"], *sorted(fields))
            fields_by_event[f"{server.name}: {message}"].add(shape)
    return fields_by_event


def run_scenario(testbed, binary):
    """Runs a pool with a sidecar, a bare engine and a launched worker."""
    engine = testbed.start_engine()
    testbed.write_config(f"""
        [[endpoints]]
        name = "bare"
        {bare_engine_table(testbed.start_engine().url)}
        [[endpoints]]
        name = "launched"
        scaling = {{ min_workers = 1, max_price_per_hour = 2, benchmark = false }}
        [[endpoints.groups]]
        name = "local"
        provider = "process"
        command = {simulated_engine_command()}
        price = 1
    """)
    gateway = testbed.start_gateway("--log-format=json", binary=binary)
    sidecar = testbed.start_sidecar(
        gateway.url, engine.url, "--log-format=json", binary=binary
    )
    gateway.wait_for_workers(3)

    assert_serves(gateway)
    for endpoint in ["llm", "bare", "launched"]:
        load = ["--requests", 8, "--max-tokens", 16]
        testbed.run_load(*gateway.ticket_flags(endpoint), *load)
    # A ticket is spent, and then three requests are refused: for that ticket, for a
    # wrong key and for an unknown endpoint.
    ticket = gateway.ticket()
    assert_whole(spend(ticket, stream=True))
    assert not spend(ticket).ok
    assert not post_completion(gateway.url, "wrong").ok
    unknown = {"endpoint": "unknown", "api_key": API_KEY}
    assert not requests.post(f"{gateway.url}/route/", json=unknown).ok
    gateway.admin_command("keys", "create", "team")
    gateway.admin_command("keys", "rotate-signing-key")
    gateway.process.send_signal(signal.SIGHUP)
    eventually(lambda: "has been reloaded" in gateway.log.read_text())

    def has_settled():
        speeds = [
            series
            for series in gateway.metrics()
            if series.startswith("usher_worker_tokens_per_second")
        ]
        is_idle = gateway.worker_values("in_flight") == [0, 0, 0]
        has_learned = LEARNED_METRICS <= metric_types(gateway).keys()
        return is_idle and has_learned and len(speeds) == 3

    # That is 2 from `assert_serves`, 8 for each of three endpoints, and 1 stream.
    eventually(lambda: usage_total(gateway, "requests") == 27)
    eventually(has_settled)
    types = metric_types(gateway)
    series = series_of(gateway)

    sidecar.process.terminate()
    assert sidecar.process.wait(60) == 0
    assert gateway.stop() == 0
    return Telemetry(types, series, log_fields(gateway, sidecar))


def test_metrics_and_log_fields_are_the_same(tmp_path, binaries):
    results = {}
    for version, binary in binaries.items():
        (tmp_path / version).mkdir()
        with Testbed(tmp_path / version) as testbed:
            results[version] = run_scenario(testbed, binary)
    old = results["old"]
    new = results["new"]

    assert new.metric_types == old.metric_types
    assert new.series == old.series

    # Some events depend on timing, so only those in both logs can be compared.
    shared_events = old.log_fields.keys() & new.log_fields.keys()
    for start in EXPECTED_EVENTS:
        assert any(event.startswith(start) for event in shared_events), start
    for event in sorted(shared_events):
        assert new.log_fields[event] == old.log_fields[event], event
