PYTHON ?= python3
MODELS ?= pocket
NEW_ENOUGH = -c 'import sys; sys.exit(sys.version_info < (3, 11))'

.PHONY: demo test

demo: .venv/installed
	.venv/bin/python illustrate.py examples/island.md --out out/demo --pictures 5 --models $(MODELS)
	.venv/bin/python tools/demo_photos.py out/demo

test: .venv/installed
	OMP_NUM_THREADS=1 .venv/bin/python -m pytest -n 2 -m "not slow"

.venv/installed: requirements.txt pyproject.toml
	@$(PYTHON) $(NEW_ENOUGH) || { echo "mindseye needs Python 3.11 or later: name one, as in make PYTHON=python3.12" >&2; exit 1; }
	@# A .venv whose install never finished may have the wrong Python. It stays only if that is the one asked for now.
	test -e $@ || [ "$$(.venv/bin/python -V 2>&1)" = "$$($(PYTHON) -V)" ] || $(PYTHON) -m venv --clear .venv
	.venv/bin/python -m pip install --quiet $(PIP_FLAGS) --editable ".[dev]"
	touch $@
