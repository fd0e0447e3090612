"""One round of trial.py on each cloud. The file sorts first, since it takes longest."""

import pytest

from runpod import RunPod
from trial_round import run_round
from vast import Vast


@pytest.mark.parametrize("kind", [Vast, RunPod], ids=lambda kind: kind.name)
def test_kills_leave_no_orphan_and_keep_the_budget(kind, tmp_path):
    assert run_round(kind, 1, tmp_path).problems == []
