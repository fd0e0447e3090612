"""Fixtures for the tests of the mock clouds, and of usher's providers on them."""

import pytest

from renting import group_table, write_config
from runpod import RunPod
from vast import Vast


@pytest.fixture(params=[Vast, RunPod], ids=lambda kind: kind.name)
def cloud(request, tmp_path):
    """Each mock cloud in turn. The test fails if a call broke the cloud's contract.

    The rate limits are off, since keeping to them would make every test slow.
    """
    with request.param(tmp_path) as cloud:
        cloud.has_rate_limits = False
        yield cloud
    assert cloud.violations == []


@pytest.fixture
def rent(cloud, testbed):
    """A function that starts a gateway, which keeps `workers` rented from the cloud.

    Its other arguments change the keys of the group.
    """

    def start(workers=1, **changes):
        write_config(testbed, group_table(cloud, **changes), min_workers=workers)
        return testbed.start_gateway()

    return start
