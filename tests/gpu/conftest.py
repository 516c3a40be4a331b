from types import SimpleNamespace

import pytest

from fastrob.solver.graphs import Graphs


@pytest.fixture
def steps(monkeypatch):
    """Counts the solver's steps on the GPU, and gathers the reasons why some were not replayed."""
    seen, real_run = SimpleNamespace(replayed=0, eager=0, obstacles=set()), Graphs.run

    def run(graphs, width, step):
        seen.replayed += width in graphs.captured
        seen.eager += width not in graphs.captured
        real_run(graphs, width, step)
        seen.obstacles |= {graphs.obstacle} - {None}

    monkeypatch.delenv("FASTROB_GRAPHS", raising=False)
    monkeypatch.setattr(Graphs, "run", run)
    return seen
