PYTHON ?= python3
BIN := .venv/bin
CKPT ?=
export CKPT
# Installs skip compiling, so Python must be free to cache: or each rank compiles its imports anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo lab test lint bench

# Only this environment pins torch. The package takes a range, to leave a user's torch alone.
# Each goal installs just the extra that it needs.
.venv/.has-%: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile torch==2.13.0
	$(BIN)/pip install --quiet --no-compile torch==2.13.0 --editable ".$(if $(filter package,$*),,[$*])"
	touch $@

# The linter and the type checker for the viewer's JavaScript. They need Node.js 18.18 or later.
node_modules/.package-lock.json: package-lock.json
	npm ci --silent --ignore-scripts

demo: .venv/.has-package
	@$(BIN)/dcp-inspect summary $(if $(CKPT),"$$CKPT",sample) --plot mesh.png

lab: .venv/.has-lab
	$(BIN)/dcp-inspect lab notebooks

test: .venv/.has-dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile tests
	$(BIN)/pytest --nbval --nbval-current-env --nbval-sanitize-with tests/nbval.cfg notebooks

lint: .venv/.has-dev node_modules/.package-lock.json
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict dcp_inspect
	$(BIN)/lint-imports
	npm run --silent lint

bench: .venv/.has-dev
	$(BIN)/python -m benchmarks
