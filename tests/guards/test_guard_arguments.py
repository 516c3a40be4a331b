import numpy as np
import pytest
import torch

import fastrob as fr
from tests.guards.guard_kit import CALLS, close, every_call, exact_epsilon, inputs, linear


@every_call
def test_extra_arguments_follow_their_row(call, device):
    net, x, checked = linear().to(device), inputs(3).to(device), []
    x[:, 0, 0, 0] = torch.tensor([0.1, 0.2, 0.3])
    frozen = (torch.arange(32) == 0).view(2, 4, 4)

    def model(x, tag, table, *, names, numbers, mode):
        assert table.tolist() == [1, 2, 3] and mode == "plain"
        checked.append(torch.equal(x[:, 0, 0, 0], tag))
        assert names == [f"{one:.1f}" for one in tag.tolist()] == [f"{one / 10}" for one in numbers.tolist()]
        return net(x)

    kwargs = {"names": ["0.1", "0.2", "0.3"], "numbers": np.arange(1, 4), "mode": "plain"}
    batch = fr.Batch(x, (x[:, 0, 0, 0].clone(), fr.Shared(torch.arange(1, 4))), kwargs)
    call(fr.Classifier(model, bounds=(0, 1), frozen=frozen), batch, chunk_size=5)
    assert len(checked) > 2 and all(checked)


def test_many_masks_refill_with_the_right_arguments():
    net, x = linear(), inputs(5)
    shift = inputs(5, seed=2) - 0.5
    clf = fr.Classifier(lambda x, shift: net(x + shift), bounds=None)
    found = fr.robustness(clf, fr.Batch(x, (shift,)), torch.ones(5, 7, 2, 4, 4), chunk_size=3)
    close(found.epsilon, exact_epsilon(net, x + shift)[:, None].expand(-1, 7))


def test_arguments_may_be_inference_tensors_and_be_written_to():
    net, x = linear(), inputs()
    with torch.inference_mode():
        own, shared = torch.ones(3, 1), torch.ones(3)
    clf = fr.Classifier(lambda x, own, shared: net(x) * own.add_(1) * shared, bounds=None)
    close(CALLS["robustness"](clf, fr.Batch(x, (own, fr.Shared(shared)))), exact_epsilon(net, x))
    with pytest.raises(ValueError, match="state kept between passes"):
        fr.robustness(
            fr.Classifier(lambda x, one: net(x) * one.add_(1), bounds=None), fr.Batch(x, (fr.Shared(shared),))
        )
    assert (own == 1).all() and (shared == 1).all()


def test_a_series_is_one_entry_per_row():
    pandas = pytest.importorskip("pandas")
    net, signs = linear(), pandas.Series([1, -1, 1], index=[7, 5, 3])
    clf = fr.Classifier(lambda x, sign: net(x) * sign[:, None], bounds=None)
    expected = (net(inputs()) * torch.tensor([[1], [-1], [1]])).argmax(1)
    assert torch.equal(fr.robustness(clf, fr.Batch(inputs(), (signs,))).label, expected)


@pytest.mark.parametrize(
    ("extra", "error", "words"),
    [
        ({"args": torch.ones(3)}, TypeError, "args must be a tuple"),
        ({"kwargs": [1]}, TypeError, "kwargs must be a dict"),
        ({"args": (torch.ones(2),)}, ValueError, r"args\[0\] has 2 entries for 3 inputs.*Shared"),
        ({"kwargs": {"a": {"b": torch.ones(3)}}}, TypeError, "dict of tensors"),
        ({"args": ((4, 5, 6),)}, TypeError, "may or may not be per row"),
        ({"feature_names": ["a", "b", "c"]}, ValueError, "a list of names for each"),
        ({"feature_names": [["a"]] * 3}, ValueError, "none for feature 1"),
    ],
)
def test_unclear_arguments_are_refused(extra, error, words):
    with pytest.raises(error, match=words):
        fr.robustness(fr.Classifier(linear(), bounds=None), fr.Batch(inputs(), **extra))
