"""Fixtures for the checks that usher works together with its last release.

"Old" is the released binary, which USHER_RELEASED names and .ci/released builds. "New"
is the binary under test, which USHER names.
"""

import os

import pytest

from harness.programs import USHER


@pytest.fixture
def binaries():
    """The paths of the two binaries, under the keys "old" and "new"."""
    released = os.environ.get("USHER_RELEASED")
    if not released:
        pytest.skip("$USHER_RELEASED does not name the released binary")
    return {"old": os.path.abspath(released), "new": USHER}
