# Each target installs what it needs into $(VENV). To use an environment as it stands:
#     make VENV=path/to/venv NO_SETUP=1 test
PYTHON ?= python3
VENV ?= .venv
WORKERS ?= 2
# $(VENV) has torch 2.13, and `make test-torch-versions` tries these.
TORCH ?= 2.11 2.12 2.14

BIN := $(abspath $(VENV))/bin
INSTALL := -m pip install -qq --disable-pip-version-check
PIP := $(BIN)/python $(INSTALL)
PYTEST := $(BIN)/python -m pytest
CORE := collective/_core.abi3.so
export PATH := $(BIN):$(PATH)

# $(call needs,NAMES): the package with its C core, and these extras of pyproject.toml.
needs = $(if $(NO_SETUP),,$(CORE) $(addprefix $(VENV)/.has-,$(1)))

.PHONY: demo test test-slow test-packaging test-torch test-launchers test-cuda test-gpu
.PHONY: test-rigs test-encrypted test-sanitizers test-lowest test-newest fuzz simulate
.PHONY: chaos chaos-training chaos-short
.PHONY: test-frameworks test-torch-versions setup-torch-versions
.PHONY: setup lint bench bench-peers clean
.NOTPARALLEL:

demo: $(call needs,examples)
	$(BIN)/python -m collective run --nodes 2 --devices 2 examples/train_digits.py

setup: $(call needs,dev examples metrics plots cuda torch)

# Much of the quick suite waits for time-outs, so it has more workers than the other suites.
test test-encrypted test-lowest test-newest: WORKERS := 3

test: setup
	$(PYTEST) -q -n $(WORKERS) --dist worksteal -m "not slow" $(addprefix --ignore=,$(RIGS)) $(ARGS)

# The simulation and the chaos run: a few seeds of each, and the bugs that they must find.
RIGS := tests/simulation tests/chaos
test-rigs: $(call needs,dev)
	$(PYTEST) -q -n $(WORKERS) --dist worksteal -m "not slow" $(RIGS) $(ARGS)

# The fault tests once more, with encrypt=True and three streams in every job that their kits start.
FAULTS := $(addprefix tests/actors/test_,failures.py outages.py partitions.py resets.py)
FAULTS += tests/channels/test_faults.py tests/transport/test_executor_failures.py
test-encrypted: $(call needs,dev)
	$(PYTEST) -q -n $(WORKERS) --dist worksteal -m "not slow" --encrypt --streams 3 $(FAULTS) $(ARGS)

test-slow: setup
	$(PYTEST) -q -m slow $(ARGS)

test-packaging: $(call needs,dev)
	$(PYTEST) -v tests/check_distributions.py $(ARGS)

TORCH_CHECKS := $(wildcard tests/torch_backend/check_*.py)
PYTORCH_SUITE := tests/torch_backend/pytorch_suite.py
FRAMEWORKS := tests/frameworks/check_frameworks.py
IN_GROUPS = -q -n $(WORKERS) --dist loadgroup

# The backend beside Gloo in the rest of torch, and PyTorch's own distributed tests, from its wheel.
test-torch: $(call needs,dev torch)
	$(PYTEST) $(IN_GROUPS) $(TORCH_CHECKS) $(ARGS)
	$(PYTEST) $(IN_GROUPS) $(PYTORCH_SUITE) $(ARGS)

# Accelerate, Transformers and Lightning, on Gloo and on the backend, in namespaces. It takes root.
test-frameworks: $(call needs,dev torch frameworks)
	$(PYTEST) $(IN_GROUPS) $(FRAMEWORKS) $(ARGS)

# $(call has,NAMES): these, in the environment of each version of torch in TORCH.
has = $(foreach version,$(TORCH),$(addprefix .venv-torch$(version)/.has-,$(1)))

setup-torch-versions: $(call has,pytorch $(if $(ALL),frameworks))

# The backend's tests on each torch of TORCH, whose environment takes over 5 GB and is kept.
# ALL=1 adds all that `make test-torch` and `make test-frameworks` run.
VERSION_TESTS := $(wildcard tests/torch_backend/test_*.py)
VERSION_TESTS += $(if $(ALL),$(TORCH_CHECKS) $(FRAMEWORKS),$(filter %autoload.py,$(TORCH_CHECKS)))

# Those environments are installed without bytecode, so it must be kept once it is compiled.
test-torch-versions: $(call needs,) setup-torch-versions $(call has,package)
	@unset PYTHONDONTWRITEBYTECODE; status=0; for version in $(TORCH); do \
		echo "Testing with torch $$version"; \
		for tests in "$(VERSION_TESTS)" $(if $(ALL),$(PYTORCH_SUITE)); do \
			.venv-torch$$version/bin/python -m pytest $(IN_GROUPS) -m "not slow" $$tests $(ARGS) \
				|| status=1; \
		done; \
	done; exit $$status

