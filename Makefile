PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
PYTEST := -m pytest --quiet --numprocesses auto --maxprocesses 8 --dist worksteal

# The lower bounds in pyproject.toml. The interpreter of Triton 3.6 fails with numpy 2.4.
OLDEST := .venv-oldest
OLDEST_TORCH ?= 2.11.0
OLDEST_OTHERS := 'transformers==5.17.0' 'triton==3.6.0' 'numpy<2.4'

.PHONY: demo test test-all test-oldest lint test-models mutants mods combinations families fla-check kernel-check avx512-check nullgpu-check mnn-check gpu-check gpu-bench gpu-tests hpu-check

$(VENV)/ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

$(OLDEST)/ready-$(OLDEST_TORCH): pyproject.toml
	rm -f $(OLDEST)/ready-*
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/pip install --quiet torch==$(OLDEST_TORCH) $(OLDEST_OTHERS) --editable '.[dev]'
	touch $@

demo: $(VENV)/ready
	$(BIN)/attnrewrite generate $(MODEL) --plan examples/all_passes.toml --prompt "Name the capital of France."

test: $(VENV)/ready
	$(BIN)/python $(PYTEST)

test-all: $(VENV)/ready
	$(BIN)/python $(PYTEST) --all-cases

# TESTS=tests/test_plan.py runs a part. Any card is hidden, since torch's usual build for Linux would use it.
test-oldest: $(OLDEST)/ready-$(OLDEST_TORCH)
	$(OLDEST)/bin/pip freeze | grep -E '^(torch|transformers|triton|numpy)=='
	CUDA_VISIBLE_DEVICES= $(OLDEST)/bin/python $(PYTEST) $(TESTS)

# mypy wants passes/ and backends/ where they are installed: inside the package.
lint: $(VENV)/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/typed && mkdir -p build/typed && cp -r attnrewrite build/typed && cp -r passes backends build/typed/attnrewrite
	cd build/typed && $(abspath $(BIN))/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache attnrewrite

test-models: $(VENV)/ready
	$(BIN)/pytest --quiet -m models

mutants: $(VENV)/ready
	$(BIN)/python -m tests.mutants 10

mods: $(VENV)/ready
	ATTNREWRITE_SWEEP=10 $(BIN)/python $(PYTEST) tests/test_mods.py

combinations: $(VENV)/ready
	ATTNREWRITE_SWEEP=1 $(BIN)/python $(PYTEST) tests/test_combinations.py

families: $(VENV)/ready
	$(BIN)/python -m tests.sweep
	ATTNREWRITE_SWEEP=1 $(BIN)/python $(PYTEST) tests/test_latent.py -k a_family

# fla-core stays out of the environment, since transformers would then give it the scans of the tests' oracles.
fla-check: $(VENV)/ready
	$(BIN)/pip install --quiet --upgrade --no-deps --target build/fla fla-core einops
	PYTHONPATH=build/fla $(BIN)/python $(PYTEST) tests/test_mixers.py -k through_fla

kernel-check: $(VENV)/ready
	$(BIN)/python -m tests.cross_compile 80 89 90 100 --sizes

# The C++ kernels' AVX-512 forms, with and without VNNI, on a processor that has AVX2. It needs clang and libomp.
NATIVE_TESTS := tests/test_*.py -k 'cpu_kernel or native or outlier_among or test_linear or test_prefill or fuse_changes'
avx512-check: $(VENV)/ready
	for march in skylake-avx512 cascadelake; do \
		CXX=$(abspath tests/avx512/c++) AVX512_MARCH=$$march $(BIN)/python $(PYTEST) $(NATIVE_TESTS) || exit; done

# The staged run of gpu-check and gpu-bench on a stand-in, and the machine code that the oldest Triton makes.
nullgpu-check:
	TRITON_INTERPRET=1 tests/nullgpu/python -m benchmarks.first_run check --rehearse --out build/nullgpu
	TRITON_INTERPRET=1 tests/nullgpu/python -m benchmarks.first_run bench --rehearse --out build/nullgpu
	tests/nullgpu/python -m tests.cross_compile 90

mnn-check: $(VENV)/ready
	$(BIN)/pip install --quiet --upgrade --no-deps --target build/mnn MNN==3.6.1
	PYTHONPATH=build/mnn $(BIN)/python -m tests.through_mnn

# The targets below use the Python that is there, offline, and install nothing.
WORKERS = $(shell $(PYTHON) -c "import xdist" 2>/dev/null && echo --numprocesses 8)

OUT ?= build/gpu
HAS_A_CARD = $(PYTHON) -c "import torch; assert torch.cuda.is_available(), 'there is no CUDA card'"

gpu-check gpu-bench: gpu-%:
	$(HAS_A_CARD)
	HF_HUB_OFFLINE=1 $(PYTHON) -m benchmarks.first_run $* --out $(OUT)

gpu-tests:
	$(HAS_A_CARD)
	HF_HUB_OFFLINE=1 $(PYTHON) -m pytest --quiet $(WORKERS) -m gpu $$(grep -l 'mark.gpu' tests/test_*.py)

hpu-check:
	HF_HUB_OFFLINE=1 ATTNREWRITE_HPU=card $(PYTHON) -m pytest --quiet tests/hpu
