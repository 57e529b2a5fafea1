# Each target installs what it needs into $(VENV). To use an environment as it stands:
#     make VENV=path/to/venv NO_SETUP=1 test
PYTHON ?= python3
VENV ?= .venv
WORKERS ?= 2

BIN := $(abspath $(VENV))/bin
PIP := $(BIN)/python -m pip install -qq --disable-pip-version-check
PYTEST := $(BIN)/python -m pytest
CORE := collective/_core.abi3.so
export PATH := $(BIN):$(PATH)

# $(call needs,NAMES): the package with its C core, and these extras of pyproject.toml.
needs = $(if $(NO_SETUP),,$(CORE) $(addprefix $(VENV)/.has-,$(1)))

.PHONY: demo test test-slow test-packaging test-torch test-launchers test-cuda test-gpu
.PHONY: test-rigs test-sanitizers test-lowest test-newest fuzz simulate chaos chaos-short
.PHONY: setup lint bench bench-peers clean
.NOTPARALLEL:

demo: $(call needs,examples)
	$(BIN)/python -m collective run --nodes 2 --devices 2 examples/train_digits.py

setup: $(call needs,dev examples metrics plots cuda torch)

# Much of the quick suite waits for time-outs, so it has more workers than the other suites.
test test-lowest test-newest: WORKERS := 3

test: setup
	$(PYTEST) -q -n $(WORKERS) --dist worksteal -m "not slow" $(addprefix --ignore=,$(RIGS)) $(ARGS)

# The simulation and the chaos run: a few seeds of each, and the bugs that they must find.
RIGS := tests/simulation tests/chaos
test-rigs: $(call needs,dev)
	$(PYTEST) -q -n $(WORKERS) --dist worksteal -m "not slow" $(RIGS) $(ARGS)

test-slow: setup
	$(PYTEST) -q -m slow $(ARGS)

test-packaging: $(call needs,dev)
	$(PYTEST) -v tests/check_distributions.py $(ARGS)

# PyTorch's own distributed tests, from its wheel, against the backend.
test-torch: $(call needs,dev torch)
	$(PYTEST) -q -n $(WORKERS) tests/torch_backend/pytorch_suite.py $(ARGS)

# The real torchrun, three MPIs, Slurm and Ray, in namespaces that reach nothing. It takes root.
# Ray is installed only here, so its part of the released interface is checked here.
test-launchers: $(call needs,dev bench ray torch) $(if $(NO_SETUP),,bench-peers)
	tests/launchers/install-slurm
	$(PYTEST) -q -n $(WORKERS) --dist loadfile tests/launchers/check_*.py $(ARGS)
	$(PYTEST) -q tests/test_released_interface.py

# No GPU: the kernels' machine code, their source under sanitizers, and the back end on a simulation.
test-cuda: $(call needs,dev examples cuda cuda-tools torch)
	$(PYTEST) -q -n $(WORKERS) tests/cuda/toolchain $(ARGS)
	PYTHONPATH=$(CURDIR):$(CURDIR)/tests/cuda/simulation/site $(PYTEST) -q -n $(WORKERS) \
		--dist loadfile tests/cuda/on_device tests/cuda/on_simulation $(ARGS)

# The C core: a short run of each fuzzer, the threaded tests, and the planted bugs. It takes clang.
test-sanitizers: $(call needs,dev)
	$(PYTEST) -q -n $(WORKERS) --dist worksteal $(if $(ALL),,-m "not slow") \
		tests/core/check_*.py $(ARGS)

fuzz: $(call needs,dev)
	$(BIN)/python -m tests.core.fuzzing $(ARGS)

# Each of these makes its environment anew, and runs there the tests that its versions bear on most.
# ALL=1 runs all of `make test`. NEWEST_PYTHON names a Python to use instead of conda-forge's.
common_TESTS := $(addprefix tests/,calls channels cli values)
common_TESTS += $(filter-out %typing.py,$(wildcard tests/test_*))
lowest_TESTS := $(common_TESTS) $(addprefix tests/,cluster devices ops protocol train)
newest_TESTS := $(common_TESTS) $(addprefix tests/,actors transport)

