PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo test test-quick lint

setup: .venv/.installed

demo: setup
	$(BIN)/rlmega ppo --config quickstart trainer.output_dir=outputs/demo-$$(date +%Y%m%d-%H%M%S)

test: setup .venv-sglang/.installed
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

.venv-sglang/.installed: scripts/install_sglang_cpu.sh constraints.txt
	PYTHON=$(PYTHON) scripts/install_sglang_cpu.sh .venv-sglang
	touch $@
