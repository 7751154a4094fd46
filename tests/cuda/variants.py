"""Every variant of every kernel that the back end may ask for. The stand-in refuses any other."""

from pca_gpu.backends.cuda.variants import EXACT_IN_FLOAT32, STORED, KernelVariant

REALS = ("float32", "float64")
READINGS = (*((stored, "float32") for stored in EXACT_IN_FLOAT32), *((stored, "float64") for stored in STORED))
NARROWEST = tuple((stored, "float32" if stored in EXACT_IN_FLOAT32 else "float64") for stored in STORED)
VARIANTS = (
    *(
        KernelVariant(name, *types)
        for name in ("narrow_gram", "narrow_project", "centre", "distances")
        for types in READINGS
    ),
    *(KernelVariant("choose_shift", *types) for types in READINGS),
    *(KernelVariant("preprocess", *types) for types in READINGS if types[1] == "float64" or "float" in types[0]),
    *(KernelVariant("round_digits", *types, 1) for types in NARROWEST[:2]),
    *(KernelVariant("round_digits", *types, digits) for types in NARROWEST[2:] for digits in (2, 3, 4)),
    *(KernelVariant("sparse_product", *types) for types in READINGS if types[0] != "bfloat16"),
    *(KernelVariant("densify", f"uint{bits}") for bits in (8, 16, 32, 64)),
    *(KernelVariant("add_bias", stored, real) for stored in REALS for real in REALS),
    *(KernelVariant("add_slabs", real=real) for real in REALS),
    KernelVariant("add_digits"),
    KernelVariant("mirror"),
)
