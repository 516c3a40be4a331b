import math

import numpy as np
import pytest
import torch
from core_cases import NORMS, linear, linear_optimum, mlp, seeded

import fastrob as fr
from benchmarks.exact import optimum
from fastrob.demo import assets
from fastrob.solver import Jobs, open_problem, solver_for


def case(device, rows=10, n=40, share=0.5, seed=0):
    random = seeded(seed)
    return torch.rand(rows, n, generator=random).to(device), (
        torch.rand(rows, n, generator=random) < share
    ).to(device)


def assert_near(found, exact, within):
    found, exact = found.cpu().double(), torch.tensor(exact, dtype=torch.float64)
    assert torch.equal(found.isinf(), exact.isinf())
    ratio = (found / exact)[exact.isfinite()]
    assert len(ratio) and ratio.min() >= 1 - 1e-5 and ratio.max() <= 1 + within, ratio


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize(("classes", "share"), [(2, 0.5), (10, 0.5), (10, 0.1), (16, 0.3)])
def test_linear_models_are_solved_to_a_thousandth(device, norm, classes, share):
    model, (x, mask) = linear(40, classes).to(device), case(device, share=share)
    found = fr.robustness(fr.Classifier(model, bounds=(0, 1)), x, mask, norm=norm)
    assert_near(found.epsilon, [linear_optimum(model, *row, norm) for row in zip(x, mask, strict=True)], 1e-3)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("bounds", [(0, 1), (-math.inf, math.inf), (0, math.inf)])
def test_scale_sets_the_unit_of_each_element(device, norm, bounds):
    model, (x, mask) = linear(40, 3).to(device, torch.float64), case(device)
    x, scale = x.double(), 10 ** torch.linspace(-2, 2, 40)
    found = fr.robustness(fr.Classifier(model, bounds=bounds, scale=scale), x, mask, norm=norm)
    assert_near(
        found.epsilon,
        [linear_optimum(model, *row, norm, bounds, scale) for row in zip(x, mask, strict=True)],
        1e-3,
    )


@pytest.mark.parametrize("norm", NORMS)
def test_a_group_moves_all_its_elements(device, norm):
    model, groups = linear(40, 3).to(device), torch.arange(40, device=device) // 5
    x, mask = case(device)[0], case(device, n=8)[1]
    found = fr.robustness(fr.Classifier(model, bounds=(0, 1), groups=groups), x, mask, norm=norm)
    assert_near(
        found.epsilon,
        [linear_optimum(model, *row, norm) for row in zip(x, mask[:, groups], strict=True)],
        1e-3,
    )


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize(("classes", "within"), [(2, 1e-3), (6, 0.03), (1000, 0.06)])
def test_a_contrast_class_comes_out_on_top(device, norm, classes, within):
    model, (x, mask) = linear(60, classes).to(device), case(device, rows=5, n=60, share=0.9)
    contrast = model(x).argsort(1, descending=True)[:, min(classes - 1, 20)]
    found = fr.robustness(fr.Classifier(model, bounds=(0, 1)), x, mask, norm=norm, contrast=contrast)
    assert torch.equal(model(found.adversarial).argmax(1), contrast)
    exact = [linear_optimum(model, x[i], mask[i], norm, contrast=int(contrast[i])) for i in range(len(x))]
    assert_near(found.epsilon, exact, within)


def trained_mlp():
    """A 20-8-8-3 network that has learnt three curved classes."""
    model, x = mlp(20, 3, width=8), torch.rand(2000, 20, generator=seeded(0))
    classes = ((x - 0.5) @ torch.randn(20, 6, generator=seeded(1))).view(-1, 3, 2).amax(2).argmax(1)
    optimiser = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(200):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(model(x), classes).backward()
        optimiser.step()
    return model


@pytest.mark.parametrize("norm", [1, math.inf])
def test_relu_networks_are_within_3_percent_of_their_optima_and_1_at_effort_8(device, norm):
    model, (x, mask) = trained_mlp(), case("cpu", rows=24, n=20, share=0.7, seed=1)
    exact = torch.tensor([optimum(model, *row, norm).epsilon for row in zip(x, mask, strict=True)])
    classifier = fr.Classifier(model.to(device), bounds=(0, 1))
    # So few units leave the odd optimum behind a dead one, which takes more restarts than the default's.
    for effort, mean in ((1, 1.03), (8, 1.01)):
        found = fr.robustness(
            classifier, x.to(device), mask, norm=norm, solver=fr.Search(effort)
        ).epsilon.cpu()
        assert torch.equal(found.isinf(), exact.isinf())
        ratio = (found / exact)[exact.isfinite()]
        assert ratio.min() >= 1 - 2e-4 and ratio.median() <= 1.001 and ratio.mean() <= mean


