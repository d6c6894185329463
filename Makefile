PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
CKPT ?=
export CKPT

.PHONY: demo lab test lint bench

# Only this environment pins torch. The package takes a range, to leave a user's torch alone.
$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet torch==2.13.0 --editable ".[dev]"
	touch $@

demo: $(READY)
	@$(BIN)/dcp-inspect summary $(if $(CKPT),"$$CKPT",sample) --plot mesh.png

lab: $(READY)
	$(BIN)/dcp-inspect lab notebooks

test: $(READY)
	$(BIN)/pytest --numprocesses 2 --dist loadfile tests
	$(BIN)/pytest --nbval --nbval-current-env --nbval-sanitize-with tests/nbval.cfg notebooks

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict dcp_inspect
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/python -m benchmarks
