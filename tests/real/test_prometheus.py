"""promtool accepts the metrics page, and a real Prometheus stores what it says."""

import json
import subprocess

import requests

from harness.ports import free_address
from harness.wait import eventually
from installed import needed_program


def start_prometheus(testbed, target_address):
    """Starts a Prometheus that scrapes one address every second. Returns its URL."""
    job = {
        "job_name": "usher",
        "scrape_interval": "1s",
        "static_configs": [{"targets": [target_address]}],
    }
    (testbed.folder / "prometheus.yml").write_text(
        json.dumps({"scrape_configs": [job]})
    )
    address = free_address()
    testbed.start(
        needed_program("prometheus"),
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        f"--web.listen-address={address}",
    )
    return f"http://{address}"


def test_the_page_passes_the_linter_and_is_scraped(testbed, pool):
    lint = [needed_program("promtool"), "check", "metrics"]
    pool.add_simulated_worker()
    testbed.run_load(*pool.gateway.ticket_flags(), "--requests", 10, "--max-tokens", 7)
    page = requests.get(f"{pool.gateway.admin_url}/metrics").content
    subprocess.run(lint, input=page, check=True)

    prometheus = start_prometheus(testbed, pool.gateway.admin_address)

    def values(query):
        reply = requests.get(f"{prometheus}/api/v1/query", params={"query": query})
        if not reply.ok:
            return []
        return [float(series["value"][1]) for series in reply.json()["data"]["result"]]

    tokens = 'usher_tokens_total{endpoint="llm",kind="completion"}'
    eventually(lambda: values(tokens) == [70])
    expected = {
        'usher_route_requests_total{endpoint="llm",outcome="ok"}': [10],
        'usher_route_duration_seconds_bucket{le="+Inf"}': [10],
        'usher_time_to_first_token_seconds_count{endpoint="llm"}': [10],
        'usher_workers{endpoint="llm",state="ready"}': [1],
        'usher_worker_in_flight{endpoint="llm",worker=~".+"}': [0],
        'usher_queue_depth{endpoint="llm"}': [0],
        'usher_price_per_hour{endpoint="llm"}': [0],
    }
    assert {query: values(query) for query in expected} == expected
