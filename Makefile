PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
LOCK := .ci/constraints.txt
OTHER_MPI := openmpi $(if $(filter x86_64,$(shell uname -m)),impi-rt)

.PHONY: run test quick lint bench golden lock

run: $(VENV)/.installed-local
	"$(BIN)/hpcckpt" run $(ARGS)

test: $(VENV)/.installed-dev $(OTHER_MPI:%=$(VENV)/other-mpi/%/.installed)
	tests/own-network "$(BIN)/pytest" --numprocesses 2 --dist loadgroup $(ARGS)

quick: $(VENV)/.installed-dev
	tests/own-network "$(BIN)/pytest" --numprocesses 2 -m "not starts_jobs and not slow" $(ARGS)

lint: $(VENV)/.installed-dev
	"$(BIN)/ruff" format --check .
	"$(BIN)/ruff" check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"
	"$(BIN)/shellcheck" .ci/run tests/own-network tests/cluster/start tests/cluster/ceph \
		tests/cluster/two-networks tests/golden/*/*.sh

# For the part gpu, JAX needs the plugin that fits NVIDIA's driver. ROCm's is installed by hand.
CUDA = $(if $(filter gpu --only=gpu,$(ARGS)),$(shell nvidia-smi -L >/dev/null 2>&1 && \
	{ nvidia-smi | grep -q "CUDA Version: 12" && echo cuda12 || echo cuda13; }))

bench: $(VENV)/.installed-torch $(CUDA:%=$(VENV)/.plugin-%)
	tests/own-network "$(BIN)/python" -m benchmarks $(ARGS)

# Rewrites tests/golden from the templates and profiles. Read the diff.
golden: $(VENV)/.installed-dev
	"$(BIN)/pytest" tests/jobs/test_scripts.py -k golden --rewrite-golden

# Moves the lock to the newest versions that pyproject.toml allows. Run .ci/run before committing it.
lock: | $(VENV)/bin/pip
	"$(BIN)/pip" install --quiet --constraint $(LOCK) uv
	"$(BIN)/uv" pip compile pyproject.toml --all-extras --group other-mpi --universal \
		--python-version 3.11 --upgrade --no-annotate --custom-compile-command "make lock" --quiet --output-file $(LOCK)

$(VENV)/bin/pip:
	$(PYTHON) -m venv $(VENV)

# The build tools come first, since pip would take the newest ones for an isolated build.
$(VENV)/.installed-%: pyproject.toml $(LOCK) | $(VENV)/bin/pip
	"$(BIN)/pip" install --quiet --constraint $(LOCK) hatchling editables
	"$(BIN)/pip" install --quiet --constraint $(LOCK) --no-build-isolation --editable ".[local,$*]"
	touch $@

$(VENV)/.plugin-%: $(VENV)/.installed-torch
	"$(BIN)/pip" install --quiet --constraint $(LOCK) "jax[$*]"
	touch $@

$(VENV)/other-mpi/%/.installed: $(LOCK) | $(VENV)/bin/pip
	rm -rf "$(@D)"
	"$(BIN)/pip" install --quiet --constraint $(LOCK) --ignore-installed --prefix "$(@D)" $*
	touch $@
