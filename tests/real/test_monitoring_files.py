"""The alert rules and the Grafana dashboard in config/ are valid.

They pass promtool, and they name only metrics that a real gateway has.
"""

import json
import re
import subprocess
from collections import defaultdict
from pathlib import Path

import pytest
import requests
import yaml

from harness.programs import REPOSITORY
from harness.testbed import simulated_engine_command
from harness.wait import eventually
from installed import needed_program

CONFIG = REPOSITORY / "config"
RULE_TESTS = Path(__file__).with_name("alerts.test.yml")
RULE_GROUPS = yaml.safe_load((CONFIG / "alerts.yml").read_text())["groups"]
RULES = [rule for group in RULE_GROUPS for rule in group["rules"]]
GRAFANA = json.loads((CONFIG / "grafana.json").read_text())
GRAFANA_COLUMNS = 24


def promtool(*arguments):
    subprocess.run([needed_program("promtool"), *arguments], check=True)


def grafana_queries():
    """Returns the PromQL of all panels and variables, as Grafana would send it."""
    queries = []
    for panel in GRAFANA["panels"]:
        queries += [target["expr"] for target in panel.get("targets", [])]
    for variable in GRAFANA["templating"]["list"]:
        if variable["type"] == "query":
            # `label_values` is Grafana's own function, so PromQL has to replace it.
            label_values = r"label_values\((.*), (\w+)\)"
            queries.append(
                re.sub(label_values, r"count by (\2) (\1)", variable["query"])
            )
    values = {"job": "usher", "endpoint": ".+", "__rate_interval": "1m"}
    return [
        re.sub(r"\$(\w+)", lambda name: values[name[1]], query) for query in queries
    ]


def scrape_label_sets(gateway):
    """Returns the labels of each series on the metrics page, by the metric's name."""
    label_sets = defaultdict(list)
    for series in gateway.metrics():
        name, _, labels = series.partition("{")
        label_sets[name].append(dict(re.findall(r'(\w+)="(.*?)"', labels)))
    return dict(label_sets)


@pytest.fixture
def label_sets(testbed, gateway):
    """The label sets of a gateway that has launched a worker and served requests."""
    gateway.serve(f"""
        scaling = {{ min_workers = 1, max_price_per_hour = 2, benchmark = false }}
        [[endpoints.groups]]
        name = "local"
        provider = "process"
        command = {simulated_engine_command()}
        price = 1
        [[teams]]
        name = "search"
        dollars_per_month = 500
    """)
    eventually(lambda: requests.get(f"{gateway.url}/readyz/llm").ok)
    testbed.run_load(*gateway.ticket_flags(), "--requests", 8, "--max-tokens", 16)
    # These two metrics appear only once the gateway has learned their values.
    learned = {"usher_worker_tokens_per_second", "usher_group_start_seconds"}
    eventually(lambda: learned <= scrape_label_sets(gateway).keys())
    return scrape_label_sets(gateway)


def test_the_rules_are_valid_and_pass_their_own_tests():
    promtool("check", "rules", "--lint-fatal", CONFIG / "alerts.yml")
    promtool("test", "rules", RULE_TESTS)


def test_every_alert_is_tested_both_firing_and_quiet():
    tests = yaml.safe_load(RULE_TESTS.read_text())["tests"]
    checks = [check for test in tests for check in test["alert_rule_test"]]
    tested = {(check["alertname"], "exp_alerts" in check) for check in checks}
    alerts = [rule["alert"] for rule in RULES if "alert" in rule]
    assert tested == {(alert, fires) for alert in alerts for fires in (True, False)}


def test_every_grafana_query_parses(tmp_path):
    rules = [
        {"record": f"query_{number}", "expr": query}
        for number, query in enumerate(grafana_queries())
    ]
    (tmp_path / "queries.yml").write_text(
        json.dumps({"groups": [{"name": "grafana", "rules": rules}]})
    )
    promtool("check", "rules", tmp_path / "queries.yml")


def test_every_grafana_panel_has_its_own_place_and_follows_the_chosen_data_source():
    cells = []
    for panel in GRAFANA["panels"]:
        x, y, width, height = (panel["gridPos"][key] for key in "xywh")
        cells += [
            (column, row)
            for column in range(x, x + width)
            for row in range(y, y + height)
        ]
        assert x + width <= GRAFANA_COLUMNS
        if panel["type"] != "row":
            assert panel["datasource"]["uid"] == "${datasource}"
    assert len(set(cells)) == len(cells)
    assert len({panel["id"] for panel in GRAFANA["panels"]}) == len(GRAFANA["panels"])


def test_every_metric_label_and_label_value_that_they_name_exists(label_sets):
    for query in grafana_queries() + [rule["expr"] for rule in RULES]:
        # The recorded rate has the labels of the proxy's counter.
        query = query.replace(
            "job_endpoint_outcome:usher_calls:rate5m", "usher_proxy_requests_total"
        )
        labels = {"job", "instance"}
        for name, matchers in re.findall(r"\b(usher_\w+)(\{.*?\})?", query):
            assert name in label_sets, query
            labels.update(*label_sets[name])
            for label, pattern in re.findall(r'(\w+)=~?"(.*?)"', matchers):
                # Prometheus adds the label `job` itself.
                if label == "job":
                    continue
                values = [own[label] for own in label_sets[name] if label in own]
                for choice in pattern.split("|"):
                    exists = any(re.fullmatch(choice, value) for value in values)
                    assert exists, (choice, query)
        for grouping in re.findall(r"\b(?:by|on) \((.*?)\)", query):
            assert set(grouping.split(", ")) <= labels, query
