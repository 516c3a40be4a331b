import gc
import warnings

import pytest
import torch

import fastrob as fr
from fastrob.solver import Jobs, open_problem, solver_for
from fastrob.solver.graphs import Graphs
from tests.guards.guard_kit import QUICK, convnet, inputs, linear


def elementwise_solve(gpu, n, rows=24, wrap=lambda logits: logits, **options):
    """A model whose logits come from single elements, so that its bits do not depend on the batch."""
    x = torch.rand(24, n, generator=torch.Generator().manual_seed(0))[:rows].to(gpu)
    classifier = fr.Classifier(lambda x: wrap((2 * x[:, :5]).square() + x[:, -5:]), bounds=(0, 1))
    return fr.robustness(classifier, x, **options)


@pytest.mark.parametrize("n", [784, 20000])
def test_a_row_does_not_depend_on_the_batch(gpu, n):
    alone, among = elementwise_solve(gpu, n, 1), elementwise_solve(gpu, n)
    assert alone.solved.all() and torch.equal(alone.adversarial, among.adversarial[:1])


@pytest.mark.parametrize("n", [784, 20000])
def test_graphs_change_no_bit(gpu, steps, monkeypatch, n):
    replayed = elementwise_solve(gpu, n, chunk_size=8)
    assert not steps.obstacles and steps.replayed > 4 * steps.eager
    monkeypatch.setenv("FASTROB_GRAPHS", "0")
    assert torch.equal(replayed.adversarial, elementwise_solve(gpu, n, chunk_size=8).adversarial)


@pytest.mark.parametrize("options", [{}, {"norm": 1}, {"contrast": 1}, {"solver": fr.BisectionPGD(steps=3)}])
def test_a_step_never_waits_for_the_device(gpu, monkeypatch, options):
    real_run, widths = Graphs.run, []

    def run(graphs, width, step):
        widths.append(width)
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.set_sync_debug_mode("error")
        try:
            real_run(graphs, width, step)
        finally:
            torch.cuda.set_sync_debug_mode(0)

    monkeypatch.setenv("FASTROB_GRAPHS", "0")
    monkeypatch.setattr(Graphs, "run", run)
    net = convnet().to(gpu)
    clf = fr.Classifier(lambda x, shift: net(x + shift).softmax(1), bounds=(0, 1))
    fr.robustness(clf, fr.Batch(inputs(5).to(gpu), (inputs(5, seed=1).to(gpu) / 9,)), **options)
    assert len(widths) > 8


def test_every_search_of_a_call_replays_the_same_graphs(gpu, steps):
    clf = fr.Classifier(convnet().to(gpu), bounds=(0, 1))
    fr.explain(clf, inputs(), criterion="sufficiency", budget=1000)
    assert not steps.obstacles and steps.replayed > 4 * steps.eager


def test_a_call_works_on_the_callers_stream(gpu, steps):
    expected = fr.robustness(fr.Classifier(convnet(), bounds=(0, 1)), inputs(8)).epsilon
    with torch.cuda.stream(torch.cuda.Stream()):
        found = fr.robustness(fr.Classifier(convnet().to(gpu), bounds=(0, 1)), inputs(8)).epsilon.cpu()
    assert not steps.obstacles
    torch.testing.assert_close(found, expected, rtol=0.01, atol=0)


def test_graphs_outlive_those_of_other_problems_and_of_a_smaller_workspace(gpu, steps):
    clf, x = fr.Classifier(convnet().to(gpu), bounds=(0, 1)), inputs(6)
    with open_problem(clf, x) as problem:

        def solved(count):
            jobs = Jobs(problem.space.everyone[:count], lambda ids: problem.space.counted[ids])
            return torch.cat([part.epsilon for part in solver_for(problem, QUICK).solve(jobs)])

        solved(2)
        first = solved(6)
        fr.robustness(clf, x)
        gc.collect()
        torch.cuda.empty_cache()
        assert torch.equal(solved(6), first) and not steps.obstacles


WAITS = {
    "item": lambda logits: logits.sum().item(),
    "synchronize": lambda logits: torch.cuda.synchronize(),
    "upload": lambda logits: torch.tensor([1.0, 2.0], device=logits.device),
    "in the backward pass": lambda z: z.requires_grad and z.register_hook(lambda g: g + 0 * g.sum().item()),
}


@pytest.mark.parametrize("wait", WAITS.values(), ids=WAITS)
def test_a_model_that_waits_runs_eagerly_and_leaks_nothing(gpu, steps, wait):
    def solve_and_reserved():
        found = elementwise_solve(gpu, 784, 6, lambda z: (wait(z), z)[1], solver=QUICK).adversarial.cpu()
        gc.collect()
        torch.cuda.empty_cache()
        return found, torch.cuda.memory_reserved()

    (found, _), (_, reserved), _, (_, later) = (solve_and_reserved() for _ in range(4))
    assert steps.obstacles and steps.replayed == 0 and later <= reserved
    assert torch.randn(4, device=gpu).isfinite().all()
    assert torch.equal(found, elementwise_solve(gpu, 784, 6, solver=QUICK).adversarial.cpu())
    assert steps.replayed > 0


def test_an_interrupt_ends_the_capture_and_gets_through(gpu):
    net = linear().to(gpu)

    def model(x):
        if torch.cuda.is_current_stream_capturing():
            raise KeyboardInterrupt
        return net(x)

    with pytest.raises(KeyboardInterrupt):
        fr.robustness(fr.Classifier(model, bounds=None), inputs())
    assert fr.robustness(fr.Classifier(net, bounds=None), inputs()).solved.all()
