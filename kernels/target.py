"""The instructions that Numba compiles for, which settings such as NUMBA_CPU_NAME make fewer than the host's."""

from numba.core.registry import cpu_target

_TRIPLE, _, _FEATURE_LIST = cpu_target.target_context.codegen().magic_tuple()
_FEATURES = {feature[1:] for feature in _FEATURE_LIST.split(",") if feature.startswith("+")}

HAS_AVX2 = "avx2" in _FEATURES
HAS_AVX512 = "avx512f" in _FEATURES
# Without an instruction for float16, LLVM calls a library function that Numba does not link.
CONVERTS_FLOAT16 = _FEATURES.issuperset({"avx", "f16c"}) or _TRIPLE.startswith(("aarch64", "arm64"))
