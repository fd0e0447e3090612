"""The alert rules and the Grafana dashboard in config/ hold against promtool and a real gateway's metrics."""

import json
import re
import subprocess
from pathlib import Path

import pytest
import requests
import yaml
from conftest import KEY, USHER, Gateway, eventually, needed_program

CONFIG = Path(__file__).parents[2] / "config"
RULE_TESTS = Path(__file__).with_name("alerts.test.yml")
RULES = [rule for group in yaml.safe_load((CONFIG / "alerts.yml").read_text())["groups"] for rule in group["rules"]]
GRAFANA = json.loads((CONFIG / "grafana.json").read_text())


def promtool(*arguments):
    subprocess.run([needed_program("promtool"), *arguments], check=True)


def grafana_queries():
    """The queries of panels and variables, as Grafana would send them."""
    queries = [target["expr"] for panel in GRAFANA["panels"] for target in panel.get("targets", [])]
    variables = [variable["query"] for variable in GRAFANA["templating"]["list"] if variable["type"] == "query"]
    queries += [re.sub(r"label_values\((.*), (\w+)\)", r"count by (\2) (\1)", query) for query in variables]
    values = {"job": "usher", "endpoint": ".+", "__rate_interval": "1m"}
    return [re.sub(r"\$(\w+)", lambda variable: values[variable[1]], query) for query in queries]


@pytest.fixture
def series(tmp_path, load):
    """The label sets of each metric, from a gateway that has launched a worker and served requests."""
    tables = f"""
        scaling = {{ min_workers = 1, max_price_per_hour = 2, benchmark = false }}
        [[endpoints.groups]]
        name = "local"
        provider = "process"
        command = {json.dumps([USHER, "engine", "--listen", "{port}"])}
        price = 1
    """

    def scrape():
        found = {}
        for name, labels in re.findall(r"^(\w+)(\S*) ", requests.get(f"{gateway.admin}/metrics").text, re.MULTILINE):
            found.setdefault(name, []).append(dict(re.findall(r'(\w+)="(.*?)"', labels)))
        return found

    with Gateway(tmp_path) as gateway:
        gateway.serve(tables)
        eventually(lambda: requests.get(f"{gateway.url}/readyz/llm").ok)
        load("--gateway", gateway.listen, "--endpoint", "llm", "--api-key", KEY, "--requests", 8, "--max-tokens", 16)
        eventually(lambda: {"usher_worker_tokens_per_second", "usher_group_start_seconds"} <= scrape().keys())
        return scrape()


def test_the_rules_are_valid_and_pass_their_own_tests():
    promtool("check", "rules", "--lint-fatal", CONFIG / "alerts.yml")
    promtool("test", "rules", RULE_TESTS)


def test_every_alert_is_tested_both_firing_and_quiet():
    checks = [check for test in yaml.safe_load(RULE_TESTS.read_text())["tests"] for check in test["alert_rule_test"]]
    tested = {(check["alertname"], "exp_alerts" in check) for check in checks}
    assert tested == {(rule["alert"], fires) for rule in RULES if "alert" in rule for fires in (True, False)}


def test_every_grafana_query_parses(tmp_path):
    rules = [{"record": f"query_{number}", "expr": query} for number, query in enumerate(grafana_queries())]
    (tmp_path / "queries.yml").write_text(json.dumps({"groups": [{"name": "grafana", "rules": rules}]}))
    promtool("check", "rules", tmp_path / "queries.yml")


def test_every_grafana_panel_has_its_own_place_and_follows_the_chosen_data_source():
    cells = []
    for panel in GRAFANA["panels"]:
        x, y, width, height = (panel["gridPos"][key] for key in "xywh")
        cells += [(column, row) for column in range(x, x + width) for row in range(y, y + height)]
        assert x + width <= 24 and (panel["type"] == "row" or panel["datasource"]["uid"] == "${datasource}")
    assert len(set(cells)) == len(cells)
    assert len({panel["id"] for panel in GRAFANA["panels"]}) == len(GRAFANA["panels"])


def test_every_metric_label_and_label_value_that_they_name_exists(series):
    for query in grafana_queries() + [rule["expr"] for rule in RULES]:
        # The recorded rate has the labels of the proxy's counter.
        query = query.replace("job_endpoint_outcome:usher_calls:rate5m", "usher_proxy_requests_total")
        labels = {"job", "instance"}
        for name, matchers in re.findall(r"\b(usher_\w+)(\{.*?\})?", query):
            assert name in series, query
            labels.update(*series[name])
            for label, pattern in re.findall(r'(\w+)=~?"(.*?)"', matchers):
                values = [own[label] for own in series[name] if label in own]
                for choice in pattern.split("|"):
                    assert label == "job" or any(re.fullmatch(choice, value) for value in values), (choice, query)
        for grouping in re.findall(r"\b(?:by|on) \((.*?)\)", query):
            assert set(grouping.split(", ")) <= labels, query
