PYTHON ?= python3
BIN := .venv/bin
# Tests spend much of their time waiting, so more run at once than there are cores.
AT_ONCE ?= 6

.PHONY: demo test test-production compiled lint docs reference chaos bench

demo: .venv/ready
	$(BIN)/python -m demo

test: compiled
	$(BIN)/pytest -q -n $(AT_ONCE) --maxschedchunk 1

# The upgrade, a short chaos run and other servers. It needs PgBouncer on PATH, and git's history.
test-production: compiled
	$(BIN)/pytest -q -n 3 --maxschedchunk 1 tests/production

# The tests start hundreds of processes. Under PYTHONDONTWRITEBYTECODE, each would compile the package.
compiled: .venv/ready
	$(BIN)/python -m compileall -q resilience

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/ready
	$(BIN)/mkdocs build -q --strict

reference: .venv/ready
	$(BIN)/python -m tools.reference

chaos: .venv/ready
	$(BIN)/python -m chaos $(OPTIONS)

bench: .venv-bench/ready
	.venv-bench/bin/python -m benchmarks $(ONLY)

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e '.[dev]'
	touch $@

# The peers stay out of our own environment.
.venv-bench/ready: pyproject.toml benchmarks/requirements.txt
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/pip install -q -e '.[api,local]' -r benchmarks/requirements.txt
	touch $@
