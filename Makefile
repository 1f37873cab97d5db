PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c requirements.txt

# The install is editable, so pip leaves our own sources for Python to compile, once.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo test lint bench bench-accuracy bench-scale chaos pins

setup: .venv/.installed

.venv/.installed: pyproject.toml requirements.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) -e '.[serve,train]'
	touch $@

.venv/.installed-dev: .venv/.installed requirements-dev.in
	$(INSTALL) -r requirements-dev.in
	touch $@

# make demo DATA=file.csv uses your own log. Through the environment, any file name stays one word.
export DATA
demo: setup
	$(BIN)/clickodds demo $${DATA:+"$$DATA"}

# Two test processes share the cores, so torch's idle threads must sleep, not spin.
test: .venv/.installed-dev
	.ci/install-programs redis-server chromium curl openssl
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -n 2 --dist loadfile

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.installed-dev
	.ci/install-programs redis-server wrk
	status=0; for part in serving reading training models; do \
		$(BIN)/python -m benchmarks.$$part || status=1; done; exit $$status

bench-accuracy: .venv/.installed-dev
	$(BIN)/python -m benchmarks.accuracy

bench-scale: .venv/.installed-dev
	$(BIN)/python -m benchmarks.scale

chaos: .venv/.installed-dev
	.ci/install-programs redis-server wrk
	$(BIN)/python -m benchmarks.chaos

# Pins what is installed. A local label, as in 2.13.0+cpu, would not install elsewhere.
pins:
	$(BIN)/python -m pip freeze --exclude-editable | sed 's/+[a-z0-9.]*$$//' > requirements.txt
