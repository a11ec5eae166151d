PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin

.PHONY: run test lint bench golden

run: $(VENV)/.installed-local
	"$(BIN)/hpcckpt" run $(ARGS)

test: $(VENV)/.installed-dev
	tests/own-network "$(BIN)/pytest" --numprocesses 2 --dist loadgroup $(ARGS)

lint: $(VENV)/.installed-dev
	"$(BIN)/ruff" format --check .
	"$(BIN)/ruff" check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"
	"$(BIN)/shellcheck" .ci/run tests/own-network tests/cluster/start tests/cluster/ceph \
		tests/cluster/two-networks tests/golden/*/*.sh

bench: $(VENV)/.installed-torch
	tests/own-network "$(BIN)/python" -m benchmarks $(ARGS)

# Rewrites tests/golden from the templates and profiles. Read the diff.
golden: $(VENV)/.installed-dev
	"$(BIN)/pytest" tests/test_scripts.py -k golden --rewrite-golden

$(VENV)/bin/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed-%: pyproject.toml | $(VENV)/bin/pip
	"$(BIN)/pip" install --quiet --editable ".[local,$*]"
	touch $@
