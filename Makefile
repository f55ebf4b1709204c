PYTHON ?= python3
TORCH_INDEX ?= https://download.pytorch.org/whl/cpu
BIN := .venv/bin
TORCH := $(BIN)/pip install --quiet --no-deps torch==2.13.0
PYTEST := $(BIN)/pytest -q -n 2 --dist loadfile

.PHONY: demo test test-all lint lock

demo: .venv/installed
	$(BIN)/wardsum demo $(ARGS)

test: .venv/installed-dev
	$(PYTEST) -m "not slow" $(ARGS)

test-all: .venv/installed-dev
	$(PYTEST) $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The versions that the image installs. This needs uv, and keeps each pin that still suits.
lock:
	sh deploy/lock.sh $(ARGS)

# PyPI's torch brings several GB of CUDA libraries, so the CPU build goes in first: from pip's own
# folders of wheels if it has any, or else from PyTorch's index.
.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(TORCH) --no-index 2>/dev/null || $(TORCH) --index-url $(TORCH_INDEX) \
		|| echo "No CPU build of torch is within reach, so PyPI's larger one follows."
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
