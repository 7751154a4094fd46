import sys
from importlib import import_module

from pca_gpu.doctor import examine
from tests.cuda.stand_in import installed


def findings():
    return {finding.subject: finding for finding in examine()}


def test_each_device_gives_the_known_answers(gpu):
    found = findings()
    assert found["cpu"].ok, found["cpu"]
    assert found[gpu.name].ok, found[gpu.name]
    assert gpu.description in found[gpu.name].detail


def test_a_gpu_that_gives_wrong_answers_is_an_essential_failure(monkeypatch):
    with installed(n_gpus=2) as machine:
        import cupy

        blas = import_module("pca_gpu.backends.cuda.blas")

        def slightly_wrong(left, right, out, multiply=blas.multiply, **factors):
            multiply(left, right, out, **factors)
            if out.dtype == "float32":
                out *= 1 + 1e-4 * cupy.cuda.runtime.getDevice()

        monkeypatch.setattr(blas, "multiply", slightly_wrong)
        found = findings()
        assert found["cuda:0"].ok
        assert (found["cuda:1"].ok, found["cuda:1"].essential) == (False, True)
        assert "200 columns: wrong" in found["cuda:1"].detail

        machine.memory = 100
        assert "MemoryError" in findings()["cuda:0"].detail


def test_what_is_merely_absent_is_not_essential(monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    monkeypatch.setattr("pca_gpu.backends.nvidia.driver_version", lambda: None)
    with installed(n_gpus=0):
        found = findings()
    for subject, advice in [("hdf5 extra", 'pip install ".[hdf5]"'), ("NVIDIA driver", "install its driver")]:
        assert (found[subject].ok, found[subject].essential) == (False, False)
        assert advice in found[subject].remedy
    assert not any(subject.startswith("cuda") for subject in found)


def test_a_missing_core_library_is_essential(monkeypatch):
    monkeypatch.setitem(sys.modules, "scipy", None)
    assert (findings()["scipy"].ok, findings()["scipy"].essential) == (False, True)
