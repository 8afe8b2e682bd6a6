PYTHON ?= python3
BIN := .venv/bin
DEMO := runs/demo
# On Linux, PyPI's torch brings 3 GB of CUDA. To have it, for a GPU: make demo TORCH_INDEX=
# .venv remembers the choice, and another one replaces its torch.
CPU_INDEX := https://download.pytorch.org/whl/cpu
CHOSEN_INDEX := $(if $(wildcard .venv/.torch-index),$(shell cat .venv/.torch-index),$(CPU_INDEX))
TORCH_INDEX ?= $(CHOSEN_INDEX)
ifneq ($(TORCH_INDEX),$(CHOSEN_INDEX))
.PHONY: .venv/.installed
REMOVE_TORCH := $(BIN)/python -m pip uninstall --yes torch
endif

.PHONY: demo test lint check-source traps test-patches test-bugs test-cuda test-slurm

# Train until the agent wins Pong, then film a game. If interrupted, it goes on where it was.
demo: .venv/.installed
	$(BIN)/python ddqn_atari.py --env Pong --target-return 18 --resume --run-dir $(DEMO)
	$(BIN)/python ddqn_atari.py --eval $(DEMO) --eval-episodes 1 --video $(DEMO)/pong.mp4
	@echo "See $(DEMO)/curve.png and $(DEMO)/pong.mp4"

test: .venv/.installed-dev
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal

# What depends on the source's very text: the traps and ablations apply, and the bundles pass ruff.
check-source: .venv/.installed-dev
	$(BIN)/python -m pytest tests/checks/source_checks.py

# Put each classic mistake in, and see its test fail for that reason.
traps: check-source
	$(BIN)/python tests/checks/traps.py

# Apply each example of docs/extending.md, and see it learn.
test-patches: .venv/.installed-dev
	$(BIN)/python -m pytest tests/checks/patch_checks.py

# Train each script with each bug that tools/exercise.py --bug can plant, and see that it shows.
test-bugs: .venv/.installed-dev
	$(BIN)/python -m pytest --capture no --quiet tests/checks/bug_checks.py

# Needs a GPU, and a torch with CUDA.
test-cuda: .venv/.installed-dev
	$(BIN)/python -m pytest tests/checks/cuda_check.py

# Needs root and Debian's Slurm: see tests/checks/slurm_check.py.
test-slurm: .venv/.installed-dev
	unshare --net $(BIN)/python -m pytest tests/checks/slurm_check.py

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/.installed: requirements.txt constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 15) and "Python 3.11 to 3.14 is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(REMOVE_TORCH)
	test -z "$(TORCH_INDEX)" \
		|| $(BIN)/python -m pip install torch -c constraints.txt --no-deps --retries 0 --index-url "$(TORCH_INDEX)" \
		|| echo "torch's CPU build is out of reach, so PyPI's will be used"
	$(BIN)/python -m pip install -r requirements.txt -c constraints.txt
	echo "$(TORCH_INDEX)" > .venv/.torch-index
	touch $@

.venv/.installed-dev: .venv/.installed requirements-dev.txt
	$(BIN)/python -m pip install -r requirements-dev.txt -c constraints.txt
	touch $@
