"""Device arrays, which neither turn into host arrays nor mix with them, and the functions on them.

These operations run at once, after the work queued on the current stream and on no other.
"""

import operator
import os
from types import SimpleNamespace

import numpy as np

from tests.cuda.stand_in.compiler import running_product
from tests.cuda.stand_in.ledger import REDUCTIONS
from tests.cuda.stand_in.machine import (
    POISON,
    Allocation,
    Device,
    addressed,
    get_current_stream,
    is_pinned,
    lock,
    machine,
)


class MemoryPointer:
    def __init__(self, mem, offset):
        self.allocation, self.ptr = mem, mem.bounds[0] + offset
        with lock:
            addressed.add(mem)

    def __add__(self, offset):
        return MemoryPointer(self.allocation, self.ptr - self.allocation.bounds[0] + offset)


class ndarray:
    __module__ = "cupy"
    __slots__ = ("__weakref__", "_allocation", "_host")
    __hash__ = None

    def __init__(self, shape, dtype=float, memptr=None, *, order="C"):
        dtype = np.dtype(dtype)
        if dtype.kind not in "biufc" or dtype.char in "gG" or not dtype.isnative:
            raise TypeError(f"Unsupported dtype {dtype}")
        if memptr is None:
            self._allocation = Allocation(np.full(int(np.prod(shape)) * dtype.itemsize, POISON, np.uint8))
        else:
            self._allocation = memptr.allocation
        offset = 0 if memptr is None else memptr.ptr - self._allocation.bounds[0]
        self._host = np.ndarray(shape, dtype, self._allocation.bytes, offset, order=order)

    @property
    def data(self):
        return MemoryPointer(self._allocation, self._host.ctypes.data - self._allocation.bounds[0])

    @property
    def device(self):
        return Device(self._allocation.device)

    @property
    def T(self):
        return self.transpose()

    def transpose(self, *axes):
        return _view(self, self._host.transpose(*axes))

    def diagonal(self):
        diagonal = self._host.diagonal()
        diagonal.flags.writeable = True
        return _view(self, diagonal)

    def view(self, dtype):
        return _view(self, self._host.view(dtype))

    def reshape(self, *shape):
        reshaped = self._host.reshape(*shape)
        return (
            _view(self, reshaped)
            if np.may_share_memory(reshaped, self._host)
            else compute(np.reshape, self, reshaped.shape)
        )

    def ravel(self):
        return self.reshape(-1)

    def astype(self, dtype, order="K", *, copy=True):
        if not copy and order == "K" and self.dtype == dtype:
            return self
        return compute(np.ndarray.astype, self, np.dtype(dtype), order)

    def get(self, *, order="C"):
        with self.device:
            if not self.flags[f"{order}_CONTIGUOUS"]:
                with get_current_stream():  # as in CuPy, where leaving this forgets a stream chosen with `use`
                    self.copy()
            get_current_stream().synchronize()
        machine.counts.copied("bytes down", self.nbytes)
        return self._host.copy(order)

    def __getitem__(self, key):
        parts = key if isinstance(key, tuple) else (key,)
        if not any(isinstance(part, ndarray | np.ndarray | list) for part in parts):
            return _view(self, self._host[parts if ... in parts else (*parts, ...)])
        key = _index(parts)
        return _compute(lambda host: host[key], (self,), {}, "take", reads_all=False)

    def __setitem__(self, key, value):
        key = _index(key if isinstance(key, tuple) else (key,))
        name = None if _is_plain_copy(self._host, key, value) else "copy"
        _compute(lambda host, value: host.__setitem__(key, value), (self, value), {}, name, reads_all=False)
        machine.counts["device bytes"] += 2 * getattr(value, "nbytes", 0)

    def __len__(self):
        return len(self._host)

    def __iter__(self):
        return (self[index] for index in range(len(self)))

    def __deepcopy__(self, memo):
        return self.copy()

    def __reduce__(self):
        raise TypeError("A pickled device array could not be loaded without a GPU")

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`.")

    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        return compute(ufunc, *inputs, **options) if method == "__call__" else NotImplemented

    def __array_function__(self, function, types, arguments, options):
        offered = FUNCTIONS.get(function.__name__)
        return offered(*arguments, **options) if offered else NotImplemented

    def __repr__(self):
        return f"<device array, {self.shape} {self.dtype}>"


def _wrap(host, allocation):
    array = object.__new__(ndarray)
    array._host, array._allocation = host, allocation
    return array


def _view(array, host):
    return _wrap(host, array._allocation)


def _copy_in(host, order="K"):
    column_major = order == "F" or (order == "K" and host.flags.f_contiguous and not host.flags.c_contiguous)
    array = ndarray(host.shape, host.dtype, order="F" if column_major else "C")
    array._host[...] = host
    return array


def _index(parts):
    """CuPy takes host arrays as indices. A mask makes it wait, to learn the size of the result."""
    get_current_stream().run()
    machine.counts["synchronisations"] += any(isinstance(part, ndarray) and part.dtype == bool for part in parts)
    return tuple(part._host if isinstance(part, ndarray) else part for part in parts)


def _is_plain_copy(host, key, value):
    """Whether CuPy assigns with the runtime's own memcpy or memset, and so needs no kernel."""
    if any(isinstance(part, np.ndarray | list) for part in key) or not (target := host[key]).flags.c_contiguous:
        return False
    if isinstance(value, ndarray):
        return (value.shape, value.strides, value.dtype) == (target.shape, target.strides, target.dtype)
    return np.isscalar(value) and value == 0


def unwrap(value):
    if isinstance(value, np.ndarray):
        raise TypeError(f"Unsupported type {type(value)}: a host array was mixed with device arrays")
    if isinstance(value, list | tuple):
        return type(value)(unwrap(item) for item in value)
    if not isinstance(value, ndarray):
        return value
    if value._allocation.device != machine.device:
        raise ValueError(f"The array is on device {value._allocation.device}, not the current {machine.device}")
    return value._host


def compute(function, *arguments, **options):
    return _compute(function, arguments, options, function.__name__)


def _compute(function, arguments, options, name, reads_all=True):
    """`name` is that of the kernel which CuPy would compile, or None if it needs none."""
    if lacking := options.keys() & {"initial", "where"}:
        raise TypeError(f"CuPy has no keyword argument {lacking}")
    hosts, named = unwrap(arguments), {name: unwrap(value) for name, value in options.items()}
    get_current_stream().run()
    with np.errstate(all="ignore"):
        result = function(*hosts, **named)
    machine.counts.array_operation(hosts if reads_all else result, result)
    if name:
        machine.counts.compiled_by_cupy(name, hosts)
    if result is None or "out" in options:
        return result if result is None else options["out"][0] if isinstance(options["out"], tuple) else options["out"]
    if isinstance(result, tuple):
        return tuple(_copy_in(np.asarray(part)) for part in result)
    return _copy_in(np.asarray(result))


def _lift(function, name=None):
    return lambda *arguments, **options: _compute(function, arguments, options, name or function.__name__)


def _product(left, right):
    """cuBLAS multiplies, but CuPy first copies what it cannot pass on as it lies. Two vectors take a reduction."""
    are_whole = all(each.flags.c_contiguous or each.flags.f_contiguous for each in unwrap((left, right)))
    name = "sum" if left.ndim == right.ndim == 1 else None if are_whole and left.dtype == right.dtype else "copy"
    return _compute(_matmul, (left, right), {}, name)


def _matmul(left, right):
    real = np.result_type(left, right)
    machine.counts[real.name] += 2 * left.size * (right.shape[-1] if right.ndim > 1 else 1)
    if real != np.float32:
        return left @ right
    if int(os.environ.get("CUPY_TF32", "0")):
        left, right = ((operand.view(np.int32) & -(1 << 13)).view(np.float32) for operand in (left, right))
    return running_product(left, right) if left.ndim == right.ndim == 2 else left @ right


def _in_place(function):
    def method(self, other):
        _compute(lambda *hosts: (function(*hosts), None)[1], (self, other), {}, function.__name__)
        machine.counts["device bytes"] += self.nbytes
        return self

    return method


for _name in ("shape", "dtype", "ndim", "size", "nbytes", "itemsize", "strides", "flags"):
    setattr(ndarray, _name, property(operator.attrgetter(f"_host.{_name}")))
for _name in (*REDUCTIONS, "copy"):
    setattr(ndarray, _name, _lift(getattr(np.ndarray, _name)))
ndarray.__matmul__ = _product
for _name in ("neg", "abs", "invert", "eq", "ne", "lt", "le", "gt", "ge"):
    setattr(ndarray, f"__{_name}__", _lift(getattr(operator, _name)))
for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"):
    _operator = getattr(operator, f"__{_name}__")
    setattr(ndarray, f"__{_name}__", _lift(_operator))
    setattr(ndarray, f"__r{_name}__", _lift(lambda right, left, apply=_operator: apply(left, right), f"r{_name}"))
    setattr(ndarray, f"__i{_name}__", _in_place(getattr(operator, f"__i{_name}__")))
for _type in (bool, int, float):
    setattr(ndarray, f"__{_type.__name__}__", lambda self, convert=_type: convert(self.get()))


def empty(shape, dtype=float, order="C"):
    return ndarray(shape, dtype, order=order)


def zeros(shape, dtype=float, order="C"):
    array = ndarray(shape, dtype, order=order)
    get_current_stream().queue.append(lambda host=array._host: host.fill(0))
    machine.counts.array_operation((), array._host)
    return array


def _made(function):
    return lambda *arguments, **options: _compute(lambda: function(*arguments, **options), (), {}, function.__name__)


def argsort(a):
    """Thrust allocates the sort's workspace, and a failure there is not CuPy's OutOfMemoryError."""
    if machine.usage["now"] + 2 * (a.nbytes + 8 * a.size) > machine.memory:
        raise MemoryError("std::bad_alloc")
    return compute(np.argsort, a, kind="stable")


def fill_diagonal(a, val):
    a.diagonal()[...] = val


def asarray(a, dtype=None, order=None):
    if isinstance(a, ndarray):
        return a.astype(a.dtype if dtype is None else dtype, order or "K", copy=False)
    host = np.asarray(a, dtype, order)
    if not ((host.flags.c_contiguous or host.flags.f_contiguous) and is_pinned(host.ctypes.data)):
        host = host.copy("K")  # only pinned memory is read in place, and in the stream's own time
    array = empty(host.shape, host.dtype.newbyteorder("="), "C" if host.flags.c_contiguous else "F")
    machine.counts.copied("bytes up", host.nbytes)
    get_current_stream().queue.append(lambda target=array._host: np.copyto(target, host))
    return array


def ascontiguousarray(a, dtype=None):
    dtype = unwrap(a).dtype if dtype is None else dtype
    return a if a.flags.c_contiguous and a.dtype == dtype else a.astype(dtype, "C")


def asnumpy(a):
    return a.get() if isinstance(a, ndarray) else np.asarray(a)


def from_dlpack(array):
    """Shares the memory of a host tensor, which thus plays one on the GPU."""
    host = np.from_dlpack(array)
    low, high = np.lib.array_utils.byte_bounds(host)
    span = {"data": (low, False), "shape": (high - low,), "typestr": "|u1", "version": 3}
    return _wrap(host, Allocation(np.asarray(SimpleNamespace(__array_interface__=span, owner=host)), owned=False))


def eigh(a):
    machine.counts["eigh columns"] += len(a)
    machine.counts["synchronisations"] += 1

    def decomposed(host):
        values, vectors = np.linalg.eigh(host)
        return values, np.asfortranarray(vectors)

    return _compute(decomposed, (a,), {}, "copy to column-major")


def inv(a):
    return compute(np.linalg.inv, a)


def slogdet(a):
    return compute(np.linalg.slogdet, a)


def qr(a, mode="reduced"):
    return compute(np.linalg.qr, a, mode)


_LIKE_NUMPY = """abs argmax clip concatenate exp2 floor isfinite isinf isnan log2 maximum minimum rint searchsorted sign
sqrt stack where expm1 log log1p multiply subtract"""
_OWN = (empty, zeros, argsort, asarray, ascontiguousarray, asnumpy, fill_diagonal, from_dlpack)
FUNCTIONS = {
    **{name: _lift(getattr(np, name)) for name in _LIKE_NUMPY.split()},
    **{function.__name__: function for function in _OWN},
    "arange": _made(np.arange),
    "ones": _made(np.ones),
    "add": _lift(np.add),
}
FUNCTIONS["add"].at = _lift(np.add.at)


class spmatrix:
    """A SciPy matrix said to be on the device, with the few operations that are asked of one."""

    __module__ = "cupyx.scipy.sparse"

    def __init__(self, arg1):
        self._host = arg1.asformat(self.format, copy=True)
        self.data, self.indices, self.indptr = map(asarray, (self._host.data, self._host.indices, self._host.indptr))
        self.shape, self.ndim, self.dtype, self.nnz = arg1.shape, arg1.ndim, arg1.dtype, arg1.nnz


class _Compressed(spmatrix):
    has_canonical_format = property(operator.attrgetter("_host.has_canonical_format"))

    def get(self):
        get_current_stream().synchronize()
        machine.counts.copied("bytes down", self.data.nbytes)
        return self._host.copy()

    def _made(self, kind, host):
        unwrap(self.data)
        sent, matrix = machine.counts["bytes up"], kind(host)
        machine.counts["bytes up"] = sent
        return matrix

    def __getitem__(self, key):
        return self._made(type(self), self._host[key])

    def copy(self):
        return self[:, :]

    def tocsr(self):
        return self if self.format == "csr" else self._made(csr_matrix, self._host)

    def sum_duplicates(self):
        self._host.sum_duplicates()
        vars(self).update(vars(self.copy()))


class csr_matrix(_Compressed):
    format = "csr"


class csc_matrix(_Compressed):
    format = "csc"


def issparse(x):
    return isinstance(x, spmatrix)
