import os

import pytest


def unavailable(reason):
    """Skip a test that this machine cannot run. In CI, nothing may be missing."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)
