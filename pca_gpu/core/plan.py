"""How a fit runs."""

from dataclasses import dataclass, field

from pca_gpu._util.memory import format_bytes
from pca_gpu.core.precision import Precision


@dataclass(frozen=True)
class Plan:
    """How a fit will run, or as `PCA.plan_`, how it ran.

    Attributes
    ----------
    device : str
        "cpu" or "cuda:N".
    solver : str
        "covariance" (the d x d scatter matrix), "qr" (a factor of it), "gram" (the n x n matrix of wide data) or
        "krylov" (iteration on the data); or under ``missing="em"``, "em". A model from `PCA.from_arrays` has "none".
    precision : str
        Of the products: "float32" or "float64"; on the CPU also "int16"; on a GPU also "int8", "int8x2", "int8x3" or
        "int8x4", which is that many 8-bit digits for each value. Their sums are always float64.
    passes : int
        Over the data.
    memory : int
        Estimated bytes of working memory.
    estimated_error : float or None
        Relative, of the least accurate eigenvalue kept; None before the fit.
    compiled : bool
        Whether the CPU runs our compiled kernels, rather than NumPy. See `pca_gpu.warm_up`.
    """

    device: str
    solver: str
    precision: Precision
    passes: int
    memory: int
    estimated_error: float | None = None
    compiled: bool = False
    seconds: float = field(default=0.0, repr=False, compare=False)  # modelled, and only good for comparing plans
    block: int = field(default=0, repr=False, compare=False)  # vectors in a Krylov step
    n_deflated: int = field(default=0, repr=False, compare=False)  # directions taken out before the products
    keeps_rows: bool = field(default=False, repr=False, compare=False)  # whether the data is first copied to the GPU

    def __str__(self) -> str:
        error = "" if self.estimated_error is None else f", estimated error {self.estimated_error:.0e}"
        passes = "1 pass" if self.passes == 1 else f"{self.passes} passes"
        device = f"{self.device} (compiled)" if self.compiled else self.device
        return f"{self.solver} on {device}, {self.precision} products, {passes}, {format_bytes(self.memory)}{error}"
