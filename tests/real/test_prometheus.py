"""promtool accepts the metrics page, and a real Prometheus stores what it says."""

import json
import subprocess

import requests
from common import free_address
from conftest import eventually, needed_program


def test_the_page_passes_the_linter_and_is_scraped(pool, load):
    promtool, prometheus = needed_program("promtool"), needed_program("prometheus")
    pool.add_simulated_worker()
    load(*pool.target, "--requests", 10, "--max-tokens", 7)
    subprocess.run([promtool, "check", "metrics"], input=requests.get(f"{pool.admin}/metrics").content, check=True)

    job = {"job_name": "usher", "scrape_interval": "1s", "static_configs": [{"targets": [pool.admin[7:]]}]}
    (pool.folder / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
    address = free_address()
    pool.start(
        prometheus, "--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}"
    )

    def values(query):
        reply = requests.get(f"http://{address}/api/v1/query", params={"query": query})
        return [float(series["value"][1]) for series in reply.json()["data"]["result"]] if reply.ok else []

    eventually(lambda: values('usher_tokens_total{endpoint="llm",kind="completion"}') == [70])
    expected = {
        'usher_route_requests_total{endpoint="llm",outcome="ok"}': 10,
        'usher_route_duration_seconds_bucket{le="+Inf"}': 10,
        'usher_time_to_first_token_seconds_count{endpoint="llm"}': 10,
        'usher_workers{endpoint="llm",state="ready"}': 1,
        'usher_worker_in_flight{endpoint="llm",worker=~".+"}': 0,
        'usher_queue_depth{endpoint="llm"}': 0,
        'usher_price_per_hour{endpoint="llm"}': 0,
    }
    assert {query: values(query) for query in expected} == {query: [value] for query, value in expected.items()}
