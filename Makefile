# Each target sets up .venv by itself: only Python and make are needed.

SUPPORTED = import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 14))
PYTHON ?= $(shell for python in python3 python3.13 python3.12 python3.11; do \
	$$python -c '$(SUPPORTED)' 2>/dev/null && echo $$python && break; done)
BIN = .venv/bin
SECONDS ?= 60
TESTS ?= tests/cluster
SOURCES ?= kafka direct
# New for each run, so that each tries something new; but CI must not fail by chance.
SEED := $(if $(CI),1,$(strip $(shell od -An -N2 -tu2 /dev/urandom)))

# Only what is imported gets compiled, and must then be kept: the tests start hundreds of commands.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help demo stack test test-long test-cluster matrix quick lint format bench chaos hooks constraints

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  make %-13s %s\n", $$1, $$2 }' Makefile

demo: .venv/demo-installed ## See the whole pipeline work, on embedded servers
	@$(BIN)/brew-cdc demo $(ARGS)

stack: .venv/demo-installed ## Run real Postgres, Kafka, Debezium and ClickHouse (needs Java, Maven, Postgres)
	@$(BIN)/python -m stack $(ARGS)

test: .venv/dev-installed ## Run the tests but the longest; ARGS go to pytest, as in ARGS="-k rebuild"
	$(BIN)/pytest --numprocesses 4 --dist loadfile --no-loadscope-reorder -m 'not long' $(ARGS)

test-long: .venv/dev-installed ## Run the end-to-end tests that take about a minute each
	$(BIN)/pytest --numprocesses 3 --dist loadfile -m long --hypothesis-seed $(SEED) $(ARGS)

test-cluster: .venv/dev-installed ## Test on the cluster in BREW_CDC_TEST_CLUSTER; other suites too: TESTS=tests/direct
	$(BIN)/pytest --on-cluster $(TESTS) $(ARGS)

matrix: .venv/dev-installed ## Run the walkthrough on other releases of each part; one case: CASE=oldest
	$(BIN)/pytest tests/matrix --verbose --timeout 1800 -k '$(CASE)' $(ARGS)

quick: .venv/dev-installed ## Run the tests that need no server, with fewer random cases
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m 'not servers' --hypothesis-profile quick \
		--hypothesis-seed $(SEED) $(ARGS)

lint: .venv/dev-installed ## Check style, formatting, types and the layers of packages
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/dev-installed ## Format the code and mend what ruff can
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

bench: .venv/dev-installed ## Measure speed on the real stack
	$(BIN)/python -m benchmarks $(ARGS)

chaos: .venv/dev-installed ## Inject random faults under load: make chaos SECONDS=600 SEED=7 SOURCES=direct
	$(BIN)/python -m tests.chaos --seconds $(SECONDS) --seed $(SEED) $(addprefix --,$(SOURCES))

hooks: .venv/dev-installed ## Run the lint checks before each commit
	$(BIN)/pre-commit install

constraints: | $(BIN)/pip ## Pin new dependencies in constraints.txt; ARGS=--upgrade moves every pin
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip compile pyproject.toml --extra dev --python-version 3.11 --no-header --no-annotate \
		--quiet --output-file constraints.txt $(ARGS)

$(BIN)/pip:
	@test -n "$(PYTHON)" || { echo "Python 3.11, 3.12 or 3.13 is needed: make PYTHON=/path/to/python" >&2; exit 2; }
	$(PYTHON) -m venv .venv

.venv/%-installed: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing brew-cdc[$*] into .venv"
	@$(BIN)/pip install --quiet --disable-pip-version-check --no-compile --constraint constraints.txt --editable '.[$*]'
	@touch $@
