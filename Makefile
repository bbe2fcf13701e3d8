PYTHON ?= $(shell command -v python3.15 || echo python3)
MODELS ?= pocket
TASK ?= activitynet
NEW_ENOUGH = -c 'import sys; sys.exit(sys.version_info < (3, 15))' 2> /dev/null

.PHONY: inlg wit demo test

inlg: .venv/installed
	recipes/inlg.sh $(TASK)

wit: .venv/installed
	recipes/wit.sh

demo: .venv/installed
	.venv/bin/python illustrate.py examples/island.md --out out/demo --pictures 5 --models $(MODELS)
	.venv/bin/python tools/demo_photos.py out/demo

test: .venv/installed
	OMP_NUM_THREADS=1 .venv/bin/python -m pytest -n 2 -m "not slow"

.venv/installed: requirements.txt pyproject.toml
	.venv/bin/python -m pip install --quiet $(PIP_FLAGS) --editable ".[dev]"
	touch $@

# A .venv is made anew unless it has a Python that is new enough, and pip.
ifneq ($(shell .venv/bin/python $(NEW_ENOUGH) && test -e .venv/bin/pip && echo usable), usable)
.PHONY: new-venv
.venv/installed: new-venv
new-venv:
	@$(PYTHON) $(NEW_ENOUGH) || { echo "mindseye needs Python 3.15. Install it, or name it: make PYTHON=/path/to/python3.15" >&2; exit 1; }
	@test ! -e .venv || echo "Replacing .venv, which is from an older Python or no longer works."
	rm -rf .venv
	$(PYTHON) -m venv .venv
endif
