PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check

.PHONY: run demo test test-quick slow-list lint bench screenshot

# make run ARGS="--port 9000"
run: $(VENV)/.installed
	@exec $(BIN)/gpudeck up $(ARGS)

# make demo ARGS="--demo-gpus 2000"
demo: $(VENV)/.installed
	@exec $(BIN)/gpudeck up --demo $(ARGS)

# make test ARGS="-k slurm"
test: $(VENV)/.installed-dev
	$(BIN)/python -m tests $(ARGS)

test-quick: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -n auto --share in-process --quick $(ARGS)

# Remakes tests/slow.txt, the tests that test-quick leaves out
slow-list: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -n auto --share in-process --write-slow-list

# Or each of the many processes that the tests start compiles everything.
unexport PYTHONDONTWRITEBYTECODE

# These load the settings, so they get a home of their own.
lint: export GPUDECK_HOME := $(abspath $(VENV))/lint-home
lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python manage.py makemigrations --check --dry-run

# make bench ARGS="poll metrics"; it needs PostgreSQL, Redis and Prometheus installed
bench: $(VENV)/.installed-dev
	$(BIN)/python -m benchmarks $(ARGS)

# make screenshot ARGS=FOLDER saves every page there instead
screenshot: $(VENV)/.installed-dev
	$(BIN)/python -m tests.screenshots $(ARGS)

$(VENV)/.installed: requirements.txt pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "gpudeck needs Python 3.11 or later: make PYTHON=python3.11 ...")'
	@echo "Installing gpudeck into $(VENV)"
	@$(PYTHON) -m venv $(VENV)
	@$(PIP) -r requirements.txt
	@$(PIP) --no-deps -e .
	@touch $@

$(VENV)/.installed-dev: $(VENV)/.installed requirements-dev.txt
	@$(PIP) -r requirements-dev.txt
	@touch $@
