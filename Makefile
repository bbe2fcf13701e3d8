PYTHON ?= python3
MODELS ?= pocket

.PHONY: demo test

demo: .venv/installed
	.venv/bin/python illustrate.py examples/island.md --out out/demo --pictures 5 --models $(MODELS)

test: .venv/installed
	.venv/bin/python -m pytest -m "not slow"

.venv/installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet --editable ".[dev]"
	touch $@
