"""The compilers that the kernels' checks need. In CI a missing one is a failure."""

import os
import re
import subprocess
from contextlib import contextmanager
from importlib import metadata
from tempfile import NamedTemporaryFile

import pytest

ADDED_BY_CUPY = ("-ftz=true", "--device-as-default-execution-space")
RUN_CELLS = 16  # that a thread of round_digits.cu takes in one turn of its loop


def unavailable(reason):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


@contextmanager
def compiled(source, options):
    """NVRTC's program, compiled as CuPy would. It needs no GPU."""
    from cupy_backends.cuda.libs import nvrtc

    program = nvrtc.createProgram(source, "kernel.cu", (), ())
    try:
        nvrtc.compileProgram(program, [*options, *ADDED_BY_CUPY])
        yield program
    except nvrtc.NVRTCError:
        pytest.fail(nvrtc.getProgramLog(program))
    finally:
        nvrtc.destroyProgram(program)


def machine_code(variant):
    """The lines of its disassembly for an H100."""
    from cupy_backends.cuda.libs import nvrtc

    try:
        (nvdisasm,) = (file for file in metadata.files("nvidia-cuda-nvdisasm") if file.name == "nvdisasm")
    except metadata.PackageNotFoundError:
        unavailable("Needs nvidia-cuda-nvdisasm")
    with compiled(variant.source, (*variant.options, "-arch=sm_90")) as program, NamedTemporaryFile() as cubin:
        cubin.write(nvrtc.getCUBIN(program) + b"\0")  # CuPy drops the last byte
        cubin.flush()
        return subprocess.check_output([nvdisasm.locate(), "--print-code", cubin.name], text=True).splitlines()


def instructions_per_cell(variant):
    """In each of the rounding kernel's main loops, one for each layout. Only those store 16 digits at once."""
    instructions, labels, counts = [], {}, []
    for line in machine_code(variant):
        if label := re.match(r"(\.L\w+):", line):
            labels[label[1]] = len(instructions)
        elif re.match(r"\s+/\*[0-9a-f]{4}\*/", line):
            instructions.append(line)
            jump = re.search(r"BRA .*(\.L\w+)", line)
            loop = instructions[labels[jump[1]] :] if jump and jump[1] in labels else []
            if any("STG.E.128" in instruction for instruction in loop):
                counts.append(len(loop) / RUN_CELLS)
    return counts
