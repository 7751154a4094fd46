"""NVRTC compiles every variant of every kernel for each generation of GPU, with no GPU and no driver."""

import re
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files

import pytest

from pca_gpu.backends.cuda.variants import KernelVariant
from tests.cuda.stand_in.compiler import cached_file
from tests.cuda.tools import compiled, instructions_per_cell, unavailable
from tests.cuda.variants import VARIANTS

ARCHITECTURES = ("sm_75", "sm_80", "sm_90", "sm_100")
NO_LOCAL_MEMORY = " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads"


@pytest.fixture(scope="module")
def nvrtc():
    try:
        from cupy_backends.cuda.libs import nvrtc

        nvrtc.getVersion()
    except (ImportError, RuntimeError) as error:
        unavailable(f"Needs CuPy and NVRTC: {error}")
    return nvrtc


def compile_kernel(nvrtc, source, options):
    """The compiler's log, then the PTX."""
    options = [*options, "--ptxas-options=-v"]

    def make(path):
        with compiled(source, options) as program:
            path.write_text(nvrtc.getProgramLog(program) + nvrtc.getPTX(program).decode())

    return cached_file((source, options, nvrtc.getVersion()), make).read_text()


@pytest.mark.parametrize("variant", VARIANTS, ids=lambda variant: f"{variant.name}-{variant.stored}-{variant.real}")
def test_compiles_with_no_spills_and_no_warnings(nvrtc, variant):
    def log_for(architecture):
        return compile_kernel(nvrtc, variant.source, (*variant.options, f"-arch={architecture}")).split(".version")[0]

    with ThreadPoolExecutor(len(ARCHITECTURES)) as pool:
        for log in pool.map(log_for, ARCHITECTURES):
            assert NO_LOCAL_MEMORY in log
            assert "warning" not in log


def test_a_spill_is_seen(nvrtc):
    variant = KernelVariant("narrow_gram", "float32", "float32")
    starved = variant.source.replace("__launch_bounds__(THREADS, 2)", "__launch_bounds__(THREADS, 5)")
    assert re.search(r"[1-9]\d* bytes spill stores", compile_kernel(nvrtc, starved, (*variant.options, "-arch=sm_90")))


def test_every_kernel_has_variants():
    sources = {path.name for path in files("pca_gpu.kernels").iterdir() if path.name.endswith(".cu")}
    assert sources == {f"{variant.name}.cu" for variant in VARIANTS}


@pytest.mark.parametrize("name", ["narrow_gram", "centre"])
def test_subnormal_values_reach_the_float64_sums(nvrtc, name):
    variant = KernelVariant(name, "float32", "float32")
    ptx = compile_kernel(nvrtc, variant.source, (*variant.options, "-arch=sm_90"))
    assert "sub.rn.f32" in ptx
    assert not re.search(r"sub[.a-z]*\.ftz|cvt\.ftz\.f64", ptx)


@pytest.mark.parametrize("stored", ["float32", "bfloat16"])
def test_the_rounding_error_of_a_subnormal_shift_is_exact(nvrtc, stored):
    variant = KernelVariant("round_digits", stored, "float32", 4)
    ptx = compile_kernel(nvrtc, variant.source, (*variant.options, "-arch=sm_90"))
    assert "mul.rn.f32" in ptx
    assert not re.search(r"neg\.ftz|cvt\.ftz\.f64|cvt\.rn\.ftz\.f32\.f64", ptx)


def test_float32_kernels_load_widely_and_multiply_in_float32(nvrtc):
    gram, project = (
        compile_kernel(nvrtc, variant.source, (*variant.options, "-arch=sm_90"))
        for variant in (KernelVariant(name, "float32", "float32") for name in ("narrow_gram", "narrow_project"))
    )
    assert re.search(r"ld\.global\.nc\.v4\.[bf]32", gram)
    assert re.search(r"ld\.shared\.v4\.[bf]32", gram)
    assert re.search(r"ld\.shared\.v4\.[bf]32", project)
    assert not re.search(r"(add|sub|mul|fma)[.a-z]*\.f64", project)


@pytest.mark.parametrize(
    ("stored", "n_digits", "most"),
    [("float32", 2, 25), ("float32", 3, 28), ("float32", 4, 38), ("uint8", 1, 8), ("int8", 1, 8)],
)
def test_rounding_takes_few_instructions_in_either_layout(nvrtc, stored, n_digits, most):
    counts = instructions_per_cell(KernelVariant("round_digits", stored, "float32", n_digits))
    assert len(counts) == 2
    assert max(counts) <= most
