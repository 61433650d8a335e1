PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-production lint docs reference chaos bench

demo: .venv/ready
	$(BIN)/python -m demo

test: .venv/ready
	$(BIN)/pytest -q -n 3

# Also needs PgBouncer on PATH.
test-production: .venv/ready
	$(BIN)/pytest -q -n 3 tests/production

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
