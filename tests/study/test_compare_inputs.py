import weakref

import numpy as np
import pytest
import torch
from study_cases import classifier, inputs, network, numbers, run
from torch.utils import data

import fastrob as fr
from fastrob.study.inputs import open_inputs

X, Y = inputs(), torch.arange(10)
PAIRS = data.TensorDataset(X, Y)


class Flow(data.IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


KINDS = {
    "array": X.numpy,
    "batch": lambda: fr.Batch(X),
    "list": lambda: list(X),
    "dataset": lambda: PAIRS,
    "dicts": lambda: [{"image": x, "label": 1, "id": "a"} for x in X],
    "loader": lambda: data.DataLoader(PAIRS, batch_size=3, drop_last=True),
    "shuffled": lambda: data.DataLoader(PAIRS, batch_size=7, shuffle=True),
    "subset": lambda: data.DataLoader(PAIRS, sampler=data.SubsetRandomSampler(range(10))),
    "distributed": lambda: data.DataLoader(PAIRS, sampler=data.DistributedSampler(PAIRS, 2, 1)),
    "batches": lambda: data.DataLoader(PAIRS, batch_sampler=[[0, 1, 2], [3, 4, 5, 6, 7, 8, 9]]),
    "collated": lambda: data.DataLoader(range(10), batch_size=3, collate_fn=lambda rows: (X[rows], Y[rows])),
    "stream": lambda: Flow(list(zip(X, Y, strict=True))),
    "streaming loader": lambda: data.DataLoader(Flow(X), batch_size=3),
    "batched stream": lambda: data.DataLoader(Flow([(X[:7], Y[:7]), (X[7:], Y[7:])]), batch_size=None),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_data_gives_the_same_result(kind, expected):
    assert numbers(run(x=KINDS[kind]())) == expected


def test_a_mapped_file_works(tmp_path, expected):
    np.save(tmp_path / "x.npy", X.numpy())
    assert numbers(run(x=np.load(tmp_path / "x.npy", mmap_mode="r"))) == expected


def test_texts_paths_and_frames_reach_the_classifier_as_they_are(tmp_path):
    def parts(x, **keywords):
        source = open_inputs(x, **keywords)
        rows = range(source.count())
        return [load() for load in source.parts([rows[start : start + 2] for start in rows[::2]])]

    assert parts("one text") == [["one text"]]
    assert parts(tmp_path) == [[tmp_path]]
    assert parts([("a", 0), ("b", "sport"), ("c", 1)]) == [["a", "b"], ["c"]]
    assert parts(data.DataLoader([{"text": "a", "label": 0}] * 3, batch_size=3)) == [["a", "a"], ["a"]]
    assert parts(data.DataLoader(["ab", "cd"], batch_size=None)) == [["ab", "cd"]]
    assert parts([("a", "b"), (("c", "d"), 1), ("e", 0)], texts=True) == [[("a", "b"), ("c", "d")], ["e"]]
    with pytest.raises(TypeError, match="a pair of texts or a text and its label"):
        parts(Flow([("a", "b")]), texts=True)
    frame = pytest.importorskip("pandas").DataFrame({"age": [30, 40, 50]}, index=[2, 0, 1])
    assert [part.age.tolist() for part in parts(frame)] == [[30, 40], [50]]


def test_a_batch_is_cut_with_all_that_belongs_to_each_input():
    shared, groups = fr.Shared(Y), torch.arange(10)
    batch = fr.Batch(
        X,
        args=(Y, shared, 2),
        kwargs={"names": list("abcdefghij")},
        groups=groups,
        frozen=X > 0,
        bounds=(X - 1, 5),
        raw=list("ABCDEFGHIJ"),
    )
    part = open_inputs(batch).take([1, 8])
    assert (part.args[0].tolist(), *part.args[1:]) == ([1, 8], shared, 2)
    assert (part.kwargs, part.raw, part.bounds[1]) == ({"names": ["b", "i"]}, ["B", "I"], 5)
    assert part.groups is groups  # It is as long as the batch, but has the shape of one input.
    assert part.frozen.equal(X[[1, 8]] > 0) and part.bounds[0].equal(X[[1, 8]] - 1)


class Augmented(data.Dataset):
    def __len__(self):
        return 10

    def __getitem__(self, row):
        return X[row] * torch.rand(()) if row > 5 else X[row]


@pytest.mark.parametrize(
    ("make", "settings", "message"),
    [
        (KINDS["shuffled"], {"methods": [X]}, "shuffles, so it is unknown .* scores"),
        (KINDS["shuffled"], {"contrast": network()(X).argmin(1)}, "shuffles, so it is unknown .* contrast"),
        (
            lambda: data.DataLoader(PAIRS, sampler=data.RandomSampler(PAIRS, True, 30)),
            {},
            "draws other inputs",
        ),
        (Augmented, {}, "random transform"),
        (lambda: Flow(iter(X)), {}, "read only once"),
        (lambda: iter(X), {}, "read only once"),
        (lambda: data.TensorDataset(X, X, X), {}, "which are labels"),
        (lambda: [{"a": x, "b": x} for x in X], {}, "which is the input"),
    ],
)
def test_data_that_could_be_misread_is_refused(make, settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        run(x=make(), **settings)


def test_only_a_few_parts_are_in_memory_at_once():
    alive, most = weakref.WeakSet(), []

    class Counting(fr.Classifier):
        def encode(self, inputs):
            batch = super().encode(inputs)
            alive.add(batch)
            most.append(sum(map(len, alive)))
            return batch

    report = run(clf=Counting(classifier().model, bounds=(-1, 1)), x=Flow(inputs(60)), criteria="deletion")
    assert report.inputs == 60
    assert max(most) <= 12
