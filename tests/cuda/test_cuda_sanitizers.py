"""The launches that the back end really makes, repeated on CPU threads under ASan, UBSan and TSan."""

import os
import struct
import subprocess
from collections import defaultdict
from functools import cache

import numpy as np
import pytest

from pca_gpu.backends import open_backend
from tests.cuda.stand_in import installed
from tests.cuda.stand_in.compiler import SHIM, build
from tests.cuda.variants import VARIANTS
from tests.cuda.workload import use_every_kernel

KERNELS = sorted({variant.name for variant in VARIANTS})
MOST_BLOCKS = 40  # larger launches take the same paths, and real threads are slow to pass so many barriers
SANITIZERS = ["address,undefined", "thread"]


@cache
def recorded_launches():
    """What replay.h reads, by kernel name, and then by source and macros."""
    recordings = defaultdict(lambda: defaultdict(bytes))

    def record(kernel, sizes, values, memory):
        if sizes[0] * sizes[1] > MOST_BLOCKS:
            return
        words = struct.pack("4Q", *sizes, len(memory))
        for value, contents in zip(np.frombuffer(values, np.uint64).tolist(), memory, strict=True):
            if contents is None:
                words += struct.pack("2Q", value, 0)
            else:
                words += struct.pack("3Q", value, contents.nbytes, value - contents.ctypes.data) + contents.tobytes()
        recordings[kernel.name][kernel.code, kernel.macros] += words

    with installed() as machine:
        machine.on_launch = staticmethod(record)
        use_every_kernel(open_backend("cuda"))
    return recordings


def complaints(name, sanitizer, edit=lambda code: code):
    assert recorded_launches()[name]
    flags = ("-O0", "-pthread", "-DSHIM_THREADS", f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all")
    # g++ 12's sanitizers cannot start under the address randomisation of newer Linux kernels.
    fixed_addresses = ["setarch", "-R"] if subprocess.run(["setarch", "-R", "true"]).returncode == 0 else []
    for (code, macros), launches in recorded_launches()[name].items():
        program = build(f"{edit(code)}\nEXPORT({name})\n{SHIM.with_name('replay.h').read_text()}", (*flags, *macros))
        options = {"TSAN_OPTIONS": "halt_on_error=1", "ASAN_OPTIONS": "detect_leaks=0", "PATH": os.environ["PATH"]}
        run = subprocess.run([*fixed_addresses, program], input=launches, capture_output=True, env=options)
        if run.returncode:
            return f"exit {run.returncode}: {run.stderr.decode()}"
    return ""


@pytest.mark.parametrize("sanitizer", SANITIZERS)
@pytest.mark.parametrize("name", KERNELS)
def test_kernel_is_clean(name, sanitizer):
    assert complaints(name, sanitizer) == ""


@pytest.mark.parametrize(
    ("sanitizer", "right", "wrong", "complaint"),
    [
        ("thread", "    __syncthreads();\n    load(", "    load(", "data race"),
        ("address,undefined", "i * seat.lanes < rows;", "i * seat.lanes <= rows;", "heap-buffer-overflow"),
        ("address,undefined", "(inside && packed)", "(inside && column_step == 1 && n_columns == 20)", "misaligned"),
    ],
    ids=["barrier", "bounds", "alignment"],
)
def test_a_planted_fault_is_found(sanitizer, right, wrong, complaint):
    assert complaint in complaints("narrow_gram", sanitizer, lambda code: code.replace(right, wrong))
