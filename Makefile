# `make demo` and `make test` set up everything that they need, in .venv.
PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin
OLDEST := .venv/oldest
# Most installed modules are never imported, so Python compiles them on first use, and must be allowed to keep the result.
INSTALL := $(BIN)/pip install -q --no-compile
unexport PYTHONDONTWRITEBYTECODE
CORE_TESTS := tests/test_five_problems.py tests/test_private_apis.py tests/causal_lm/test_loss.py tests/checkpoint
CORE_TESTS += tests/optim/test_optimizers.py tests/optim/test_stock_loop.py
CORE_TESTS += tests/trainers/test_trl.py
# These spend their time in torch's compiler, which is the same there as in `make test`.
CORE_TESTS += -k 'not (test_compiled_ or an_inductor_graph or test_resume_is_bit_exact and both or mistral-compile or precomputed)'
# Tiny models gain nothing from more threads.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q

.PHONY: demo test test-oldest test-upstream lint api gpu gpu-offline

.venv/installed: setup.cfg pyproject.toml
	$(PYTHON) -m venv .venv
	$(INSTALL) '$(TORCH)'
	$(INSTALL) -e '.[dev]'
	touch $@

demo: .venv/installed
	$(BIN)/accelerate launch --config_file recipes/launch.yaml recipes/clm.py

# Three workers keep two cores busy while one of them waits for the disk or for another process.
test: .venv/installed
	$(PYTEST) -n 3 --dist worksteal

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

api: .venv/installed
	$(BIN)/python docs/make_api.py

# The oldest supported accelerate and transformers, laid over the same torch.
$(OLDEST)/installed: .venv/installed
	$(INSTALL) --upgrade --target $(OLDEST) 'transformers==5.17.*'
	$(INSTALL) --upgrade --target $(OLDEST) --no-deps 'accelerate==1.15.*'
	touch $@

# The newer huggingface_hub underneath declares a pytest plugin that the older one lacks.
test-oldest: $(OLDEST)/installed
	PYTHONPATH=$(OLDEST) PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(PYTEST) $(CORE_TESTS)

# The tests of Accelerate, transformers and TRL, on the stock classes and on ours. ARGS=--help lists the options.
test-upstream: .venv/installed
	$(BIN)/python -m tests.upstream $(ARGS)

# On a machine with a GPU, using the torch that $(PYTHON) has. PIECES picks some, and DEVICE=cpu is a rehearsal.
DEVICE ?= cuda
gpu:
	$(PYTHON) -m benchmarks.gpu $(PIECES) --device $(DEVICE) $(if $(GPU_OUTPUT),--output $(GPU_OUTPUT))

# The CUDA build of torch takes 5.5 GB, so it has an environment of its own.
CUDA_TORCH ?= torch==2.14.1
.venv-cuda/installed: setup.cfg pyproject.toml
	$(PYTHON) -m venv .venv-cuda
	.venv-cuda/bin/pip install -q '$(CUDA_TORCH)' -e '.[trl,bitsandbytes]'
	touch $@

gpu-offline: .venv-cuda/installed
	.venv-cuda/bin/python -m benchmarks.offline $(ARGS)
