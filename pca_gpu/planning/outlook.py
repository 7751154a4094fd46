"""A guess at the spectrum from a sample of rows, which tells what each solver and precision would need.

Noise alone gives a sample of m rows eigenvalues up to ``noise * (1 + sqrt(d / m)) ** 2`` (Marchenko and Pastur, 1967).
What stands above that edge is signal, and stands about as far above the lower edge that all the rows have.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from pca_gpu.backends import open_backend
from pca_gpu.core.accuracy import in_float32_range
from pca_gpu.core.arrays import TINY, Array, Floats, float_dtype
from pca_gpu.core.deflation import Deflation
from pca_gpu.core.maps import Centring, centring_for
from pca_gpu.core.moments import Moments
from pca_gpu.core.options import Options
from pca_gpu.core.precision import Precision
from pca_gpu.planning.devices import prices_of
from pca_gpu.planning.job import Job, Outlook
from pca_gpu.planning.planner import Planner
from pca_gpu.planning.prices import PASS_SECONDS, Prices

FEWEST_PASSES = 6  # of an iteration
# The share of the fit's time that a sample may take. It is worth more where a wrong guess is likely.
SHARE_FOR_PRECISION = 0.08
SHARE_FOR_SOLVER = 0.15
SHARE_FOR_MANY = 0.2
SHARE_FOR_LONG = 0.03  # of a fit of few components, about which a short sample tells nearly as much
# A short sample's least rows, and its rows for each component. The first shows little more than the level of noise.
SHORT_SIZES = ((64, 0), (64, 3), (192, 4))
# A long sample has so many rows that its smallest eigenvalues are near those of the whole input.
LONG_ROWS = 2048
LONG_ROWS_PER_FEATURE = 4
SAMPLE_COPIES = 4  # in memory, with room for the fit's other needs
MOST_SAMPLE_BYTES = 1 << 30  # for those copies, so that a fit's peak does not grow with a million features
NOISE_FROM = 16  # eigenvalues after those wanted, the rest of a short sample's are taken for noise, however large
LISTED_PER_COMPONENT = 2  # eigenvalues, since an iteration's pace depends on those after the kept ones
CLEAR_RATIO = 2  # to the edge of a sample's noise; a larger sample would tell little more of such an eigenvalue
NOISE_FALL = 0.85  # of the edge, over all the eigenvalues of noise


def outlook_for(planner: Planner, sample: Callable[[int], Array], sample_seconds: float) -> Outlook | None:
    """What the largest affordable sample shows. Any sample takes at least `sample_seconds`."""
    job = planner.job
    has_choice = _might_iterate(planner)
    cpu = open_backend("cpu", job.options.memory_limit, compiled=False)

    def affords(n_rows: int, share_if_few: float) -> bool:
        allowed = (share_if_few if job.wants_few else SHARE_FOR_MANY) * planner.first.seconds
        has_room = SAMPLE_COPIES * 8 * n_rows * job.n_features <= min(cpu.memory, MOST_SAMPLE_BYTES)
        return has_room and sample_seconds + _seconds_for(n_rows, job, prices_of(cpu)) <= allowed

    long = max(LONG_ROWS, LONG_ROWS_PER_FEATURE * job.n_features)
    if long < job.n_rows and affords(long, SHARE_FOR_LONG):
        sizes = [long]
    else:
        share = SHARE_FOR_SOLVER if has_choice else SHARE_FOR_PRECISION
        sizes = _short_sizes(job, lambda n_rows: affords(n_rows, share))
    outlook = None
    for n_rows in sizes:
        with cpu.light_algebra():
            outlook = outlook_of(sample(n_rows), job.n_rows, job.options)
        if outlook and (outlook.is_clear if has_choice else outlook.is_measured):
            break
    return outlook


def _might_iterate(planner: Planner) -> bool:
    """Whether the best of spectra would make an iteration quicker than a direct solver."""
    direct = planner.first_direct
    return planner.job.may_hope and any(
        direct is None or plan is planner.first or plan.seconds * FEWEST_PASSES < direct.seconds * plan.passes
        for plan in planner.plans
        if planner.solver_of(plan).iterates
    )


def _short_sizes(job: Job, affords: Callable[[int], bool]) -> list[int]:
    """The most rows that can be afforded, after a far smaller sample if that could settle the matter."""
    if job.options.keeps_all:
        return []
    count = job.options.fixed_count or 0
    sizes = [size for least, per_component in SHORT_SIZES if affords(size := max(least, per_component * count))]
    quick = [size for size in sizes[:1] if 2 * count < size <= sizes[-1] / 2]
    return quick + sizes[-1:]


def _seconds_for(n_rows: int, job: Job, prices: Prices) -> float:
    """The time to take a sample, and to find its eigenvalues."""
    rows = Job(job.options, n_rows, job.n_features, np.dtype(np.float64), 8, bytes_per_second=job.bytes_per_second)
    size = min(n_rows, job.n_features)
    return PASS_SECONDS + 3 * prices.read(rows) + prices.gram(rows.n_cells, size, Precision.FLOAT64) + prices.eigh(size)


@np.errstate(all="ignore")
def outlook_of(sample: Array, n_rows: int, options: Options) -> Outlook | None:
    """The outlook for `n_rows` like those of the sample; None if it shows nothing."""
    n_sampled, n_features = sample.shape
    is_wide = n_rows < n_features
    # What float32 cannot show needs float64 products of wide data in any case. Tall data may be deflated instead.
    rows = sample.astype(float_dtype(sample.dtype) if is_wide else np.float64)
    variances = _centre(rows, options)[1]
    products = (rows @ rows.T if n_sampled < n_features else rows.T @ rows).astype(np.float64)
    total = products.trace()
    if not (0 < total < np.inf and np.isfinite(products).all()):
        return None
    is_long = n_sampled > 2 * n_features
    if is_long:
        live = products.diagonal() > 0  # a constant column is a null component in any precision
        products = products[np.ix_(live, live)]
        found, vectors = (part[..., ::-1] for part in np.linalg.eigh(products / total))
        shares = np.maximum(found, TINY)
        sample_edge = 0.0
    else:
        found = np.linalg.eigvalsh(products / total)[::-1]
        shares, sample_edge = _extrapolated(found, sample.shape, n_rows, options.fixed_count or 0)
    count = _count_kept(shares, total / (n_sampled - 1), options)
    if is_long:
        is_measured = True
        tail = shares[count:].sum() if count < len(shares) else np.inf
        least_to_diagonal = (shares[:count] / (products.diagonal() / total @ vectors[:, :count] ** 2)).min()
    elif count < len(shares):
        n_shown = min(sample.shape) // 2
        is_measured = count < n_shown
        n_measured = min(count, n_shown)
        tail = found[n_measured:].sum() * (n_features - count) / (n_features - n_measured)
        least_to_diagonal = shares[count - 1] * min(n_rows, n_features)
    else:
        return None
    is_clear = is_measured and bool(found[count - 1] > CLEAR_RATIO * sample_edge)
    suits_float32 = in_float32_range(np.sqrt(variances))
    return Outlook(tuple(shares), count, tail, least_to_diagonal, is_long, is_measured, is_clear, suits_float32)


def _extrapolated(found: Floats, shape: tuple[int, int], n_rows: int, count: int) -> tuple[Floats, float]:
    """The leading eigenvalues of all `n_rows`, from those of a short sample; and the edge of that sample's noise."""
    n_sampled, n_features = shape
    n_shown = min(shape) // 2
    noise = _noise(found, shape, most_signals=min(count + NOISE_FROM, n_shown))
    sample_edge = _edge(noise, n_sampled, n_features)
    n_listed = min(max(n_shown, LISTED_PER_COMPONENT * count), n_rows, n_features)
    n_shown = min(n_shown, n_listed)
    places = (np.arange(n_listed) + 0.5) / min(n_rows, n_features)
    values = _edge(noise, n_rows, n_features) * (1 - NOISE_FALL * places ** (2 / 3))
    values[:n_shown] += np.maximum(found[:n_shown] - sample_edge, 0)
    return np.maximum(values, TINY), sample_edge


