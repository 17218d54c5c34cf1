PYTHON ?= python3
# LeRobot 0.6.1 needs Python 3.12 or later.
PEER_PYTHON ?= python3.12
BIN := .venv/bin
INSTALLED := .venv/.installed
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal

.PHONY: run install test test-slow test-long test-peers test-install gpu lint bench reference

run: $(INSTALLED)
	$(BIN)/snakemake --cores 8 results/pi05/model.ckpt

install: $(INSTALLED)

test: $(INSTALLED)
	$(PYTEST) -m "not slow and not peer and not install"

test-slow: $(INSTALLED)
	$(PYTEST) -m "slow and not long and not peer"

test-long: $(INSTALLED)
	$(PYTEST) -m long

test-peers: .venv-peers/.installed .venv-openpi/.installed
	.venv-peers/bin/pytest -q -m peer tests/peers

test-install: $(INSTALLED)
	$(BIN)/pytest -q -m install tests/test_install.py

# GPU_PYTHON may name an environment that is already there, on a machine without a network.
GPU_PYTHON ?= $(BIN)/python
gpu:
	$(GPU_PYTHON) -m pytest -q -m gpu $$(grep -rl --include='test_*.py' mark.gpu tests)
	$(GPU_PYTHON) -m benchmarks.train_step

bench: $(INSTALLED) .venv-peers/.installed
	for name in convert augment pi05_step serve scale; do $(BIN)/python -m benchmarks.$$name || exit; done
	for name in loaders clips tokens fed_training normstats; do .venv-peers/bin/python -m benchmarks.$$name || exit; done

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: $(INSTALLED)
	$(BIN)/egopipe reference > docs/config-reference.md

$(INSTALLED): pyproject.toml client/pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable ".[dev]" --editable ./client
	touch $@

.venv-peers/.installed: pyproject.toml benchmarks/peers.txt
	$(PEER_PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install --requirement benchmarks/peers.txt --editable . pytest hypothesis
	touch $@

.venv-openpi/.installed: benchmarks/openpi-client.txt
	$(PYTHON) -m venv .venv-openpi
	.venv-openpi/bin/python -m pip install --requirement benchmarks/openpi-client.txt
	touch $@
