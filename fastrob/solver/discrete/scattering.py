"""Finds flips that no slope points to, by trying rows all over a job's box, or all of them."""

import torch
from torch import Tensor

from fastrob.checks import generator
from fastrob.solver.discrete.lattice import BLOCK_ELEMENTS, Incumbents

# A row's changes reach between these multiples of the best flip's norm. They are taken back afterwards.
_REACH = (0.5, 1.5)
# A box of so many rows is tried whole: where a flip is known, and where none is.
_FEW_ROWS, _MANY_ROWS = 256, 4096


def random_rows(known: Incumbents, jobs: Tensor, count: int, seed: int) -> Tensor:
    """(k, count, C). Every job meets the same draws, from few changes to many."""
    lattice = known.lattice
    turns, places, shares = torch.rand(3, count, len(lattice.unit), generator=generator(seed)).to(
        known.origin
    )
    lower, origin, upper = (one[jobs, None] for one in (known.lower, known.origin, known.upper))
    reach = (
        known.least[jobs, None, None] * (_REACH[0] + (_REACH[1] - _REACH[0]) * shares[:, :1]) * lattice.unit
    )
    # A third lie at an end.
    numbers = lower.maximum(origin - reach).lerp(
        upper.minimum(origin + reach), (1.5 * places - 0.25).clamp(0, 1)
    )
    rows = (places * lattice.choices).floor().where(lattice.categorical, numbers)
    rows = rows.round().where(lattice.whole, rows)
    free = known.free[jobs, None] & (~lattice.whole | (reach > 1))
    changes = turns < torch.linspace(0.15, 1, count).to(turns)[:, None]
    return rows.where(changes & free, origin)


def random_flips(known: Incumbents, jobs: Tensor, count: int, keep: int, seed: int) -> tuple[Tensor, Tensor]:
    """The jobs and rows of each job's `keep` cheapest flips among `count` random rows, if it has so many."""
    found = [(jobs[:0], known.origin[:0])]
    for some in jobs.split(max(1, BLOCK_ELEMENTS // (count * len(known.lattice.place))))[: len(jobs)]:
        rows, owners = random_rows(known, some, count, seed).flatten(0, 1), some.repeat_interleave(count)
        price = known.price(owners, rows).where(known.flips(owners, rows)[0], torch.inf).view(-1, count)
        price, places = price.sort(dim=1, stable=True)
        fresh = price.diff(dim=1, prepend=0 * price[:, :1]) > 0
        job, place = (fresh & price.isfinite() & (fresh.cumsum(1) <= keep)).nonzero().unbind(1)
        found.append((some[job], rows[job * count + places[job, place]]))
    owners, rows = map(torch.cat, zip(*found, strict=True))
    return owners, rows


def exhaust(known: Incumbents, jobs: Tensor) -> Tensor:
    """Tries every row that could gain, for the jobs that have few such rows. Returns the other jobs."""
    lattice, origin, least = known.lattice, known.origin[jobs], known.least[jobs]
    reach = (least[:, None] * lattice.unit).floor()
    first = known.lower[jobs].maximum(origin - reach).where(~lattice.categorical, 0)
    # A category's places are its choices, and then its own value if that is none of them.
    switches = (lattice.choices + (origin >= lattice.choices)).where(known.free[jobs] & (reach > 0), 1)
    sizes = switches.where(lattice.categorical, known.upper[jobs].minimum(origin + reach) - first + 1)
    counts = sizes.where(lattice.whole, 1 + _MANY_ROWS * known.free[jobs]).prod(1)
    small = counts <= torch.where(least.isinf(), _MANY_ROWS, _FEW_ROWS)
    places, sizes = small.nonzero()[:, 0], sizes.where(lattice.whole, 1)
    counts = counts[places].long()
    ends, total = counts.cumsum(0), int(counts.sum())
    step = max(1, BLOCK_ELEMENTS // len(lattice.place))
    for start in range(0, total, step):
        numbers = torch.arange(start, min(start + step, total), device=jobs.device)
        which = torch.searchsorted(ends, numbers, right=True)
        at, numbers = places[which], numbers - (ends - counts)[which]
        # A row's number has a digit for each column.
        size = sizes[at]
        rows = first[at] + numbers[:, None] // (size.cumprod(1) / size) % size
        stays = (size == 1) | (lattice.categorical & (rows >= lattice.choices))
        known.offer(jobs[at], origin[at].where(stays, rows))
    return jobs[~small]