# The real torchrun, three MPIs, Slurm and Ray, in namespaces that reach nothing. It takes root.
# Ray is installed only here, so its part of the released interface is checked here.
test-launchers: $(call needs,dev bench ray torch) $(if $(NO_SETUP),,bench-peers)
	tests/launchers/install-slurm
	$(PYTEST) -q -n $(WORKERS) --dist loadfile tests/launchers/check_*.py $(ARGS)
	$(PYTEST) -q tests/test_released_interface.py

# No GPU: the kernels' machine code, their source under sanitizers, and the back end on a simulation.
test-cuda: $(call needs,dev examples cuda cuda-tools torch)
	$(PYTEST) -q -n $(WORKERS) tests/cuda/toolchain $(ARGS)
	$(BIN)/python tests/cuda/run.py --simulate --no-build --seconds 1200 --workers $(WORKERS) \
		-- tests/cuda/on_simulation $(ARGS)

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
# Otherwise GPU_EXTRA, `cuda` or `cuda12`, is installed. REPORT names the report's file.
GPU_EXTRA ?= cuda
ifneq ($(filter test-gpu,$(MAKECMDGOALS)),)
GPU_READY := $(if $(NO_SETUP),,$(shell $(PYTHON) tests/cuda/run.py --check 2> /dev/null && echo 1))
endif

test-gpu: $(if $(GPU_READY),,$(call needs,dev $(GPU_EXTRA) torch))
	$(if $(GPU_READY),$(PYTHON),$(BIN)/python) tests/cuda/run.py $(if $(GPU_READY),,--no-build) \
		$(if $(REPORT),--report $(REPORT)) -- $(ARGS)

# 10,000 simulated jobs, each from its seed. ARGS="--seed N" replays one.
simulate: $(call needs,dev)
	$(BIN)/python -m tests.simulation $(ARGS)

# ARGS are for the first run, and with them the second is left out.
chaos: $(call needs,dev torch)
	$(BIN)/python -m tests.chaos $(ARGS)
	$(if $(ARGS),,$(BIN)/python -m tests.chaos.training)

chaos-training: $(call needs,dev torch)
	$(BIN)/python -m tests.chaos.training $(ARGS)

chaos-short: $(call needs,dev torch)
	$(BIN)/python -m tests.chaos --faults 80 $(ARGS)
	$(BIN)/python -m tests.chaos.training --faults 12 --only kill leave --peer-timeout 10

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
	rm -rf .venv $(addprefix .venv-,mpich impi lowest newest torch*) build dist *.egg-info collective/*.so
	rm -rf .hypothesis .import_linter_cache .mypy_cache .pytest_cache .ruff_cache
	find . -name '.?*' -prune -o -name __pycache__ -prune -exec rm -rf {} +

# Set-up. An extra's requirements are installed by name, so that the core is compiled only once.

requirements = $(or $(2),$(BIN))/python -c 'import tomllib; \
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

$(CORE): $(wildcard collective/core/*.[ch] collective/core/tls/*.c) setup.py $(VENV)/.has-dependencies
	@echo "Compiling the C core"
	@rm -f $@
	@_COLLECTIVE_REQUIRE_CORE=1 $(PIP) --no-deps --editable .
	@$(BIN)/python -c 'import collective._core' || { rm -f $@; exit 1; }

# Each version of torch has an environment of its own. torch comes first, so that nothing else
# chooses its version.

.PRECIOUS: .venv-torch%/.has-pytorch

.venv-torch%/.has-pytorch: pyproject.toml
	@echo "Installing torch $* in $(@D)"
	@$(PYTHON) -m venv $(@D)
	@$(call requirements,["dependencies"] + project["optional-dependencies"]["dev"],$(@D)/bin) > $@.txt
	@$(@D)/bin/python $(INSTALL) --no-compile "torch==$*.*" -r $@.txt && mv $@.txt $@

.venv-torch%/.has-frameworks: .venv-torch%/.has-pytorch
	@echo "Installing the frameworks extra in $(@D)"
	@$(call requirements,["optional-dependencies"]["frameworks"],$(@D)/bin) > $@.txt
	@$(@D)/bin/python $(INSTALL) --no-compile -r $@.txt && mv $@.txt $@

# The checkout has its core already, so this installation is given no compiler to replace it with.
.venv-torch%/.has-package: .venv-torch%/.has-pytorch
	@CC=false $(@D)/bin/python $(INSTALL) --no-deps --editable . && touch $@
