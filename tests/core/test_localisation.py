import pytest
import torch

import fastrob as fr


def classifier(**more):
    return fr.Classifier(lambda x: x.flatten(1)[:, :2], bounds=None, **more)


def test_hit_precision_and_mass_by_hand(device):
    x, scores = torch.rand(2, 5, device=device), torch.tensor([[4.0, 1, 3, 2, -9], [1, 5, 2, 2, 0]])
    found = fr.localisation(classifier(), x, scores, [[1, 1, 0, 0, 0], [1, 0, 0, 0, 0]])
    assert found.hit.tolist() == [True, False] and found.precision.tolist() == [0.5, 0]
    assert found.mass.tolist() == pytest.approx([0.5, 0.1]) and found.chance.tolist() == pytest.approx(
        [0.4, 0.2]
    )


def test_a_constant_map_does_no_better_than_chance():
    x = torch.rand(2000, 10, generator=torch.Generator().manual_seed(0))
    found = fr.localisation(classifier(), x, torch.zeros_like(x), torch.arange(10) < 2)
    assert found.hit.float().mean() == pytest.approx(0.2, abs=0.03) and not found.mass.any()


def test_causes_by_name_by_feature_and_by_element_agree():
    batch = fr.Batch(torch.rand(2, 6), feature_names=[["a", "b", "c"], ["c", "a", "b"]])
    grouped, scores = classifier(groups=[0, 0, 1, 1, 2, 2]), torch.tensor([[3.0, 2, 1], [3, 2, 1]])
    for causes in (["a"], [["a"], ["a"]], [[1, 0, 0], [0, 1, 0]], [[0, 1, 0, 0, 0, 0], [0, 0, 1, 1, 0, 0]]):
        assert fr.localisation(grouped, batch, scores, causes).hit.tolist() == [True, False]
    for causes, fault in ((["z"], "no feature named 'z'"), ([0, 0, 0], "no cause"), ([1, 0], "has shape")):
        with pytest.raises(ValueError, match=fault):
            fr.localisation(grouped, batch, scores, causes)
