PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin
READY := .venv/.ready

.PHONY: setup train test test-all test-gpu lint benchmark

setup: $(READY)

# An environment that cannot run, as after an interrupted setup or a move, is made again.
WORKS := $(BIN)/pip --version >/dev/null 2>&1
$(shell $(WORKS) || rm -f $(READY))

# If PYTHON already has a torch that will do, the environment borrows its packages and downloads none.
FIND_TORCH := -c "import torch; assert torch.__version__ >= (2, 11); print(torch.__path__[0] + '/..')"
PACKAGES = $$($(BIN)/python -c "import sysconfig; print(sysconfig.get_path('purelib'))")

$(READY): requirements.txt pyproject.toml
	@$(WORKS) || $(PYTHON) -m venv --clear .venv
	@$(BIN)/python $(FIND_TORCH) >/dev/null 2>&1 \
		|| $(PYTHON) $(FIND_TORCH) 2>/dev/null >"$(PACKAGES)/borrowed.pth" \
		|| $(BIN)/python -m pip install $(TORCH)
	$(BIN)/python -m pip install -r requirements.txt
	@touch $@

train: $(READY)
	$(BIN)/python train.py $(ARGS)

test: $(READY)
	$(BIN)/python -m pytest -n 2 --dist worksteal -m "not slow" $(ARGS)

# Also needs a C++ compiler with CMake, Chromium, firefox-esr, pdflatex and pdftotext on the PATH.
test-all: $(READY)
	$(BIN)/python -m pip install -r tests/requirements-slow.txt
	$(BIN)/python -m pytest -n 2 --dist worksteal $(ARGS)

test-gpu: $(READY)
	$(BIN)/python -m pytest -m gpu $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

benchmark: $(READY)
	$(BIN)/python -m benchmarks $(ARGS)
