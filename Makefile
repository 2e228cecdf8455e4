PYTHON ?= python3
BIN := .venv/bin
LOCALES := src/limner/common/i18n/locales

.PHONY: demo test lint check-wheel bench messages constraints

demo: .venv/.installed
	$(BIN)/limner demo

test: .venv/.installed-test
	PYTHONDONTWRITEBYTECODE= OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist loadfile

lint: .venv/.installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

check-wheel: $(BIN)/uv
	$(BIN)/python .ci/check_wheel.py

bench: .venv/.installed-bench .venv-rectools
	$(BIN)/python -m benchmarks

# Adds new messages to the catalogs, and removes unused ones.
messages: .venv/.installed
	$(BIN)/pybabel --quiet extract --mapping-file pyproject.toml --no-location --sort-output --project Limner \
		--output-file .venv/limner.pot src/limner
	$(BIN)/pybabel --quiet update --input-file .venv/limner.pot --domain limner --output-dir $(LOCALES) \
		--no-wrap --no-fuzzy-matching --ignore-obsolete --ignore-pot-creation-date

# Moves constraints.txt to the newest versions that pyproject.toml allows.
constraints: $(BIN)/uv
	$(BIN)/uv pip compile pyproject.toml --quiet --upgrade --universal --python-version 3.11 --extra lint --extra test \
		--no-annotate --custom-compile-command "make constraints" --output-file constraints.txt

# RecTools needs an older NumPy.
.venv-rectools:
	$(PYTHON) -m venv $@
	$@/bin/pip install --quiet rectools

$(BIN)/pip:
	$(PYTHON) -m venv .venv

$(BIN)/uv: | $(BIN)/pip
	$(BIN)/pip install --quiet uv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/.installed-%: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@
