"""What a Lanczos iteration is likely to cost, when to check on it, and when to give it up."""

from dataclasses import dataclass, field

import numpy as np

from pca_gpu.backends.costs import Costs, Work
from pca_gpu.core.arrays import Floats
from pca_gpu.core.errors import NotConvergedError

BLOCK = 16  # vectors in a step
SMALL_BLOCK = 8  # more steps, but fewer products in all
RESOLVED = 1e-2  # the relative residual at which an eigenvalue has come clear of the others
FIRST_REVIEW, WINDOW = 5, 3  # steps


def basis_size(n_wanted: int, block: int = BLOCK) -> int:
    """How many vectors are held before a restart."""
    return 3 * n_wanted + 16 * max(BLOCK, block // 4)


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
class Budget:
    """What an iteration may spend. `steps` is what the alternative to it would cost."""

    steps: float
    step_seconds: float
    costs: Costs
    vectors: float = np.inf
    spent: int = field(default=0, init=False)

    def start(self) -> None:
        """Begin an iteration. Steps already spent still count."""
        self._next_check, self._resolved = self.spent + 2, [(self.spent, 0)]

    @property
    def check_is_due(self) -> bool:
        return self.spent >= self._next_check

    def review(self, values: Floats, residuals: Floats, allowed: Floats, wanted: int, held: int, block: int) -> None:
        """After a check that found the iteration unfinished: set the next, or give up if the end is too far off."""
        resolved = int(np.count_nonzero(residuals <= np.maximum(RESOLVED * values, allowed)))
        age, remaining = self.spent - self._resolved[0][0], 0.0
        if age >= FIRST_REVIEW:
            then, resolved_then = max(entry for entry in self._resolved if entry[0] <= self.spent - WINDOW)
            pace = max((resolved - resolved_then) / (self.spent - then), block / 32)
            remaining = (wanted - resolved) / pace / 2  # Lanczos speeds up as it goes
        if remaining > self.steps or self.spent > 2 * self.steps:
            raise NotConvergedError(f"{self.spent} passes did not separate the components")
        self._resolved.append((self.spent, resolved))

        # No step gains much more than a digit. The dearer a check, the more it pays to overshoot.
        digits = np.log10((residuals / np.maximum(allowed, 1e-300)).max(initial=1))
        cost = self.costs.lanczos_check(held).seconds / self.step_seconds
        wait = digits * (0.5 + min(cost, 1)) + cost
        self._next_check = self.spent + int(np.clip(wait, 1, WINDOW if age < FIRST_REVIEW else age))
