import pytest
import torch
from core_cases import NORMS, RowByRow, linear, mlp, seeded

import fastrob as fr
from fastrob.solver.goals import Flip
from fastrob.solver.stepping import MOST_BLIND_STEPS
from tests.twin import Twin, answer, seated_workspace


def inputs(device, rows=12, n=24, seed=0):
    random = seeded(seed)
    x = (1.4 * torch.rand(rows, n, generator=random) - 0.2).clamp(0, 1)
    return x.to(device), (torch.rand(rows, n, generator=random) < 0.6).to(device)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("seed", range(4))
def test_witnesses_are_valid(device, norm, seed):
    n = 17 + 9 * seed
    model, (x, mask) = mlp(n, seed=seed).to(device), inputs(device, n=n, seed=seed)
    x[x == 0] = -0.0
    frozen = torch.arange(n, device=device) % 7 == 0
    found = fr.robustness(fr.Classifier(model, bounds=(0, 1), frozen=frozen), x, mask, norm=norm, seed=seed)
    solved, fixed = found.solved, ~mask | frozen
    assert solved.sum() >= 6
    assert torch.equal(found.adversarial[fixed].view(torch.int32), x[fixed].view(torch.int32))
    assert found.adversarial.min() >= 0 and found.adversarial.max() <= 1
    classes = model.double()(found.adversarial.double()).argmax(1)
    assert torch.equal(classes != found.label, solved) and torch.equal(classes, found.adversarial_label)
    torch.testing.assert_close(found.epsilon[solved], (found.adversarial - x).norm(norm, dim=1)[solved])


@pytest.mark.parametrize("norm", NORMS)
def test_a_row_depends_on_neither_its_neighbours_nor_the_chunk(device, norm):
    classifier, (x, mask) = fr.Classifier(RowByRow().to(device), bounds=(0, 1)), inputs(device)
    whole = fr.robustness(classifier, x, mask, norm=norm)
    assert whole.solved.sum() >= 6
    for rows, chunk in (([5], None), ([7, 2, 2, 11], None), (list(range(12)), 1), (list(range(12)), 5)):
        part = fr.robustness(classifier, x[rows], mask[rows], norm=norm, chunk_size=chunk)
        assert torch.equal(part.epsilon, whole.epsilon[rows])


def test_a_seed_repeats_and_another_differs(device):
    classifier, (x, mask) = fr.Classifier(mlp().to(device), bounds=(0, 1)), inputs(device)
    first, again, other = (fr.robustness(classifier, x, mask, seed=seed).adversarial for seed in (3, 3, 4))
    assert torch.equal(first, again) and not torch.equal(first, other)


def test_many_masks_give_what_each_gives_alone_in_capped_passes(device):
    model, x = RowByRow().to(device), inputs(device, rows=3)[0]
    classifier, masks = fr.Classifier(model, bounds=(0, 1)), inputs(device, rows=21)[1].view(3, 7, 24)
    widths = []
    with model.register_forward_pre_hook(lambda _, args: widths.append(len(args[0]))):
        many = fr.robustness(classifier, x, masks, chunk_size=4)
    assert max(widths) == 4 and many.adversarial.shape == (3, 7, 24)
    alone = torch.stack([fr.robustness(classifier, x, masks[:, i]).epsilon for i in range(7)], 1)
    torch.testing.assert_close(many.epsilon, alone, rtol=1e-2, atol=0)
    assert fr.robustness(classifier, x, masks, witnesses=False).adversarial is None


def test_effort_buys_tightness_and_easy_rows_stop_early(device):
    classifier, (x, mask) = fr.Classifier(mlp(width=64).to(device), bounds=(0, 1)), inputs(device, rows=40)
    low, usual, high = (
        fr.robustness(classifier, x, mask, solver=fr.Search(effort)) for effort in (0.25, 1, 4)
    )
    solved = low.solved & usual.solved & high.solved
    assert low.epsilon[solved].mean() > usual.epsilon[solved].mean() > high.epsilon[solved].mean()
    spent = [found.gradients[solved].float().mean() for found in (low, usual, high)]
    assert spent[0] < 30 and 45 < spent[1] <= 66 and 180 < spent[2] < 270
    assert fr.robustness(fr.Classifier(linear(24, 2).to(device), bounds=None), x).gradients.max() <= 15


def test_reported_gradients_are_those_the_model_ran(device):
    model, (x, mask) = mlp().to(device), inputs(device, rows=1)
    rows = torch.zeros((), device=device)  # A replayed graph calls no hook, but repeats this sum.

    def count(module, args):
        rows.add_(len(args[0]) * args[0].requires_grad)

    with model.register_forward_pre_hook(count):
        found = fr.robustness(fr.Classifier(model, bounds=(0, 1)), x, mask)
    assert 0 <= rows - found.gradients.sum() - 4 < MOST_BLIND_STEPS  # 4 are the probe's


@pytest.mark.parametrize("n", [37, 784])
def test_the_fused_step_matches_its_plain_torch_twin(device, n):
    model = torch.nn.Sequential(linear(n, 16), torch.nn.Tanh(), linear(16, 2)).to(device, torch.float64)
    x, mask = inputs(device, rows=6, n=n)
    x, noise = x.double(), torch.randn(n, generator=seeded(1)).to(device, torch.float64)
    label, rival = model(x).topk(2).indices.split(1, 1)
    work = seated_workspace(x, mask, rival, 2, 0.3, 0.25, noise)
    twin = Twin(x, mask, rival, 0.3, 0.25, passes=30)
    for _ in range(6):
        found = answer(model, Flip(label[:, 0], 2), work.point, work.weights)
        work.step(*found)
        twin.step(*found, noise)
        # The kernel ends its search for the push within a hundredth of the rate.
        assert ((work.point - twin.point).norm(dim=1) <= 0.02 * twin.delta.norm(dim=1)).all()


def test_one_mask_in_the_shape_of_x_is_not_read_as_a_mask_per_channel(device):
    model = torch.nn.Sequential(torch.nn.Flatten(), linear(12, 3)).to(device)
    classifier = fr.Classifier(model, bounds=None, groups=torch.arange(4).expand(3, 4))
    x, mask = inputs(device, rows=2, n=12)[0].view(2, 3, 4), torch.tensor([1, 1, 0, 0])
    assert torch.equal(
        fr.robustness(classifier, x, mask.expand(1, 3, 4)).epsilon, fr.robustness(classifier, x, mask).epsilon
    )


@pytest.mark.parametrize("unit", [1, 255])
def test_a_flat_model_is_solved_from_an_unbounded_zero_in_any_units(device, unit):
    def model(x):
        return torch.stack([torch.ones_like(x[:, 0]), (x / unit - 0.5).relu().sum(1)], 1)

    found = fr.robustness(fr.Classifier(model, bounds=None), torch.zeros(1, 8, device=device))
    # With k elements past the kink, each must reach 0.5 + 1 / k.
    assert 2**0.5 <= found.epsilon / unit <= 1.001 * 8**0.5 * (0.5 + 1 / 8)
