"""How fast a GPU is taken to be. Needs no CuPy."""

from dataclasses import asdict, dataclass, replace

MARGIN = 1.5  # by which a measurement must differ before it replaces an assumed rate, so that plans repeat


@dataclass(frozen=True)
class Rates:
    """Each for one second."""

    memory: float  # bytes of device memory read or written
    float32: float  # operations in matrix products
    float64: float
    int8: float  # 0 if integer products do not work
    gather: float  # bytes of a thin matrix that a sparse product fetches, mostly from the cache
    link: float  # bytes to or from pinned host memory
    eigh_columns: float  # of an eigendecomposition that is bound by its many small steps

    def __str__(self) -> str:
        integers = f"{self.int8 / 1e12:.3g} TOP/s" if self.int8 else "not usable"
        return (
            f"memory {self.memory / 1e9:,.0f} GB/s, link {self.link / 1e9:.3g} GB/s, "
            f"float32 {self.float32 / 1e12:.3g} TFLOP/s, float64 {self.float64 / 1e12:.3g} TFLOP/s, int8 {integers}, "
            f"sparse gathers {self.gather / 1e9:,.0f} GB/s, eigh {1e6 / self.eigh_columns:.3g} microseconds a column"
        )

    def scaled(self, share: float) -> "Rates":
        """For a card of the same kind with this share of the multiprocessors."""
        names = ("memory", "float32", "float64", "int8", "gather")
        return replace(self, **{name: share * getattr(self, name) for name in names})

    def corrected(self, measured: "Rates") -> "Rates":
        def believed(assumed: float, found: float) -> float:
            return assumed if assumed / MARGIN <= found <= assumed * MARGIN else found

        return Rates(**{name: believed(rate, getattr(measured, name)) for name, rate in asdict(self).items()})


@dataclass(frozen=True)
class KnownCard:
    n_processors: int
    memory_bytes: int
    rates: Rates


# Round figures from data sheets, lowered to what libraries reach. `gather` and `eigh_columns` are estimates.
KNOWN_CARDS = {
    "H100": KnownCard(132, 80 << 30, Rates(3e12, 50e12, 50e12, 1100e12, gather=3e12, link=50e9, eigh_columns=125e3)),
    "RTX 4090": KnownCard(
        128, 24 << 30, Rates(9e11, 55e12, 1.2e12, 400e12, gather=2.5e12, link=24e9, eigh_columns=125e3)
    ),
    "T4": KnownCard(40, 15 << 30, Rates(2.5e11, 4e12, 0.25e12, 35e12, gather=4e11, link=12e9, eigh_columns=80e3)),
}


def assumed_rates(capability: tuple[int, int], float64_slowdown: int, n_processors: int) -> Rates:
    """Those of the known card that is most alike."""
    if capability < (8, 0):
        name = "T4"
    elif float64_slowdown <= 2:
        name = "H100"
    else:
        name = "RTX 4090"
    known = KNOWN_CARDS[name]
    rates = known.rates.scaled(n_processors / known.n_processors)
    if name == "T4" and float64_slowdown <= 2:
        rates = replace(rates, float64=rates.float32 / 2)
    return rates if capability >= (7, 5) else replace(rates, int8=0)  # integer tensor cores came with Turing
