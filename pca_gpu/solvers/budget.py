"""What a Lanczos iteration is likely to cost."""

from dataclasses import dataclass

from pca_gpu.backends.costs import BLOCK, Costs, Work
from pca_gpu.solvers import lanczos
from pca_gpu.solvers.lanczos import basis_size


def fewest_steps(n_wanted: int, block: int) -> float:
    """Steps for a spectrum that falls off well."""
    return 7 + n_wanted * (0.07 + 2.3 / block)


def most_steps(n_wanted: int, block: int) -> float:
    """Steps for a spectrum that is nearly flat."""
    return (30 + 0.6 * n_wanted) * (BLOCK / block) ** 0.5


def step_work(costs: Costs, size: int, n_wanted: int, block: int, n_steps: float) -> Work:
    """The cost of the average step of an iteration, apart from its product."""
    n_held = min(block * n_steps, basis_size(n_wanted)) / 2
    return costs.lanczos_step(size, n_held, block) + costs.lanczos_checks_per_step(n_held)


@dataclass
class Budget(lanczos.Budget):
    """The planner's form of a budget. The iteration ignores its prices."""

    step_seconds: float = 0
    costs: Costs | None = None


def solve_work(costs: Costs, size: int, count: int | None, flatness: float = 0) -> Work:
    """The cost of `symmetric.eigenpairs`."""
    direct = costs.eigh(size, all_vectors=not count or count > size / 4)
    if not count or size < 200 or count > size / 10:
        return direct
    steps = fewest_steps(count, BLOCK) * (1 + 1.8 * flatness)
    step = costs.matrix_product(size, BLOCK) + step_work(costs, size, count, BLOCK, steps)
    return min(direct, steps * step, key=lambda work: work.seconds)
