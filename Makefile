PYTHON ?= python3
BIN := .venv/bin
CKPT ?=
export CKPT
# Installs skip compiling, so Python must be free to cache: or each rank compiles its imports anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo lab quick test lint bench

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

# For use between edits. It leaves out browsers, servers, most launches of ranks, and the slowest files.
QUICK := check edits export geometry preflight reading values runs/test_scan.py \
	test_codes.py test_docstrings.py test_private_names.py
SLOW := check/test_against_torch.py check/test_recovery.py \
	export/test_corpus.py geometry/test_load_plan.py reading/test_metadata.py \
	edits/test_lazy.py edits/test_recipes.py edits/test_state.py \
	export/hugging_face export/test_lightning.py export/test_ranks.py \
	geometry/test_real_models.py preflight/test_promise.py preflight/test_ranks.py \
	reading/test_dialects.py reading/test_fuzz_inputs.py reading/test_safety.py \
	reading/test_torch_files.py values/test_diff.py
quick: .venv/.has-dev
	$(BIN)/pytest --quiet --numprocesses 2 --dist loadfile $(QUICK:%=tests/%) $(SLOW:%=--ignore=tests/%)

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