def test_the_papers_solver_reaches_the_optimum_of_the_labels_logit(device):
    # With opposite weights, lowering the label's logit is the same as lowering the margin.
    model, (x, mask) = linear(40, 2).to(device), case(device, rows=4)
    model.weight.data[1] = -model.weight.data[0]
    classifier = fr.Classifier(model, bounds=None)
    found = fr.robustness(classifier, x, mask, solver=fr.BisectionPGD(steps=10))
    exact = [linear_optimum(model, *row, 2, (-math.inf, math.inf)) for row in zip(x, mask, strict=True)]
    assert found.epsilon.tolist() == pytest.approx(exact, abs=1.1e-3)
    assert (found.gradients % 10 == 0).all() and (found.gradients >= 80).all()


@pytest.mark.parametrize("solver", [fr.Search(), fr.BisectionPGD(steps=5)])
def test_an_unsolvable_mask_gives_inf_with_its_status(device, solver):
    model, x = linear(8, 2).to(device), torch.full((2, 8), 0.5, device=device)
    model.bias.data[0] = 50
    mask = torch.tensor([[True] * 8, [False] * 8])
    found = fr.robustness(fr.Classifier(model, bounds=(0, 1)), x, mask, solver=solver)
    assert found.epsilon.tolist() == [math.inf, math.inf]
    assert found.status.tolist() == [fr.Status.NOT_FOUND, fr.Status.EMPTY_MASK]
    assert torch.equal(found.adversarial, x)


def test_a_contrast_that_is_the_prediction_needs_no_change(device):
    model, (x, _) = linear(40, 3).to(device), case(device)
    found = fr.robustness(fr.Classifier(model, bounds=(0, 1)), x, contrast=int(model(x)[0].argmax()))
    already = found.label == found.label[0]
    assert torch.equal(found.epsilon == 0, already)
    assert torch.equal(found.status == fr.Status.ALREADY_CONTRAST, already)


@pytest.mark.parametrize(("classes", "within"), [(4, 2e-3), (40, 1e-2)])
def test_large_images_are_solved_too(device, classes, within):
    model = torch.nn.Sequential(torch.nn.Flatten(), linear(3 * 84 * 84, classes)).to(device)
    x = torch.rand(2, 3, 84, 84, generator=seeded(0)).to(device)
    logits, weight = model(x).detach().double(), model[1].weight.detach().double()
    label = logits.argmax(1)
    distances = (logits.amax(1, keepdim=True) - logits) / (weight[label, None] - weight).norm(dim=2)
    found = fr.robustness(fr.Classifier(model, bounds=None), x)
    assert_near(found.epsilon, distances.nan_to_num(math.inf).amin(1).tolist(), within)


def test_a_large_image_is_solved_in_l1_by_its_steepest_element(device):
    model = torch.nn.Sequential(torch.nn.Flatten(), linear(3 * 84 * 84, 4)).to(device)
    x = torch.rand(2, 3, 84, 84, generator=seeded(0)).to(device)
    (top, label), weight = model(x).detach().double().max(1, keepdim=True), model[1].weight.detach().double()
    distances = (top - model(x).detach()) / (weight[label] - weight).abs().amax(2)
    found = fr.robustness(fr.Classifier(model, bounds=None), x, norm=1)
    assert_near(found.epsilon, distances.nan_to_num(math.inf, math.inf).amin(1).tolist(), 2e-3)


def test_a_rival_from_far_behind_is_found_on_a_large_image(device):
    model = torch.nn.Sequential(torch.nn.Flatten(), linear(3 * 84 * 84, 40)).to(device)
    weight, x = model[1].weight.data, torch.zeros(1, 3, 84, 84, device=device)
    model[1].bias.data = torch.tensor([5.0, *torch.linspace(0, -1, 39)], device=device)
    weight[39] = -3 * weight[0]
    found = fr.robustness(fr.Classifier(model, bounds=None), x)
    assert found.adversarial_label == 39
    assert_near(found.epsilon, [float(6 / (4 * weight[0].norm()))], 2e-3)


