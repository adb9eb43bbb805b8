PYTHON ?= python3
BIN := .venv/bin
# Without bytecode, every process spends seconds compiling the same modules again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo demo-tool quickstart test lint test-slow test-vllm test-kernels test-slurm test-openenv test-image-stack test-gpu-paths gpu-check bench bench-gpu docs

quickstart: .venv/installed
	$(BIN)/prime-megatron train quickstart

# One core for each command, and two at a time once they no longer wait for each other.
demo: export OMP_NUM_THREADS = 1
demo: .venv/installed
	$(BIN)/prime-megatron sft chain_sft
	$(MAKE) --jobs 2 --output-sync --no-print-directory demo-prm demo-verifier demo-sum demo-min
	$(BIN)/prime-megatron report runs/chain/verifier runs/chain/sum-form runs/chain/min-form -o runs/chain/report.html

.PHONY: demo-prm demo-verifier demo-sum demo-min
demo-sum demo-min: demo-prm
demo-prm:
	$(BIN)/prime-megatron train-prm chain_prm
demo-verifier demo-sum demo-min:
	$(BIN)/prime-megatron train chain_$(@:demo-%=%)

demo-tool: export OMP_NUM_THREADS = 1
demo-tool: .venv/installed
	$(BIN)/prime-megatron sft sums_sft
	$(MAKE) --jobs 2 --output-sync --no-print-directory sums-tool sums-no_tool
	$(BIN)/prime-megatron report runs/sums/no-tool runs/sums/tool -o runs/sums/report.html

.PHONY: sums-tool sums-no_tool
sums-tool sums-no_tool:
	$(BIN)/prime-megatron train sums_$(@:sums-%=%)

test: .venv/installed-dev
	$(BIN)/python -m pytest -n 2 --dist loadfile

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

test-slow: .venv/installed-dev
	$(BIN)/python -m pytest -m slow -n 2 --dist loadfile

test-vllm: .venv/installed-dev
	.ci/env/vllm.sh
	.cache/vllm/bin/python -m pytest -m vllm tests/vllm

test-kernels: .venv/installed-dev
	.ci/env/kernels.sh
	@# This file alone: collecting one that imports Megatron loads Triton before its interpreter can be chosen.
	.cache/kernels/bin/python -m pytest -m kernels tests/kernels/test_interpreted.py
	.cache/kernels/bin/python -m pytest -m kernels tests/backend/test_te_shapes.py

test-slurm: .venv/installed-dev
	.ci/env/slurm.sh
	.ci/env/vllm.sh
	$(BIN)/python -m pytest -m slurm tests/slurm

test-openenv: .venv/installed-dev
	.ci/env/openenv.sh
	.cache/openenv/bin/python -m pytest -m openenv tests/rollout/test_openenv.py

test-image-stack: .venv/installed-dev
	.ci/env/image-stack.sh
	.cache/image-stack/bin/python -m pytest -n 2 --dist loadfile \
		-m 'not gpu and not kernels' tests/backend tests/workers tests/runs/test_checkpoint_format.py \
		tests/trainer/test_layouts.py tests/trainer/test_families.py tests/trainer/test_model_kinds.py tests/trainer/test_turns.py

test-gpu-paths: .venv/installed-dev
	.ci/env/image-stack.sh
	.cache/image-stack/bin/python -m pytest -n 2 --dist loadfile -m gpu_paths tests/gpu_paths

bench: .venv/installed
	.ci/env/trl.sh
	$(BIN)/python -m benchmarks.cpu
	$(BIN)/python -m benchmarks.scaling

# A GPU machine often has the stack installed already, as the image does.
bench-gpu:
	@if $(PYTHON) -c 'import prime_megatron.trainer.rl' 2>/dev/null; then $(PYTHON) -m benchmarks.gpu; \
	else $(MAKE) .venv/installed && $(BIN)/python -m benchmarks.gpu; fi

# This only looks for the stack, since importing it would take some of the check's 9 minutes.
gpu-check:
	@if $(PYTHON) -c 'import importlib.util as u, sys; sys.exit(not u.find_spec("megatron"))'; then $(PYTHON) -m benchmarks.gpu_check; \
	else $(MAKE) .venv/installed-dev && $(BIN)/python -m benchmarks.gpu_check; fi

docs: .venv/installed
	$(BIN)/python -m prime_megatron.config.reference > docs/config.md

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "prime-megatron needs Python 3.11 or newer; pass PYTHON=...")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@ .venv/installed
