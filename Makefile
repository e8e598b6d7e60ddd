PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
MODEL := HuggingFaceTB/SmolLM2-135M-Instruct

.PHONY: demo test lint test-models families kernel-check gpu-check gpu-bench hpu-check

$(VENV)/ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

demo: $(VENV)/ready
	$(BIN)/attnrewrite generate $(MODEL) --plan examples/all_passes.toml --prompt "Name the capital of France."

test: $(VENV)/ready
	$(BIN)/pytest --quiet --numprocesses auto --maxprocesses 8 --dist worksteal

# mypy wants passes/ and backends/ where they are installed: inside the package.
lint: $(VENV)/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/typed && mkdir -p build/typed && cp -r attnrewrite build/typed && cp -r passes backends build/typed/attnrewrite
	cd build/typed && $(abspath $(BIN))/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache attnrewrite

test-models: $(VENV)/ready
	$(BIN)/pytest --quiet -m models

families: $(VENV)/ready
	$(BIN)/python -m tests.sweep

kernel-check: $(VENV)/ready
	$(BIN)/python -m tests.cross_compile 80 89 90 100 --sizes

# The targets below use the Python that is there, offline, and install nothing.
WORKERS = $(shell $(PYTHON) -c "import xdist" 2>/dev/null && echo --numprocesses 8)

gpu-check:
	$(PYTHON) -c "import torch; assert torch.cuda.is_available(), 'there is no CUDA card'"
	HF_HUB_OFFLINE=1 $(PYTHON) -m pytest --quiet $(WORKERS) -m gpu tests/test_kernels.py tests/test_backends.py tests/test_fp8.py tests/test_fuse.py

gpu-bench:
	HF_HUB_OFFLINE=1 $(PYTHON) -m benchmarks.kernels
	HF_HUB_OFFLINE=1 $(PYTHON) -m benchmarks.llama_8b

hpu-check:
	HF_HUB_OFFLINE=1 ATTNREWRITE_HPU=card $(PYTHON) -m pytest --quiet tests/hpu
