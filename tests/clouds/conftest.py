"""Fixtures for the tests of the mock clouds, and of usher's providers on them."""

import pytest

from runpod import RunPod
from vast import Vast


@pytest.fixture(params=[Vast, RunPod], ids=lambda kind: kind.name)
def cloud(request, tmp_path):
    """Each mock cloud in turn. The test fails if a call broke the cloud's contract."""
    with request.param(tmp_path) as cloud:
        yield cloud
    assert cloud.violations == []
