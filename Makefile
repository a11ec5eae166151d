PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
LOCK := .ci/constraints.txt
OTHER_MPI := openmpi $(if $(filter x86_64,$(shell uname -m)),impi-rt)

.PHONY: run test quick lint bench maxtext maxtext-bench golden lock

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

# Real MaxText on CPUs. Each release gets an environment, with versions that it works with. The
# date holds all other packages still.
MAXTEXT ?= 0.2.7
MAXTEXT_PYTHON ?= 3.12
MAXTEXT_VENV := $(abspath $(VENV))/maxtext-$(MAXTEXT)
WITH_MAXTEXT_0.2.7 := jax==0.12.1 flax==0.12.12 qwix==0.1.10 tokamax==0.0.18
WITH_MAXTEXT_0.2.5 := jax==0.11.1 flax==0.12.9 qwix==0.1.8 tokamax==0.0.14
WITH_MAXTEXT_0.2.4 := jax==0.10.2 flax==0.12.8 qwix==0.1.8 tokamax==0.0.12

maxtext: $(MAXTEXT_VENV)/.installed
	tests/own-network "$(MAXTEXT_VENV)/bin/pytest" tests/maxtext/real_*.py $(ARGS)

maxtext-bench: $(MAXTEXT_VENV)/.installed
	tests/own-network "$(MAXTEXT_VENV)/bin/python" -m benchmarks.maxtext_steps $(ARGS)

$(MAXTEXT_VENV)/.installed: pyproject.toml | $(VENV)/bin/pip
	"$(BIN)/pip" install --quiet --constraint $(LOCK) uv
	"$(BIN)/uv" venv --quiet --clear --python $(MAXTEXT_PYTHON) "$(@D)"
	"$(BIN)/uv" pip install --quiet --python "$(@D)" --editable ".[local]" --group maxtext \
		maxtext==$(MAXTEXT) $(WITH_MAXTEXT_$(MAXTEXT)) ml-dtypes==0.6.0 --exclude-newer 2026-12-28
	touch $@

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
