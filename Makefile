PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-quick test-newest-torch lint peers

demo: $(VENV)/installed
	$(BIN)/tierstore replay --dram 20% --cpu-cache 0

test: $(VENV)/installed
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist loadfile --no-loadscope-reorder

test-quick: $(VENV)/installed
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist loadfile -m "not slow"

# After `make peers`. The newest torch goes in front of this environment's own. These tests cover what
# tierstore takes from torch's private parts. TorchRec and zentorch are built for one torch.
TORCH_TESTS := tests/torch/test_torch_*.py tests/torch/test_checkpoint_*.py \
	tests/torch/test_strict_loading.py tests/torch/test_model_saves.py

test-newest-torch: $(VENV)/newest-torch
	PYTHONPATH=$(abspath $<) TORCH_DEVICE_BACKEND_AUTOLOAD=0 $(BIN)/python -m pytest -q -n auto \
		--maxprocesses 8 --dist loadfile $(TORCH_TESTS)

$(VENV)/newest-torch: $(VENV)/installed
	$(BIN)/pip install -q --no-compile --upgrade --target $@ torch

lint: $(VENV)/installed
	$(BIN)/pip install -q -e ".[lint]"
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p tierstore
	$(BIN)/lint-imports

# What the tests and benchmarks compare against. These versions run together. The second line
# leaves out dependencies, which would bring in the CUDA build of FBGEMM.
peers: $(VENV)/installed
	$(BIN)/pip install -q torch==2.13.0 tensordict torchmetrics pyre-extensions iopath tqdm \
		deprecated libcachesim ray transformers accelerate peft pandas
	$(BIN)/pip install -q --no-deps fbgemm-gpu-cpu==1.8.0 torchrec==1.8.0 zentorch==2.13.0.2

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e ".[test]"
	touch $@