def _edge(noise: float, n_rows: int, n_features: int) -> float:
    return noise * (1 + (n_features / n_rows) ** 0.5) ** 2


def _noise(found: Floats, shape: tuple[int, int], most_signals: int) -> float:
    """The variance that is left when the signals are taken out: the fewest that leave all else under its edge."""
    n_sampled, n_features = shape
    for n_signals in range(most_signals + 1):
        noise = max(found[n_signals:].sum(), 0) / (n_features - n_signals) * n_sampled / (n_sampled - n_signals)
        if found[n_signals] <= _edge(noise, n_sampled, n_features):
            break
    return noise


def _count_kept(shares: Floats, total: float, options: Options) -> int:
    """As many as there are `shares`, if those do not tell."""
    counts = [len(shares), options.fixed_count or len(shares)]
    if isinstance(options.n_components, float):
        counts.append(1 + int(np.sum(shares.cumsum() <= options.n_components)))
    if options.min_eigenvalue is not None:
        counts.append(int(np.sum(shares * total >= options.min_eigenvalue)))
    return max(1, min(counts))


@np.errstate(all="ignore")
def deflation_of(sample: Array, options: Options, count: int) -> Deflation:
    """The deflation along a sample's leading directions about its mean, as products are even with no centring."""
    rows = sample.astype(np.float64)
    centring = _centre(rows, replace(options, center=True))[0]
    return Deflation.of(rows, centring, count)


def _centre(rows: Array, options: Options) -> tuple[Centring, Floats]:
    """Centre and scale the rows in place, as the fit will. Return that map, and the variances before it.

    A gap counts as its column's mean.
    """
    gaps = ~np.isfinite(rows)
    has_gaps = gaps.any()
    if has_gaps:
        np.copyto(rows, 0, where=gaps)
    n_seen = len(rows) - np.count_nonzero(gaps, axis=0) if has_gaps else len(rows)
    mean = rows.sum(axis=0, dtype=np.float64) / np.maximum(n_seen, 1)
    rows -= mean.astype(rows.dtype)
    if has_gaps:
        np.copyto(rows, 0, where=gaps)
    squares = np.einsum("ij,ij->j", rows, rows).astype(np.float64)
    nothing = np.zeros(len(mean))
    centring = centring_for(Moments(len(rows), len(rows), mean, nothing, squares, nothing, "diagonal"), options)
    if not options.center:
        rows += mean.astype(rows.dtype)
    if options.rescales:
        rows *= centring.gain.astype(rows.dtype)
    return centring, squares / len(rows)
