PYTHON ?= python3
# LeRobot needs Python 3.12 or later.
PEER_PYTHON ?= 3.12
BIN := .venv/bin
INSTALLED := .venv/.installed
INSTALLED_FULL := .venv/.installed-full
ON_ALL_CORES := -q -n auto --maxprocesses 8 --dist worksteal
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest $(ON_ALL_CORES)

.PHONY: run install install-full lint bench reference gpu gpu-wheels gpu-doctor gpu-tests gpu-bench gpu-site
.PHONY: test test-slow test-long test-null-gpu test-lerobot test-peers test-install

run: $(INSTALLED)
	$(BIN)/snakemake --cores 8 results/pi05/model.ckpt

install: $(INSTALLED)

install-full: $(INSTALLED_FULL)

test: $(INSTALLED)
	$(PYTEST) -m "not (slow or long or peer or install)"

test-slow: $(INSTALLED)
	$(PYTEST) -m "slow and not long"

test-long: $(INSTALLED_FULL)
	$(PYTEST) -m long

test-null-gpu: $(INSTALLED)
	$(BIN)/python -m tests.null_gpu pytest -q tests/null_gpu

test-lerobot: .venv-lerobot/lerobot-0.6/.installed
	OMP_NUM_THREADS=1 .venv-lerobot/bin/pytest $(ON_ALL_CORES) tests/lerobot

test-peers: $(INSTALLED) .venv-openpi/.installed
	$(BIN)/pytest -q -m peer

test-install: $(INSTALLED_FULL)
	$(BIN)/pytest -q -m install

# For a GPU machine without a network: gather what it may lack here, copy the checkout there, and run
# `make gpu GPU_PYTHON=python3`. That Python must have torch, torchvision and the common scientific packages.
GPU_PYTHON ?= $(BIN)/python
GPU_PYTHON_VERSION ?= 3.12
WHEELS := .gpu-wheels
DOWNLOAD := $(PYTHON) -m pip download --quiet --constraint constraints.txt --dest $(WHEELS) --only-binary :all: \
	--python-version $(GPU_PYTHON_VERSION) $(patsubst %,--platform manylinux%_x86_64,_2_28 _2_27 _2_17 2014)
ON_GPU := PYTHONPATH=$(CURDIR)/$(WHEELS)/site $(GPU_PYTHON) -m

gpu-wheels:
	rm -rf $(WHEELS)
	$(DOWNLOAD) beautifulsoup4 google-crc32c hypothesis pydantic pytest pyyaml safetensors sentencepiece typer
	$(DOWNLOAD) --no-deps simplejpeg timm

# A failed test does not keep the benchmarks from running.
gpu:
	$(MAKE) --keep-going gpu-doctor gpu-tests gpu-bench

gpu-doctor: gpu-site
	$(ON_GPU) egopipe doctor --gpu

gpu-tests: gpu-site
	$(ON_GPU) pytest -q -m gpu $$(grep -rl --include='test_*.py' mark.gpu tests)

gpu-bench: gpu-site
	$(ON_GPU) benchmarks.request
	$(ON_GPU) benchmarks.train_step

gpu-site:
	if [ -d $(WHEELS) ] && [ ! -d $(WHEELS)/site ]; then \
		$(GPU_PYTHON) -m pip install --quiet --no-index --no-deps --no-compile --target $(WHEELS)/site $(WHEELS)/*.whl; \
	fi

bench: $(INSTALLED_FULL) .venv-peers/.installed
	for name in convert formats augment pi05_step serve scale page robot_loop; do $(BIN)/python -m benchmarks.$$name || exit; done
	for name in loaders clips tokens fed_training normstats lerobot_parity lerobot_step export; do .venv-peers/bin/python -m benchmarks.$$name || exit; done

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

$(INSTALLED_FULL): $(INSTALLED)
	$(BIN)/python -m pip install --constraint constraints.txt --editable ".[dev-full]"
	touch $@

# uv installs LeRobot and its torch in a fraction of pip's time.
define lerobot_environment
	$(BIN)/uv venv --quiet --clear --python $(PEER_PYTHON) $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) -e ".[lerobot,onnx]" -e client -e lerobot_plugin $(1)
	touch $@
endef

.venv-lerobot/.installed: $(INSTALLED_FULL) lerobot_plugin/pyproject.toml
	$(call lerobot_environment,"lerobot[pusht]==0.7.1" "lerobot[training]" hypothesis pytest pytest-xdist)

# What release 0.2 ran on, for the test of its model files.
.venv-lerobot/lerobot-0.6/.installed: .venv-lerobot/.installed
	$(BIN)/uv pip install --quiet --python .venv-lerobot --target $(@D) --no-deps \
		lerobot==0.6.1 transformers==5.5.4 tokenizers==0.22.2
	touch $@

.venv-peers/.installed: $(INSTALLED_FULL) benchmarks/peers.txt
	$(call lerobot_environment,--requirement benchmarks/peers.txt)

.venv-openpi/.installed: benchmarks/openpi-client.txt
	$(PYTHON) -m venv .venv-openpi
	.venv-openpi/bin/python -m pip install --requirement benchmarks/openpi-client.txt
	touch $@