test-lowest test-newest: test-%: $(call needs,dev)
	$(BIN)/python tests/environments.py $* .venv-$* $(if $(filter newest,$*),$(NEWEST_PYTHON))
	PATH="$(CURDIR)/.venv-$*/bin:$$PATH" PYTHONPATH=$(CURDIR) python -m pytest -q -n $(WORKERS) \
		--dist worksteal -m "not slow" $(if $(ALL),,$($*_TESTS)) $(ARGS)

# On GPUs. If $(PYTHON) has the packages it is used as it stands, so no network is needed.
GPU_MODULES := cupy, torch, pytest, pytest_timeout, hypothesis, ml_dtypes, msgpack, msgspec, uvloop, xxhash, setuptools
ifneq ($(filter test-gpu,$(MAKECMDGOALS)),)
GPU_READY := $(if $(NO_SETUP),,$(shell $(PYTHON) -c 'import $(GPU_MODULES)' 2> /dev/null && echo 1))
endif
GPU_PYTHON := $(if $(GPU_READY),$(PYTHON),$(BIN)/python)

test-gpu: export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))
# Tests hold a stream still; with the default of 8, others would share its hardware queue.
test-gpu: export CUDA_DEVICE_MAX_CONNECTIONS := 32
test-gpu: $(if $(GPU_READY),,$(call needs,dev cuda torch))
	$(if $(GPU_READY),$(PYTHON) setup.py -q build_ext --inplace)
	$(GPU_PYTHON) -c 'from collective.devices import cuda; print(cuda.device_count(), "GPUs")'
	$(GPU_PYTHON) -m pytest -q tests/cuda/on_device $(ARGS)
	$(GPU_PYTHON) benchmarks/gpu.py $(BENCH_ARGS)

# 10,000 simulated jobs, each from its seed. ARGS="--seed N" replays one.
simulate: $(call needs,dev)
	$(BIN)/python -m tests.simulation $(ARGS)

chaos: $(call needs,dev)
	$(BIN)/python -m tests.chaos $(ARGS)

chaos-short: $(call needs,dev)
	$(BIN)/python -m tests.chaos --faults 80 $(ARGS)

lint: $(call needs,dev metrics plots torch)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy examples
	$(BIN)/lint-imports

bench: $(call needs,bench examples ray torch)
	$(BIN)/python benchmarks/peers.py $(ARGS)

# Each MPI has its own mpiexec and libmpi, so each gets an environment. Intel's is for x86-64 only.
bench-peers: .venv-mpich/bin/mpiexec $(if $(filter x86_64,$(shell uname -m)),.venv-impi/bin/mpiexec)

.venv-%/bin/mpiexec:
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/python -m pip install -qq --disable-pip-version-check $(patsubst impi,impi-rt,$*)

clean:
	rm -rf .venv $(addprefix .venv-,mpich impi lowest newest) build dist *.egg-info $(CORE) .hypothesis
	rm -rf .import_linter_cache .mypy_cache .pytest_cache .ruff_cache
	find . -name '.?*' -prune -o -name __pycache__ -prune -exec rm -rf {} +

# Set-up. An extra's requirements are installed by name, so that the core is compiled only once.

requirements = $(BIN)/python -c 'import tomllib; \
	project = tomllib.load(open("pyproject.toml", "rb"))["project"]; print(*project$(1), sep="\n")'

$(VENV)/pyvenv.cfg:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or \
		sys.exit("Python 3.11 or later is needed; name one with: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV) || { rm -f $@; exit 1; }

$(VENV)/.has-dependencies: pyproject.toml $(VENV)/pyvenv.cfg
	@echo "Installing the dependencies"
	@$(call requirements,["dependencies"]) > $@.txt && $(PIP) -r $@.txt && mv $@.txt $@

$(VENV)/.has-torch: $(VENV)/pyvenv.cfg
	@echo "Installing torch"
	@$(PIP) torch==2.13.0 && touch $@

$(VENV)/.has-%: pyproject.toml $(VENV)/pyvenv.cfg
	@echo "Installing the $* extra"
	@$(call requirements,["optional-dependencies"]["$*"]) > $@.txt && $(PIP) -r $@.txt && mv $@.txt $@

$(CORE): $(wildcard collective/core/*.[ch]) setup.py $(VENV)/.has-dependencies
	@echo "Compiling the C core"
	@rm -f $@
	@_COLLECTIVE_REQUIRE_CORE=1 $(PIP) --no-deps --editable .
	@$(BIN)/python -c 'import collective._core' || { rm -f $@; exit 1; }
