"""The compilers that the kernels' checks need. In CI a missing one is a failure."""

import os

import pytest


def unavailable(reason):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
