"""The fixtures that all the pytest suites share."""

import os

import pytest

from harness.postgres import INITDB, Postgres
from harness.processes import log_tails
from harness.testbed import Testbed

# Every server here is on loopback, so no client may use the machine's HTTP proxy.
os.environ["NO_PROXY"] = "*"
os.environ["no_proxy"] = "*"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Adds the end of each log in `tmp_path` to a failure, since CI keeps no files."""
    report = yield
    folder = item.funcargs.get("tmp_path")
    if report.failed and folder:
        report.sections += log_tails(folder)
    return report


@pytest.fixture
def testbed(tmp_path):
    """Starts the test's processes, and ends them after the test."""
    with Testbed(tmp_path) as testbed:
        yield testbed


@pytest.fixture(scope="module")
def postgres():
    if not INITDB:
        pytest.skip("PostgreSQL is not installed")
    with Postgres() as server:
        yield server
