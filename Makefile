# Every target sets up what it needs, in .venv.
PYTHON ?= python3
VENV ?= .venv
SCENARIO ?= quickstart
SGLANG ?= 1.0.1 0.5.23 0.5.3.post1
# Only its headers are used. The tests compile them with nvcc, and need no GPU.
FLASHINFER := flashinfer-python==0.7.8
# A machine without nvcc gets NVIDIA's wheels of it, which need g++.
NVCC_WHEELS := $(if $(shell command -v nvcc),,.venv-nvcc/.done)
WITH_KERNELS := PATH="$$PATH:$(CURDIR)/.venv-nvcc/nvidia/cu13/bin" PDSIM_REQUIRE_KERNELS=1

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt
# NIXL asks for a build for each CUDA version. One runs on a CPU, with no CUDA library installed.
NIXL := nixl==1.5.2 nixl-cu12==1.5.2

.PHONY: bench run test test-real test-kernels test-install sglang vllm routers test-interop gpu-test lint

run: $(VENV)/.core
	@$(BIN)/pdsim run $(SCENARIO)

# The quick tests need no torch and no system package. A file stays on one worker, with its fixtures.
test: $(VENV)/.dev
	$(BIN)/pytest -q -n auto --maxprocesses 8 --dist loadfile -m "not (real or gpu or interop or slow)"

# Real processes on the CPU, and the slow tests. Mooncake needs libibverbs (Debian: libibverbs1).
test-real: $(VENV)/.real
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -m "(real or slow) and not (gpu or interop)" --ignore tests/kernels

# FlashInfer's kernels, compiled and interpreted. This needs neither torch nor a GPU.
test-kernels: $(VENV)/.dev $(VENV)/.flashinfer $(NVCC_WHEELS)
	$(WITH_KERNELS) $(BIN)/pytest -q -m slow tests/kernels

.venv-nvcc/.done: | $(BIN)/python
	$(INSTALL) --no-compile --upgrade --target $(@D) "cuda-toolkit[nvcc,cccl,cudart]==13.0.*"
	@touch $@

# The last commit, from a wheel and from a git URL, in new environments without torch.
test-install:
	$(PYTHON) scripts/check_install.py

# One environment for each release, of about 2 GB, in the user's cache. Mooncake needs libibverbs.
sglang: $(VENV)/.core
	$(foreach release,$(SGLANG),$(BIN)/pdsim setup sglang==$(release) &&) true

vllm: $(VENV)/.core
	$(BIN)/pdsim setup vllm

# SGLang's router, and smg, which succeeds it.
routers: .venv-routers/.done

.venv-routers/.done:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --no-compile sglang-router==0.3.2 smg==1.13.0
	@touch $@

# Against both engines, and SGLang's routers and clients. SLICE=1 leaves out the slow tests and the
# benchmarks, of which the last needs an idle machine.
test-interop: $(VENV)/.dev sglang vllm routers
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -m "interop $(if $(SLICE),and not slow)" tests/interop
ifndef SLICE
	$(BIN)/python benchmarks/hazards.py
	$(BIN)/python -m benchmarks.serve
endif

# On a machine with a GPU. Writes reports/gpu.md and build/gpu-test/junit.xml. The environment is
# its own, because Mooncake's CPU and CUDA builds cannot share one.
gpu-test: .venv-gpu/.done
	.venv-gpu/bin/python scripts/gpu_test.py $(if $(STAGES),--only $(STAGES))

.venv-gpu/.done: pyproject.toml
	$(PYTHON) -m venv --system-site-packages $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check -e ".[dev,real,gpu,nixl]"
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check --no-deps $(FLASHINFER)
	@touch $@

# Beside AISimulate, in an environment of 1.6 GB. PARTS picks some; the million takes minutes.
bench: $(VENV)/.core .venv-aisimulate/.done
	$(BIN)/python benchmarks/speed.py $(PARTS)

# The plain release is a stub that downloads at build time, hence --only-binary.
.venv-aisimulate/.done:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --only-binary aisimulate aisimulate==0.13.0.dev202610270000000085
	@touch $@

# The backends' types come from torch, so mypy covers them once test-real has installed it.
lint: $(VENV)/.dev
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy $(if $(wildcard $(VENV)/.real),,pdsim scenarios)
	$(BIN)/lint-imports

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "pdsim needs Python 3.11 or later: set PYTHON, as in make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV) || { rm -f $@; exit 1; }

$(VENV)/.core: pyproject.toml | $(BIN)/python
	$(INSTALL) -e .
	@touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(INSTALL) -e ".[dev,serve,cluster]"
	@touch $@ $(VENV)/.core

$(VENV)/.real: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) -e ".[dev,dev-real,serve,cluster,real,mooncake-cpu]"
	$(INSTALL) --no-compile --no-deps $(NIXL)
	@touch $@ $(VENV)/.dev $(VENV)/.core

$(VENV)/.flashinfer: | $(BIN)/python
	$(INSTALL) --no-deps --no-compile $(FLASHINFER)
	@touch $@
