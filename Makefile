# Each target installs what it needs into .venv; docs/installation.md lists the targets and the variables.
# The simulator needs MuJoCo 3.3.2, which has no build for a later Python.
PYTHON ?= python3.13
# The core has no such limit, and `make test-core` tests it on the latest Python.
CORE_PYTHON ?= python3.15
# The package index for torch and torchvision. Empty means PyPI, whose Linux build includes CUDA.
TORCH_INDEX_URL ?=
JOBS ?= 2

BIN := .venv/bin
PIP_INSTALL := $(BIN)/python -m pip install
TORCH := torch==2.16.0
TORCHVISION := torchvision==0.29.2
TORCH_INDEX_FLAG := $(if $(TORCH_INDEX_URL),--index-url $(TORCH_INDEX_URL))
PROJECT_FILES := pyproject.toml setup.py $(wildcard csrc/*)
GL_PACKAGES := libegl1 libegl-mesa0 libgl1-mesa-dri libgl1 libglib2.0-0
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)

.PHONY: click demo test test-all test-core lint bench peers weights setup opengl browser

click: opengl .venv/installed-click
	@echo "==> Starting the web page's server"
	$(BIN)/python run_robot.py --robot sim

demo: opengl .venv/installed-demo
	@echo "==> Running one task of each suite in each instruction mode. This takes a few minutes."
	$(BIN)/python eval_sim.py

# httpcore2 overflows on a timeout of several weeks, which some Hub mirror configurations set.
test test-all test-core: export HF_HUB_ETAG_TIMEOUT := 3600
test test-all test-core: export OMP_NUM_THREADS := 1
test: MARKER_FLAG := -m "not slow"
test test-all: setup browser
	$(BIN)/python -m pytest --numprocesses $(JOBS) --dist loadgroup $(MARKER_FLAG)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/installed
	$(BIN)/python tests/bench/ops.py
	$(BIN)/python tests/bench/act.py

# LeRobot pins older versions of torch, av and transformers, so it needs an environment of its own.
peers: setup
	$(PYTHON) -m venv --clear build/lerobot
	build/lerobot/bin/pip install "lerobot[dataset,pi]==0.7.1" psutil
	LEROBOT_PYTHON=build/lerobot/bin/python $(BIN)/python -m pytest tests/data/test_lerobot.py -k "opens or agree"
	$(BIN)/python tests/bench/loading.py --lerobot build/lerobot/bin/python
	$(BIN)/python tests/bench/training.py --lerobot build/lerobot/bin/python

# --- The core's tests, against a wheel that is installed on CORE_PYTHON ---

CORE := build/core
CORE_TESTS := checkpoints/importers model ops preprocessing utils test_embodiment.py test_instruction.py test_policy.py

# PYTHONSAFEPATH keeps the checkout off sys.path, also in the tests' subprocesses.
test-core: export PYTHONSAFEPATH := 1
test-core: export PYTHONPATH :=
test-core: $(CORE)/installed
	$(CORE)/bin/python -c "import dvla, sys; assert dvla.__file__.startswith(sys.prefix), dvla.__file__"
	$(CORE)/bin/python -m pytest --numprocesses $(JOBS) --dist loadgroup -m "not slow" $(addprefix tests/,$(CORE_TESTS))

# `build` makes the wheel from the source distribution, so both are tested.
$(CORE)/installed: $(CORE)/installed-torch $(PROJECT_FILES) $(shell find dvla weights -type f -not -name '*.pyc')
	@echo "==> Building dvla's wheel for $(CORE_PYTHON), and installing it"
	rm -rf $(CORE)/dist
	$(CORE)/bin/python -m build --quiet --outdir $(CORE)/dist
	$(CORE)/bin/python -m pip uninstall --yes --quiet dvla
	$(CORE)/bin/python -m pip install $(CORE)/dist/*.whl
	touch $@

# NVIDIA's libraries (3 GB) are the same for every Python, so those of .venv are hard-linked instead of downloaded.
$(CORE)/installed-torch:
	@echo "==> Installing PyTorch for $(CORE_PYTHON) in $(CORE)"
	$(CORE_PYTHON) -m venv --clear $(CORE)
	$(if $(wildcard .venv/lib/*/site-packages/nvidia),cp -al .venv/lib/*/site-packages/nvidia* $(CORE)/lib/*/site-packages)
	$(CORE)/bin/python -m pip install $(TORCH_INDEX_FLAG) $(TORCH) $(TORCHVISION)
	$(CORE)/bin/python -m pip install build hypothesis pytest pytest-xdist tensorstore transformers
	touch $@

# --- The bundled policy ---

# Trains on LIBERO-Object, then three times on all 25 tasks, each time with new episodes. Every step resumes.
RECORD_SMALL := $(BIN)/python train.py demos --every 5 --relabel
# Arguments: the suite, the seed, the episode count, and any other flag.
record_drafts = $(RECORD_SMALL) --draft --suite $1 --seed $2 --episodes $3 $4 --out data/small/$1-$2
# Arguments: the seed of the Object datasets, and the seed of the Spatial datasets.
train_on_drafts = $(BIN)/python train.py --strategy 1s --mix 2 2 1 --action-floor 0.1 --held-out 0.01 \
	--mask-noise.shift 2 --mask-noise.erosion 1 --mask-noise.drop 0.02 \
	--data $(addprefix data/small/,goal-0 object-full-shuffle-$1 object-$1 spatial-$2 spatial-zs-$2)
