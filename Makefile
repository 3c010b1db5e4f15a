VENV ?= .venv
PYTHON ?= python3
LIBRARIES ?= torch==2.13.0 ray==2.61.0
BIN := $(VENV)/bin
LANDSCAPE := $(BIN)/landscape
INSTALLED := $(VENV)/.installed

.PHONY: install demo quick test versions lint bench gpu chaos fashion-pca film batch-sizes edge merge mix study

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(LIBRARIES)
	$(BIN)/pip install --quiet --editable '.[dev]'
	@# The peers that tests and benchmarks compare with. Their own pins would replace torch.
	$(BIN)/pip install --quiet --no-deps torch-secorder==0.0.1 loss-landscapes==3.0.6
	touch $@

demo: install
	$(LANDSCAPE) run jobs/demo.toml
	$(LANDSCAPE) plot runs/demo.zarr -o runs/demo.png

quick: install
	$(BIN)/python -m compileall -q landscape_service
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m "not heavy"

test: install
	@# The tests start over a hundred interpreters.
	$(BIN)/python -m compileall -q landscape_service
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m "not slow"

# Each run has an environment of its own. TESTS=quick runs only the quick tier.
TESTS ?= test
versions:
	$(MAKE) $(TESTS) VENV=.venv-oldest LIBRARIES="torch==2.11.0 ray==2.58.0"
	$(MAKE) $(TESTS) VENV=.venv-newest LIBRARIES="--upgrade torch ray"

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	@# More peers. curvlinops would pull in torchvision, which it does not need here.
	$(BIN)/pip install --quiet einops einconv linear_operator opt-einsum unfoldNd
	$(BIN)/pip install --quiet --no-deps hessian-eigenthings==1.0.0a5 curvlinops-for-pytorch==3.0.1 \
		backpack-for-pytorch
	$(BIN)/python -m benchmarks $(ONLY)

gpu: install
	$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('There is no GPU.')"
	$(BIN)/pytest tests/evaluate/test_gpu.py tests/objective/test_values.py tests/objective/test_inference.py tests/checkpoints/test_libraries.py \
		tests/curvature/test_curvature.py
	$(BIN)/python -m benchmarks --seconds 10 tiny mlp resnet resnet-head lm resnet56

chaos: install
	$(BIN)/pytest -m slow
	PYTHONPATH=tests/helpers $(BIN)/python tests/chaos.py

runs/fashion_trajectory/epoch_12.pt: | install
	$(BIN)/python jobs/fashion/fashion.py $(@D)

fashion-pca: runs/fashion_trajectory/epoch_12.pt
	$(LANDSCAPE) run jobs/fashion/pca.toml
	$(LANDSCAPE) plot runs/fashion_pca.zarr -o runs/fashion_pca.png

film: runs/fashion_trajectory/epoch_12.pt
	$(LANDSCAPE) run jobs/fashion/film.toml
	$(LANDSCAPE) plot runs/film.zarr -o runs/film.gif

runs/batch_sizes: | install
	$(BIN)/python jobs/fashion/batch_sizes.py $@

batch-sizes: runs/batch_sizes
	$(LANDSCAPE) run jobs/fashion/batch_sizes.toml
	$(LANDSCAPE) plot runs/batch_sizes.zarr -o runs/batch_sizes.png

runs/edge: | install
	$(BIN)/python jobs/fashion/edge.py $@

edge: runs/edge
	$(LANDSCAPE) run jobs/fashion/edge.toml
	$(LANDSCAPE) plot runs/edge.zarr -o runs/edge.png --guide "25=2 / 0.08" --guide "40=2 / 0.05"
	$(LANDSCAPE) run jobs/fashion/edge_adam.toml
	$(LANDSCAPE) plot runs/edge_adam.zarr -o runs/edge_adam.png --vmin 0 --guide "19000=38 / 0.002" --guide "38000=38 / 0.001"

runs/tasks: | install
	$(BIN)/python jobs/fashion/tasks.py $@

merge: runs/tasks
	$(LANDSCAPE) run jobs/fashion/merge.toml
	$(LANDSCAPE) plot runs/merge.zarr -o runs/merge.png
	$(LANDSCAPE) save runs/merge.zarr --at best -o runs/merged.safetensors

mix: runs/tasks
	$(LANDSCAPE) run jobs/fashion/mix.toml
	$(LANDSCAPE) plot runs/mix.zarr -o runs/mix.png --metric mean_accuracy
	$(BIN)/python jobs/fashion/mix.py

study: install
	$(BIN)/python jobs/fashion/study.py