@pytest.mark.parametrize("classes", [100, 1000])
def test_a_small_mask_finds_the_one_class_in_reach_among_many(device, classes):
    # Nearest-prototype logits: the classes that a mask can reach are seldom the likeliest.
    model, prototypes = linear(64, classes), torch.rand(classes, 64, generator=seeded(0))
    model.weight.data, model.bias.data = prototypes, -prototypes.square().sum(1) / 2
    x = (prototypes[:40] + 0.25 * torch.randn(40, 64, generator=seeded(1))).clamp(0, 1)
    mask, label = torch.rand(40, 64, generator=seeded(2)).argsort(1) < 10, model(x).argmax(1)
    # In L1 each rival's optimum spends the steepest elements first.
    slope = (prototypes - prototypes[label, None]).double() * mask[:, None]
    gap = (model(x).amax(1, keepdim=True) - model(x)).detach().double()
    steepness, order = slope.abs().sort(2, descending=True)
    room = torch.where(slope > 0, 1 - x[:, None], x[:, None]).gather(2, order)
    left = gap[..., None] - ((steepness * room).cumsum(2) - steepness * room)
    cost = (left.clamp(min=0) / steepness).nan_to_num(0, 0).minimum(room).sum(2)
    exact = cost.where((steepness * room).sum(2) > gap, math.inf).amin(1)
    found = fr.robustness(fr.Classifier(model.to(device), bounds=(0, 1)), x.to(device), mask, norm=1)
    assert_near(found.epsilon, exact.tolist(), 0.01)


@pytest.mark.parametrize("bounds", [None, (-20, 20)])
@pytest.mark.parametrize("free", [1, 2])
def test_one_or_two_free_elements_find_a_flip_against_the_gradient(device, bounds, free):
    def model(x):
        # The margin falls to the right, and levels off; the only flips lie within 0.5 of -3 on each element.
        well = 3 * (0.5**2 * free - (x[:, :free] + 3).square().sum(1)).clamp(min=-0.1)
        return torch.stack(
            [torch.zeros_like(well), well + 0.1 * x[:, :free].sum(1).clamp(min=-1).tanh().relu()], 1
        )

    mask = torch.arange(4) < free
    found = fr.robustness(fr.Classifier(model, bounds=bounds), torch.full((1, 4), 0.5, device=device), mask)
    assert_near(found.epsilon, [3 * free**0.5], 0.01)


@pytest.mark.parametrize("norm", NORMS)
def test_more_effort_never_gives_a_larger_epsilon(device, norm):
    classifier = fr.Classifier(trained_mlp().to(device), bounds=(0, 1))
    x, mask = case(device, rows=32, n=20, seed=2)
    found = torch.stack(
        [fr.robustness(classifier, x, mask, norm=norm, solver=fr.Search(e)).epsilon for e in (0.3, 1, 1.5, 4)]
    )
    assert (found[1:] <= found[:-1] * (1 + 1e-3)).all()
    assert (found[-1] < 0.99 * found[0]).any()


@pytest.mark.parametrize("norm", [1, 2])
def test_a_rough_network_on_a_large_image_is_solved_as_well_as_by_a_long_search(device, norm):
    torch.manual_seed(0)
    layers = [torch.nn.Conv2d(3, 8, 8, 8), torch.nn.ReLU(), torch.nn.Conv2d(8, 8, 3), torch.nn.ReLU()]
    model = torch.nn.Sequential(*layers, torch.nn.Flatten(), torch.nn.Linear(8 * 9 * 9, 50)).to(device)
    classifier, x = (
        fr.Classifier(model, bounds=(0, 1)),
        torch.rand(3, 3, 88, 88, generator=seeded(0)).to(device),
    )
    found, long = (fr.robustness(classifier, x, norm=norm, solver=fr.Search(effort)) for effort in (1, 6))
    assert found.gradients.max() <= 100 and (found.epsilon <= 1.03 * long.epsilon).all()


def test_stranded_searches_find_a_flip_far_out_in_the_box():
    """The mask is what Greedy-AS leaves of this digit. About 10 of these searches flip it, and hardly any
    that keep to careful steps."""
    bits = bytes.fromhex(
        "ffffffffffffffffffffffffffffffff9fffff037ff0e061fe03703fe02023fe00007fe00203fe000cebc010cfbc0103af"
        "c007307c00f3afe00e5b7e000cb6f000e01f001c03fcc003ffc1083fff0007ff08c47ff01100ff87fabfffffffffffffff"
    )
    mask = torch.from_numpy(np.unpackbits(np.frombuffer(bits, np.uint8))).bool()
    network, x, each = assets.network(), assets.digits(10)[0][3:4], torch.arange(64)
    with open_problem(fr.Classifier(network, bounds=(0, 1)), x) as problem:
        jobs = Jobs(0 * each, lambda ids: mask.expand(len(ids), -1), 1 + 343 * each, torch.full((64,), 4.0))
        found = torch.cat([one.witness[one.epsilon.isfinite()] for one in solver_for(problem).solve(jobs)])
    assert len(found) >= 3
    assert (found == x.flatten())[:, ~mask].all()
    assert (network(found.view(-1, 1, 28, 28)).argmax(1) != network(x).argmax(1)).all()
