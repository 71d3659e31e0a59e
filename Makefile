PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable
# On every core, where pip would use one. Some packages ship files that do not compile, and are never imported.
COMPILE := $(BIN)/python -m compileall -qq -j 0 .venv src || true
WORKERS := -n 2 --dist worksteal
# Keeps the workers' threads from spinning on each other's cores.
PASSIVE := OMP_WAIT_POLICY=passive

.PHONY: demo test test-slow test-newest test-arm lint gpu

demo: .venv/.installed
	$(BIN)/cellwright demo

test: .venv/.installed-dev
	$(PASSIVE) $(BIN)/pytest $(WORKERS) -m "not slow"

test-slow: .venv/.installed-dev
	$(PASSIVE) $(BIN)/pytest $(WORKERS) -m slow

# In an environment of its own, made anew and without constraints.txt, so that pip takes the newest releases.
test-newest:
	$(PYTHON) -m venv --clear build/newest
	build/newest/bin/python -m pip install --quiet --no-compile --editable . pytest pytest-xdist
	$(PASSIVE) build/newest/bin/pytest $(WORKERS) -m newest $$(grep -rl --include='test_*.py' mark.newest tests)

test-arm: .venv/.installed
	$(BIN)/python .ci/arm.py

# With the Python that is there, and no install: the tests of GPU kernels, then the benchmark even if one fails.
gpu: export PYTHONPATH := $(CURDIR)/src
gpu:
	$(PYTHON) -c "import torch; assert torch.cuda.is_available(), 'PyTorch finds no CUDA device'"
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest -m gpu -n logical --maxprocesses 16 --dist worksteal \
		tests/backends tests/cells tests/compiler tests/layers/test_cudnn.py; tested=$$?; \
	$(PYTHON) -m cellwright bench loops train resets cells elementwise --device cuda --no-memory \
		--shape 256,16,64,64 --shape 256,64,256,256 --shape 1024,64,1024,1024 && exit $$tested

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy src
	$(BIN)/lint-imports

.venv/pyvenv.cfg:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | .venv/pyvenv.cfg
	$(INSTALL) .
	@$(COMPILE)
	@touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | .venv/pyvenv.cfg
	$(INSTALL) '.[dev]'
	@$(COMPILE)
	@touch $@ .venv/.installed
