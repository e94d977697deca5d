PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
# Tests start podgc many times. Without cached bytecode, each start compiles it again.
unexport PYTHONDONTWRITEBYTECODE
# Most integration tests wait on timers, so more workers than cores is faster.
PYTEST := $(BIN)/pytest -n 5 --dist worksteal

.PHONY: install demo test test-unit lint test-old-cluster test-new-etcd lock

install: $(READY)

$(READY): .python-version pyproject.toml requirements.txt requirements-dev.txt
	$(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet -r requirements-dev.txt -e .
	touch $@

demo: $(READY)
	$(BIN)/podgc demo

test: lint
	$(PYTEST)

test-unit: $(READY)
	$(BIN)/pytest -n 2 --dist worksteal tests/unit

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-old-cluster: $(READY)
	$(PYTEST) --kubernetes 1.29.4 tests/integration

# etcd 3.5 comes from Debian 13, so this needs apt with a Debian mirror, but not root.
test-new-etcd: $(READY)
	$(PYTEST) --etcd 3.5 tests/integration

# Pins the newest versions that pyproject.toml allows.
lock:
	$(PYTHON) -m venv --clear build/lock
	build/lock/bin/pip install --quiet .
	build/lock/bin/pip freeze --exclude podgc > requirements.txt
	build/lock/bin/pip install --quiet '.[dev]'
	{ echo '-r requirements.txt'; build/lock/bin/pip freeze --exclude podgc | grep -vxFf requirements.txt; } > requirements-dev.txt

-include make/*.mk
