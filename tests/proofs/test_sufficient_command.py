import numpy as np
import pandas as pd

from tests.cli.conftest import cli  # noqa: F401

WEIGHTS = np.array([0.1, 2.0, 0.2, 4.0, 0.3, 0.4])  # of cli_models.vectors, whose bias is -3


def test_the_command_writes_the_smallest_sets_of_a_linear_model(cli):  # noqa: F811
    line = "sufficient --data x.npy --limit 5 --radius 0.2 --norm inf --budget 100 --pictures 1 --out sets"
    printed = cli(line, "vectors").out
    table, masks = pd.read_csv("sets/sets.csv"), np.load("sets/sets.npy")
    margins = np.abs(np.load("x.npy")[:5] @ WEIGHTS - 3)
    smallest = 6 - (0.2 * np.sort(WEIGHTS).cumsum() < margins[:, None]).sum(1)
    assert table["size"].tolist() == masks.sum(1).tolist() == smallest.tolist() and smallest.any()
    assert masks.dtype == bool and (0.2 * ~masks @ WEIGHTS < margins).all()
    assert table["proved"].all() and "5 of 5 proved" in printed and "1 picture" in printed

    assert "--overwrite" in cli(line, "vectors", status=1).err
    assert "radius must be" in cli("sufficient --data x.npy --radius -1", "vectors", status=1).err
