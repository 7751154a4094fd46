"""The stand-in offers only what CuPy does, and shows up the mistakes that it is there to show up."""

import inspect
import re
import sys
from importlib import import_module

import numpy as np
import pytest

from pca_gpu.backends import open_backend
from pca_gpu.core.arrays import Block
from pca_gpu.core.maps import Affine
from pca_gpu.core.precision import Precision
from tests.cuda.stand_in import OFFERED, arrays, installed, machine
from tests.cuda.tools import unavailable

OWN_MEMBERS = {"Stream": {"run"}}


def parameter_names(function):
    """From the signature or, for a compiled function, from the first lines of its docstring. None if from neither."""
    written = re.search(r"^\s*[\w.]+\((.*?)\)( ->.*)?$", (function.__doc__ or "")[:400], re.MULTILINE)
    try:
        names = list(inspect.signature(function).parameters)
    except (TypeError, ValueError):
        names = None
    if (names is None or "kwargs" in names) and written:
        declared = re.sub(r"=(\(\)|[^,]*)|:[^,]*", "", written[1]).split(",")
        names = [part.split()[-1] for part in declared if part.strip()]
    return names and [name for name in names if name not in ("self", "cls", "*", "/")]


def check_signature(own, real):
    own_names, real_names = parameter_names(own), parameter_names(real)
    if not own_names or real_names is None or real_names[:1] == ["args"]:
        return
    parameters = [p for p in inspect.signature(own).parameters.values() if p.name != "self"]
    positional = [p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]
    assert positional == real_names[: len(positional)], own
    assert {p.name for p in parameters if p.kind == p.KEYWORD_ONLY} <= set(real_names), own


@pytest.mark.parametrize("name", OFFERED)
def test_names_and_signatures_are_those_of_cupy(name):
    try:
        import_module("cupy")
    except ImportError:
        unavailable("Needs CuPy")
    parent, _, child = name.rpartition(".")
    try:
        real = getattr(import_module(parent), child) if parent.endswith(".libs") else import_module(name)
    except ImportError as error:
        pytest.skip(f"CuPy's {child} module loads only beside NVIDIA's library: {str(error)[:60]}")
    for member, own in OFFERED[name].items():
        if isinstance(own, int):
            assert getattr(real, member) == own
            continue
        check_signature(own, getattr(real, member))
        for attribute, value in vars(own).items() if isinstance(own, type) else ():
            if not attribute.startswith("_") and attribute not in OWN_MEMBERS.get(member, ()):
                counterpart = getattr(getattr(real, member), attribute)
                if inspect.isfunction(value):
                    check_signature(value, counterpart)


def test_everything_is_put_back():
    before = {name: module for name, module in sys.modules.items() if "cupy" in name or "backends.cuda." in name}
    with installed():
        assert open_backend("cuda").xp.ndarray is arrays.ndarray
    assert before == {name: sys.modules[name] for name in sys.modules if "cupy" in name or "backends.cuda." in name}


def test_device_arrays_keep_apart_from_the_host_and_from_other_devices():
    with installed(n_gpus=2):
        import cupy

        array, host = cupy.zeros(3), np.zeros(3)
        assert np.isnan(cupy.empty(3).get()).all()
        for mix in (np.asarray, host.__add__, lambda a: a + host, lambda a: a.__setitem__(slice(3), host)):
            with pytest.raises(TypeError):
                mix(array)
        with cupy.cuda.Device(1), pytest.raises(ValueError, match="on device 0"):
            array + 1


def test_kernel_arguments_are_checked():
    with installed():
        import cupy

        kernel = cupy.RawKernel('extern "C" __global__ void put(float* to, int value) { *to = value; }', "put")
        target = cupy.empty(1, "f4")
        for arguments in [(target, 7), (cupy.empty(1), np.int32(7)), (np.empty(1, "f4"), np.int32(7))]:
            with pytest.raises(TypeError, match="The kernel takes"):
                kernel((1,), (1,), arguments)
        kernel((1,), (1,), (target, np.int32(7)))
        assert target.get() == 7


def round_trip_is_right():
    X, out = np.random.default_rng(0).standard_normal((2000, 4)), np.zeros((2000, 4))
    open_backend("cuda", 2**17).project(X, Affine(np.zeros(4), np.eye(4), np.zeros(4)), out)
    return np.array_equal(out, X)


def scatter_is_right():
    X = np.random.default_rng(0).standard_normal((2000, 4))
    try:
        return np.allclose(
            open_backend("cuda", 2**17).moments([Block(X)], Precision.FLOAT64).covariance().get(), np.cov(X.T)
        )
    except ArithmeticError:
        return False


@pytest.mark.parametrize(
    ("line", "occurrence"),
    [
        ("slot.copied.synchronize()", 0),
        ("self._up.wait_event(slot.computed)", 0),
        ("compute.wait_event(slot.copied)", 0),
        ("self._down.wait_event(slot.computed)", 0),
        ("slot.copied.synchronize()", 1),
    ],
)
def test_each_wait_is_needed_and_its_loss_is_noticed(line, occurrence):
    with installed():
        assert round_trip_is_right()
        assert scatter_is_right()
    with installed():
        transfers = import_module("pca_gpu.backends.cuda.transfers")
        source = inspect.getsource(transfers)
        start = [found.start() for found in re.finditer(re.escape(line), source)][occurrence]
        exec(source[:start] + "pass" + source[start + len(line) :], vars(transfers))
        assert not (round_trip_is_right() and scatter_is_right())


def test_memory_freed_while_another_stream_reads_it_is_spoiled():
    with installed():
        import cupy

        array, pinned, other = cupy.zeros(4), machine.empty_pinned(32, "u1"), cupy.cuda.Stream()
        other.wait_event(cupy.cuda.get_current_stream().record())
        cupy.cuda.runtime.memcpyAsync(pinned.ctypes.data, array.data.ptr, 32, 2, other.ptr)
        del array
        cupy.cuda.Device().synchronize()
        assert np.isnan(pinned.view(float)).all()
