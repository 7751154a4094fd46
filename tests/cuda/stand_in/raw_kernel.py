"""`cupy.RawKernel` on the CPU: g++ compiles the real source with shim.h, and every argument's type is checked."""

import ctypes
import re
from functools import cache
from types import SimpleNamespace

import numpy as np

from tests.cuda.stand_in.arrays import ndarray, unwrap
from tests.cuda.stand_in.compiler import build
from tests.cuda.stand_in.machine import get_current_stream, machine
from tests.cuda.variants import VARIANTS

LIBRARY_FLAGS = ("-O1", "-shared", "-fPIC", "-fno-gnu-unique", "-U_FORTIFY_SOURCE")
MOST_BLOCKS = (2**31 - 1, 65535)


@cache
def _load(code, name, macros):
    library = ctypes.CDLL(build(f"{code}\nEXPORT({name})", (*LIBRARY_FLAGS, *macros)))
    library.signature.restype, library.launch.restype = ctypes.c_char_p, ctypes.c_bool
    spelled = library.signature().decode()
    return library, [(spelled[i] == "*", np.dtype(spelled[i + 1 : i + 3])) for i in range(0, len(spelled), 3)]


def encode(argument, is_pointer, dtype):
    """The eight bytes that CuPy would pass, if they are what the kernel expects."""
    if isinstance(argument, ndarray):
        if is_pointer and dtype == (np.uint8 if argument.dtype == bool else argument.dtype):
            return unwrap(argument).ctypes.data.to_bytes(8, "little")
    elif isinstance(argument, int | float | np.generic):
        value = np.array(argument)  # Python's numbers become 64 bits wide, as in CuPy
        if (value.dtype == np.uint64 and value == 0) if is_pointer else value.dtype == dtype:
            return value.tobytes().ljust(8, b"\0")
    raise TypeError(f"The kernel takes {dtype}{'*' if is_pointer else ''}, but was passed {argument!r}")


class RawKernel:
    def __init__(self, code, name, options=()):
        self.code, self.name = code, name
        self.macros = tuple(option for option in options if option.startswith("-D"))
        if self.macros and not any((name, options) == (known.name, known.options) for known in VARIANTS):
            raise TypeError(f"{name} with {options} is not among the variants that NVRTC is tried on")
        self._library, self.parameters = _load(code, name, self.macros)
        declared = re.search(rf"\b{name}\((.*?)\)\s*{{", code[code.index("__global__") :], re.DOTALL)[1]
        self._names = [parameter.split()[-1] for parameter in declared.split(",")]

    def __call__(self, grid, block, args):
        across, down = (*grid, 1)[:2]
        (threads,) = block
        if len(grid) > 2 or not all(0 < size <= most for size, most in zip((across, down), MOST_BLOCKS, strict=True)):
            raise ValueError(f"Invalid grid {grid}")
        values = b"".join(encode(value, *parameter) for value, parameter in zip(args, self.parameters, strict=True))
        # The memory must outlive the launch, but is free for reuse: a real launch holds no reference either.
        memory = [argument._allocation.bytes if isinstance(argument, ndarray) else None for argument in args]
        named = dict(zip(self._names, unwrap(args), strict=True))
        machine.counts["launches"] += 1
        machine.counts.kernels.add((f"{self.name}.cu", *self.macros))

        def run(observe=machine.on_launch, ledger=machine.counts):
            ledger.kernel(self.name, SimpleNamespace(**named))
            if observe:
                observe(self, (across, down, threads), values, memory)
            if not self._library.launch(across, down, threads, values):
                raise RuntimeError(f"Not all threads of {self.name} reached the same barriers")

        get_current_stream().queue.append(run)