weights: setup
	$(RECORD_SMALL) --suite object-full-shuffle --any-target --episodes 700 --out data/small/first
	$(BIN)/python train.py --data data/small/first --preset small --method mp-late --strategy 2s --out runs/small-1
	$(call record_drafts,goal,0,270)
	$(call record_drafts,object-full-shuffle,0,300,--any-target)
	$(call record_drafts,object,0,80)
	$(call record_drafts,spatial,0,270)
	$(call record_drafts,spatial-zs,0,108)
	$(call train_on_drafts,0,0) --init runs/small-1 --steps 6000 --out runs/small-2
	$(call record_drafts,spatial,1,360)
	$(call record_drafts,spatial-zs,1,126)
	$(call train_on_drafts,0,1) --init runs/small-2 --steps 4500 --lr 1.2e-3 --seed 1 --out runs/small-3
	$(call record_drafts,object-full-shuffle,2,250,--any-target)
	$(call record_drafts,object,2,120)
	$(call record_drafts,spatial,2,315)
	$(call record_drafts,spatial-zs,2,99)
	$(call train_on_drafts,2,2) --init runs/small-3 --steps 3500 --lr 1.2e-3 --seed 2 --out runs/small-4
	$(BIN)/python -c "import dvla; dvla.Policy.load('runs/small-4').save('weights/small')"

include tests/bench/study.mk

# --- Installation. Each .venv/installed* file records that one step has finished ---

setup: opengl .venv/installed

.venv/installed-demo: EXTRAS := sim,assets
.venv/installed-click: EXTRAS := sim,assets,robot
.venv/installed: EXTRAS := sim,assets,robot,train,ur5e,convert,onnx,dev
.venv/installed-click .venv/installed: .venv/installed-sam2

# Each list of extras contains the lists above it, so it also satisfies their targets.
.venv/installed-click: ALSO_SATISFIES := .venv/installed-demo
.venv/installed: ALSO_SATISFIES := .venv/installed-demo .venv/installed-click

.venv/installed-demo .venv/installed-click .venv/installed: .venv/installed-torch $(PROJECT_FILES)
	@echo "==> Installing dvla[$(EXTRAS)] (about 3 GiB) and compiling its extension. This takes a few minutes."
	$(PIP_INSTALL) --editable ".[$(EXTRAS)]"
	touch $@ $(ALSO_SATISFIES)

# An isolated build of sam2 would download a second torch. dvla does not use sam2's CUDA extension.
.venv/installed-sam2: .venv/installed-torch
	@echo "==> Installing SAM 2"
	$(PIP_INSTALL) $(TORCH_INDEX_FLAG) $(TORCHVISION)
	$(PIP_INSTALL) "setuptools>=77" wheel
	SAM2_BUILD_CUDA=0 $(PIP_INSTALL) --no-build-isolation --no-deps "sam2==1.1.0"
	touch $@

.venv/installed-torch: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info[:2] != (3, 13))' \
		|| { echo "The simulator needs Python 3.13. Install it, or name yours: make PYTHON=/path/to/python"; exit 1; }
	$(PYTHON) -m venv .venv
ifeq ($(TORCH_INDEX_URL),)
	@echo "==> Installing PyTorch with its CUDA libraries (5.4 GiB). This takes a few minutes."
	@echo "    Without a GPU, you can interrupt it and add TORCH_INDEX_URL=https://download.pytorch.org/whl/cpu to the command."
else
	@echo "==> Installing PyTorch from $(TORCH_INDEX_URL)"
endif
	$(PIP_INSTALL) $(TORCH_INDEX_FLAG) $(TORCH)
	touch $@

# The web page's tests need Chromium, and are skipped without it.
browser:
	@if command -v apt-get >/dev/null && ! (command -v chromium || command -v chromium-browser || command -v google-chrome) >/dev/null; then \
		echo "==> Installing Chromium"; \
		$(SUDO) apt-get update && $(SUDO) apt-get install --yes --no-install-recommends chromium \
		|| echo "Chromium was not installed, so the web page's tests will be skipped."; \
	fi

# The simulator renders with OpenGL, in software if there is no GPU. This installs it on Debian and Ubuntu.
opengl:
	@if command -v apt-get >/dev/null && ! LC_ALL=C apt-get --simulate --no-upgrade install $(GL_PACKAGES) 2>/dev/null \
		| awk '/^Inst/ { missing = 1 } / newly installed/ { known = 1 } END { exit missing || !known }'; then \
		echo "==> Installing OpenGL: $(GL_PACKAGES)"; \
		$(SUDO) apt-get update && $(SUDO) apt-get install --yes --no-install-recommends $(GL_PACKAGES) \
		|| echo "These packages were not installed. The simulator reports an error if it finds no other OpenGL library."; \
	fi
