PYTHON ?= python3
NATIVE := setup.py pyproject.toml $(wildcard csrc/*)

.PHONY: demo test lint clean

demo: .venv-demo/installed
	.venv-demo/bin/fastrob demo --out fastrob-demo

test: .venv/installed
	OMP_NUM_THREADS=1 .venv/bin/python -m pytest -n auto --maxprocesses 8 --dist worksteal $(ARGS)

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

clean:
	rm -rf .venv .venv-demo build dist *.egg-info fastrob/kernels/*.so

# Editable installs, so that only a change to the native code or the dependencies needs a new one.
.venv-demo/installed: $(NATIVE)
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install -e .
	touch $@

.venv/installed: $(NATIVE)
	$(PYTHON) -m venv .venv
	.venv/bin/pip install -e ".[dev]"
	touch $@
