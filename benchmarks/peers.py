"""Minimum-norm attacks from adversarial-library and Foolbox, run on f(where(mask, z, x)) with z in [0, 1].

A setting that is not named here is the library's default. Those for ALMA and APGD follow the experiment
scripts in github.com/jeromerony/augmented_lagrangian_adversarial_attacks, and those for PDPGD on digits
the scripts in github.com/aam-at/cpgd.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import foolbox
import torch
from adv_lib import attacks
from adv_lib.attacks.auto_pgd import minimal_apgd
from adv_lib.utils.losses import difference_of_logits_ratio
from torch import Tensor, nn

ALMA_FIRST_STEP = {1: 0.5, 2: 0.1}
# (first step length, radius rate): the best of a small grid on the tuning inputs. FMN normalises its step
# in L2, so the default length of 1 is far too short for L-infinity.
FMN_RATES = {
    "digits": {1: (1.0, 0.3), 2: (1.0, 0.3), math.inf: (100.0, 0.05)},
    "photos": {1: (1.0, 0.05), 2: (1.0, 0.05), math.inf: (10.0, 0.05)},  # L1 and L2: the defaults
}
PDPGD_SETTINGS = {
    "digits": {"primal_lr": 1.0, "random_init": 0.5, "dual_ratio_init": 0.1},
    "photos": {"primal_lr": 0.01},
}
# The first radius that APGD's bisection tries; it searches up to twice that.
APGD_RADIUS = {"digits": {1: 50, 2: 5, math.inf: 0.5}, "photos": {1: 1000, 2: 10, math.inf: 0.05}}
APGD_BISECTIONS = 13
# Targeted APGD spends the whole budget on each of this many likeliest rivals.
APGD_RIVALS = 3
# DeepFool takes a gradient per class, so it looks at the likeliest classes only.
DEEPFOOL_CLASSES = 10


@dataclass(frozen=True)
class Outcome:
    """What a peer found. Where it failed, epsilon is inf and the witness is the clean input."""

    epsilon: Tensor  # (B,)
    witness: Tensor  # shaped like x
    gradients: Tensor  # (B,) backward passes that each row took part in
    seconds: float  # for the whole batch


class _Problem(nn.Module):
    """The masked model, and what to ask of it. `classes` are to be left, or reached if `targeted`."""

    def __init__(
        self, model: nn.Module, x: Tensor, mask: Tensor, norm: float, classes: Tensor, targeted: bool
    ) -> None:
        super().__init__()
        self.model, self.x, self.mask, self.norm = model, x, mask, norm
        self.classes, self.targeted = classes, targeted
        self.kind = "digits" if x.shape[1] == 1 else "photos"
        self.gradients = torch.zeros(len(x), dtype=torch.long, device=x.device)
        self.training = False

    def forward(self, z: Tensor, rows: Tensor | slice = slice(None)) -> Tensor:
        x, mask = self.x[rows], self.mask[rows]
        if z.shape != x.shape:
            raise RuntimeError(f"a peer passed {len(z)} of {len(x)} rows without saying which")

        def count(_: Tensor) -> None:
            self.gradients[rows] += 1

        masked = torch.where(mask, z, x)
        if masked.requires_grad:
            masked.register_hook(count)
        return self.model(masked)


def _ddn(p: _Problem, steps: int) -> Tensor:
    return attacks.ddn(p, p.x, p.classes, targeted=p.targeted, steps=steps, levels=None)


def _fmn(p: _Problem, steps: int) -> Tensor:
    length, rate = FMN_RATES[p.kind][p.norm]
    return attacks.fmn(p, p.x, p.classes, p.norm, p.targeted, steps, α_init=length, γ_init=rate)


def _alma_first_step(p: _Problem) -> Tensor:
    """The authors' first step, shortened on rows where mask and bounds leave less room along the gradient.

    ALMA doubles its learning rate until the step is that long, so it would never return on such a row.
    """
    z = p.x.clone().requires_grad_()
    ratio = difference_of_logits_ratio(p(z), p.classes, targeted=p.targeted)
    (ascent,) = torch.autograd.grad(ratio.sum() if p.targeted else -ratio.sum(), z)
    room = ((p.x + ascent.sign()).clamp(0, 1) - p.x).flatten(1).norm(p.norm, dim=1)
    flat = (ascent == 0).flatten(1).all(1)  # here ALMA takes a random direction
    wanted = ALMA_FIRST_STEP[p.norm]
    return torch.where(flat | (room > 1.01 * wanted), wanted, room / 2 - 1e-6)


def _alma(p: _Problem, steps: int) -> Tensor:
    # The authors smooth by 0.5 at 100 steps and by 0.9 at 1,000.
    smoothing = min(max(0.5 + 0.4 * math.log10(steps / 100), 0.5), 0.9)
    settings = {"distance": f"l{p.norm:g}", "init_lr_distance": _alma_first_step(p), "α": smoothing}
    return attacks.alma(p, p.x, p.classes, targeted=p.targeted, num_steps=steps, **settings)


def _pdpgd(p: _Problem, steps: int) -> Tensor:
    return attacks.pdpgd(p, p.x, p.classes, p.norm, p.targeted, steps, **PDPGD_SETTINGS[p.kind])


def _apgd(p: _Problem, steps: int) -> Tensor:
    iterations = max(steps // APGD_BISECTIONS - 1, 5)
    settings = {"binary_search_steps": APGD_BISECTIONS, "n_iter": iterations, "use_large_reps": p.norm == 1}
    return minimal_apgd(p, p.x, p.classes, p.norm, APGD_RADIUS[p.kind][p.norm], **settings)


def _targeted_apgd(p: _Problem, steps: int) -> Tensor:
    """The library's own bisection drops rows from the batch as they flip, and so would lose their masks."""
    rivals = p(p.x).argsort(dim=1, descending=True, stable=True)[:, 1 : 1 + APGD_RIVALS]
    below = p.x.new_zeros(len(p.x))
    above, best = below + 2 * APGD_RADIUS[p.kind][p.norm], p.x.clone()
    for _ in range(APGD_BISECTIONS):
        radius = (below + above) / 2
        for rival in rivals.T:
            found = attacks.apgd(p, p.x, rival, radius, p.norm, True, max(steps // APGD_BISECTIONS - 1, 5))
            flipped = p(found).argmax(1) != p.classes
            best[flipped], above = found[flipped], radius.where(flipped, above)
        below = below.where(above == radius, radius)
    return best


def _superdeepfool(p: _Problem, steps: int) -> Tensor:
    """Ignores `steps`: it stops at its first success, within the library's own caps.

    It drops finished rows, so each row carries its index in an extra element. That element has no
    gradient, and so never moves.
    """
    count = len(p.x)
    likeliest = p(p.x).argsort(dim=1, descending=True, stable=True)[:, :DEEPFOOL_CLASSES]

    def model(tagged: Tensor) -> Tensor:
        rows = (tagged[:, -1].detach() * count).round().long()
        return p(tagged[:, :-1].unflatten(1, p.x.shape[1:]), rows).gather(1, likeliest[rows])

    tags = torch.arange(count, device=p.x.device)[:, None] / count
    found = attacks.sdf(model, torch.cat([p.x.flatten(1), tags], dim=1), torch.zeros_like(p.classes))
    return found[:, :-1].reshape_as(p.x)


def _foolbox(p: _Problem, attack: foolbox.Attack) -> Tensor:
    criterion = foolbox.TargetedMisclassification if p.targeted else foolbox.Misclassification
    return attack.run(foolbox.PyTorchModel(p, bounds=(0, 1), device=p.x.device), p.x, criterion(p.classes))


def _foolbox_ddn(p: _Problem, steps: int) -> Tensor:
    return _foolbox(p, foolbox.attacks.DDNAttack(steps=steps))


def _foolbox_fmn(p: _Problem, steps: int) -> Tensor:
    attack = getattr(foolbox.attacks, {1: "L1FMNAttack", 2: "L2FMNAttack", math.inf: "LInfFMNAttack"}[p.norm])
    length, rate = FMN_RATES[p.kind][p.norm]
    return _foolbox(p, attack(steps=steps, max_stepsize=length, gamma=rate))


@dataclass(frozen=True)
class _Peer:
    attack: Callable[[_Problem, int], Tensor]
    norms: tuple[float, ...] = (1, 2, math.inf)
    targeted: bool = True


_PEERS = {
    "ddn": _Peer(_ddn, norms=(2,)),
    "fmn": _Peer(_fmn),
    "alma": _Peer(_alma, norms=(1, 2)),
    "pdpgd": _Peer(_pdpgd),
    # minimal_apgd accepts `targeted`, but its bisection then takes missing the target for success.
    "apgd": _Peer(_apgd, targeted=False),
    "apgd-t": _Peer(_targeted_apgd, norms=(math.inf,), targeted=False),
    "superdeepfool": _Peer(_superdeepfool, norms=(2,), targeted=False),
    "foolbox-ddn": _Peer(_foolbox_ddn, norms=(2,)),
    "foolbox-fmn": _Peer(_foolbox_fmn),
}


ALL = tuple(_PEERS)


def names(norm: float, *, targeted: bool = False) -> list[str]:
    """The peers that can minimise `norm`; with `targeted`, those that also take a contrast class."""
    return [name for name, peer in _PEERS.items() if norm in peer.norms and (peer.targeted or not targeted)]


def run(
    name: str,
    model: nn.Module,
    x: Tensor,
    mask: Tensor,
    norm: float,
    *,
    steps: int = 1000,
    contrast: Tensor | int | None = None,
    seed: int = 0,
) -> Outcome:
    """Runs one peer on images x (B, C, H, W) in [0, 1], and checks its answers on the real model.

    `mask` is True where x may change. One channel selects the settings for digits, three those for photos.
    """
    targeted = contrast is not None
    if name not in (able := names(norm, targeted=targeted)):
        raise ValueError(f"{name!r} is not a peer for norm {norm} and this contrast: choose from {able}")
    with torch.no_grad():
        labels = model(x).argmax(1)
    classes = torch.as_tensor(contrast, device=x.device).expand(len(x)).contiguous() if targeted else labels
    problem = _Problem(model, x, mask.expand_as(x), norm, classes, targeted)

    with torch.random.fork_rng(devices=[x.device] if x.is_cuda else []), torch.enable_grad():
        torch.manual_seed(seed)
        start = time.perf_counter()
        found = _PEERS[name].attack(problem, steps).detach()
        if x.is_cuda:
            torch.cuda.synchronize(x.device)
        seconds = time.perf_counter() - start

    # Peers return x + delta, which rounding can leave just outside the box. That is no failure.
    witness = torch.where(mask, found.clamp(0, 1), x)
    with torch.no_grad():
        predicted = model(witness).argmax(1)
    distance = (witness - x).flatten(1).norm(norm, dim=1)
    solved = (predicted == classes if targeted else predicted != labels) & distance.isfinite()
    witness[~solved] = x[~solved]
    return Outcome(torch.where(solved, distance, math.inf), witness, problem.gradients, seconds)
