"""Pairs, language models and the two ways in which a text changes, for a model given by name."""

import csv
from pathlib import Path

import numpy as np
import pytest

import fastrob as fr
from tests.domains.domain_models import text_model


@pytest.fixture(autouse=True)
def _no_progress_bars():
    """Those of transformers would share the stream with the one line of an error."""
    pytest.importorskip("transformers").logging.disable_progress_bar()


def saved(*parts):
    for part in parts:
        part.save_pretrained("model")


def test_pairs_come_from_two_columns(cli):
    saved(*text_model("bert"))
    Path("t.csv").write_text("Answer;id;query\nnot a dull film;1;good fun\nbad;2;the film\n")
    pairs = [("good fun", "not a dull film"), ("the film", "bad")]
    given = "--model model --data t.csv --column query --second-column answer"
    cli(f"explain {given} --pictures 0 --out mine")
    expected = fr.explain(fr.text_classifier("model"), pairs).scores
    np.testing.assert_allclose(np.load("mine/scores.npy"), expected, atol=1e-4)
    with Path("mine/top.csv").open(encoding="utf-8-sig") as file:
        assert next(csv.DictReader(file))["input"] == "good fun ‖ not a dull film"
    assert "mine" in cli(f"evaluate {given} --scores mine --criteria necessity --limit 1").out
    assert "no column 'reply'" in cli(f"explain {given} --second-column reply", status=1).err


def test_a_language_model_takes_a_token_as_contrast_and_either_perturbation(cli):
    saved(*text_model("gpt2", "AutoModelForCausalLM", bos_token_id=0, eos_token_id=0))
    Path("t.txt").write_text("a good film\n")
    given = "explain --model model --data t.txt --contrast a --pictures 0 --budget 100"
    assert "budget is not an option" in cli(given, status=1).err
    cli(f"{given} --perturb embeddings --out mine")
    expected = fr.explain(
        fr.text_classifier("model", perturb="embeddings"), "a good film", contrast="a", budget=100
    )
    np.testing.assert_allclose(np.load("mine/scores.npy"), expected.scores, atol=1e-4)
    assert "--perturb is for" in cli("explain --data x.npy --perturb words", "texts", status=1).err
