PYTHON ?= python3
BIN := .venv/bin
DEMO := outputs/demo-$(shell date +%Y%m%d-%H%M%S)
SHOW_PACKAGES := import sysconfig; print(sysconfig.get_path("purelib"))
QUICK := $(addprefix tests/,algorithms batch data plan rewards/test_answers.py rewards/test_rewards.py \
	config/test_config.py commands/test_data_check.py rollout/test_ledger.py rollout/test_dispatcher.py \
	runs/test_checkpoint_format.py trainer/test_handoff.py trainer/test_parity.py) \
	--ignore tests/data/test_vision_data.py --ignore tests/plan/test_plan_sizes.py \
	--deselect tests/plan/test_plan.py::test_the_docs_show_what_their_commands_print

# The tests start hundreds of processes, each of which would compile rlmega again where an image sets this.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo test test-quick lint

setup: .venv/.installed

demo: setup
	$(BIN)/rlmega ppo --config quickstart trainer.output_dir=$(DEMO)
	$(BIN)/rlmega answers $(DEMO)

test: setup .venv-sglang/.installed .venv-verifiers/.installed
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal $(ARGS)

test-quick: setup
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal $(QUICK) $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --no-deps trl  # for its copies of published chat templates
	touch $@

.venv-sglang/.installed: scripts/install_sglang_cpu.sh constraints.txt
	PYTHON=$(PYTHON) scripts/install_sglang_cpu.sh .venv-sglang
	touch $@

# verifiers needs an older openai than .venv has. This environment sees .venv's packages, and holds only those that differ.
.venv-verifiers/.installed: .venv/.installed
	$(BIN)/python -m venv --clear --without-pip $(@D)
	$(BIN)/python -c '$(SHOW_PACKAGES)' > "$$($(@D)/bin/python -c '$(SHOW_PACKAGES)')/dev.pth"
	$(@D)/bin/python -m pip install --quiet --no-warn-conflicts --constraint constraints.txt verifiers
	touch $@
