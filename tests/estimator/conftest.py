"""The estimator's tests run twice on the CPU: as a new process would run them, and with the kernels started."""

import pytest

from pca_gpu.planning import devices


@pytest.fixture(autouse=True, params=["default", "warm"])
def kernel_setting(request, monkeypatch):
    if "device" in request.fixturenames:
        request.getfixturevalue("device")  # first, since it sets the same variable
    if request.param == "default":
        monkeypatch.delenv("PCA_GPU_WARM", raising=False)
        for each in devices.KERNELS, devices.GPU:  # so that no earlier test has paid for them
            monkeypatch.setattr(each, "lost_seconds", 0.0)
            monkeypatch.setattr(each, "n_jobs", 0)


def pytest_collection_modifyitems(items):
    """A GPU that was asked for by name is used either way, so its tests run once."""

    def is_repeat(item):
        params = item.callspec.params if hasattr(item, "callspec") else {}
        return params.get("kernel_setting") == "default" and params.get("device", "cpu") != "cpu"

    items[:] = [item for item in items if not is_repeat(item)]
