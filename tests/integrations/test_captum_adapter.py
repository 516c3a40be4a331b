import pytest
import torch

import fastrob as fr

pytest.importorskip("captum")

from captum.attr import Attribution, NoiseTunnel
from captum.metrics import sensitivity_max

from fastrob.integrations.captum import GreedyAS

QUICK = {"budget": 300}


def top_two(scores):
    return [set(row) for row in scores.topk(2).indices.tolist()]


def test_scores_are_those_of_explain(pictures, device):
    model, x = (part.to(device) for part in pictures)
    method = GreedyAS(model, bounds=(0, 1), **QUICK)
    expected = fr.explain(fr.Classifier(model, bounds=(0, 1)), x, **QUICK).scores
    assert isinstance(method, Attribution)
    for target in (None, model(x).argmax(1), model(x).argmax(1).tolist()):
        assert torch.equal(method.attribute(x, target), expected)
    assert expected.shape == x.shape and expected.min() >= 0


def test_another_target_is_explained_and_not_ignored(specialists, device):
    model, x = (part.to(device) for part in specialists)
    method = GreedyAS(model, bounds=(0, 1))
    own, other = method.attribute(x, target=[0, 2])
    assert own[4] > own[8] and other[8] > other[4]
    expected = fr.explain(fr.Classifier(model, bounds=(0, 1)), x[1:], contrast=2).scores[0]
    assert torch.equal(other, expected)
    assert torch.equal(method.attribute(x[1:], target=-1)[0], expected)


@pytest.mark.parametrize(("target", "contrast"), [(0, 1), (1, 0), (1, 2), (2, 1)])
def test_a_contrast_ranks_the_features_of_both_classes(specialists, target, contrast):
    model, x = specialists
    scores = GreedyAS(model, bounds=(0, 1)).attribute(x, target, contrast=contrast)
    assert top_two(scores) == [{4 * target, 4 * contrast}] * 2


def test_extra_arguments_follow_their_rows(specialists):
    model, x = specialists
    orders = torch.stack([torch.arange(12), torch.arange(12).flip(0)])

    def forward(x, order, gains):
        return model(x.gather(1, order)) * gains[0]

    scores = GreedyAS(forward, bounds=(0, 1)).attribute(x, [0, 1], (orders, [2.0, 0.0, 0.0]))
    assert top_two(scores) == [{0, 4}, {11, 7}]


def test_a_feature_mask_gives_one_score_to_each_group(pictures):
    model, x = pictures
    method = GreedyAS(model, bounds=(0, 1), **QUICK)
    by_line = torch.arange(6).view(1, 1, 6, 1)
    masks = torch.cat([by_line.expand(2, 1, 6, 6), by_line.mT.expand(2, 1, 6, 6)])
    scores = method.attribute(x, target=[0, 1, 2, 0], feature_mask=masks)
    assert scores.shape == x.shape
    assert (scores[:2] == scores[:2, :1, :, :1]).all() and (scores[2:] == scores[2:, :1, :1]).all()
    assert [len(one.unique()) for one in scores] == [6] * 4
    (from_tuple,) = method.attribute((x,), feature_mask=(by_line,))
    assert torch.equal(from_tuple, method.attribute(x, feature_mask=by_line))


def test_a_classifier_brings_its_frozen_elements(specialists):
    model, x = specialists
    frozen = torch.arange(12) == 0
    scores = GreedyAS(
        fr.Classifier(model, bounds=(0, 1), groups=torch.arange(12) // 2, frozen=frozen)
    ).attribute(x)
    assert (scores[:, 0] == 0).all() and (scores[:, 1:7] > 0).all()


def test_noise_tunnel_keeps_to_the_target_when_noise_changes_the_prediction(specialists):
    model, x = specialists
    seen = []
    model.register_forward_hook(lambda module, args, output: seen.append((args[0], output.argmax(1))))
    tunnel = NoiseTunnel(GreedyAS(model, bounds=(0.0, 1.0), **QUICK))
    torch.manual_seed(0)
    scores = tunnel.attribute(x, nt_samples=13, nt_samples_batch_size=5, stdevs=0.25, target=[0, 2])
    assert any(points.max() > 1 for points, _ in seen) and any(len(set(c.tolist())) > 1 for _, c in seen)
    assert scores.shape == x.shape and scores.min() >= 0
    assert scores[0, 0] > scores[0, 8] and scores[1, 8] > scores[1, [0, 4]].max()


def test_noise_tunnel_repeats_a_contrast_per_input(specialists):
    model, x = specialists
    torch.manual_seed(0)
    scores = NoiseTunnel(GreedyAS(model, bounds=(0, 1))).attribute(
        x, nt_samples=4, stdevs=0.01, target=0, contrast=torch.tensor([1, 2])
    )
    assert scores[0, 4] > scores[0, 8] and scores[1, 8] > scores[1, 4]


def test_inputs_out_of_bounds_need_consent(pictures):
    model, x = pictures
    with pytest.raises(ValueError, match="out of bounds"):
        GreedyAS(model, bounds=(0, 1)).attribute(x * 255)
    method = GreedyAS(model, bounds=(0, 1), widen_bounds=True, **QUICK)
    assert sensitivity_max(method.attribute, x.round()[:1], n_perturb_samples=2, target=0).isfinite().all()


def test_captum_draws_the_scores(pictures):
    from captum.attr import visualization

    model, x = pictures
    scores = GreedyAS(model, bounds=(0, 1), **QUICK).attribute(x[:1])
    last = [part[0].permute(1, 2, 0).numpy() for part in (scores, x)]
    _, axes = visualization.visualize_image_attr(*last, "blended_heat_map", "positive", use_pyplot=False)
    assert axes.images[-1].get_array().argmax() == scores[0].sum(0).argmax()


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"target": 3}, ValueError, "target 3 is out of range"),
        ({"target": [0, 1, 2]}, ValueError, "one for each of 2 inputs"),
        ({"target": (0, 1)}, TypeError, "not a tuple"),
        ({"target": 0.5}, TypeError, "class number"),
        ({"target": 1, "contrast": 1}, ValueError, "contrast 1 is the explained class"),
    ],
)
def test_bad_targets_are_named(specialists, keywords, error, message):
    model, x = specialists
    with pytest.raises(error, match=message):
        GreedyAS(model, bounds=(0, 1)).attribute(x, **keywords)


def test_bounds_and_a_single_tensor_are_needed(specialists):
    model, x = specialists
    with pytest.raises(TypeError, match="bounds are missing"):
        GreedyAS(model)
    with pytest.raises(TypeError, match="additional_forward_args"):
        GreedyAS(model, bounds=None).attribute((x, x))
