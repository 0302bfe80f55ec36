PYTHON ?= python3
TORCH ?= 2.13.0
# Empty for the newest.
TRANSFORMERS ?=
# Inductor cannot link against a torch whose path has a space.
VENV ?= $(if $(word 2,$(CURDIR)),$(HOME)/.cache/opgraft-venv-$(shell pwd | cksum | tr -dc 0-9),.venv)
INSTALLED := $(VENV)/with-torch-$(TORCH)$(TRANSFORMERS:%=-transformers-%)
BIN := $(VENV)/bin
KERNEL_TESTS := tests/kernels tests/traps/test_kernels.py
REPLAY_TESTS := tests/runtime/test_replay.py

.PHONY: demo site test exhaustive sanitize-cpu sanitize-threads sanitize-gpu

demo: $(INSTALLED)
	$(BIN)/python examples/demo.py

site: $(INSTALLED)
	NO_MKDOCS_2_WARNING=1 DISABLE_MKDOCS_2_WARNING=true $(BIN)/mkdocs build --quiet --site-dir build/site

test: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/pytest -q --numprocesses auto --maxprocesses 8 --dist worksteal

exhaustive: $(INSTALLED)
	$(BIN)/pytest -q --numprocesses auto --maxprocesses 8 --dist worksteal -m exhaustive

# The C++ kernels, in torch and in onnxruntime. Python's own leaks are not ours to report.
sanitize-cpu: $(INSTALLED)
	CXX="$(CURDIR)/tests/support/sanitizing_cxx" OPGRAFT_CACHE_DIR="$(CURDIR)/build/sanitized" \
	LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0 $(BIN)/pytest -q --numprocesses auto --capture=sys \
		$(KERNEL_TESTS) $(REPLAY_TESTS) tests/integrations/onnxruntime/test_library.py \
		tests/hosts/onnx/test_quantised.py tests/hosts/onnx/test_attention.py tests/traps/test_onnx_llms.py \
		-m "not arm and not qemu" --hypothesis-profile=thorough \
		-k "not h100 and not ahead and not vulkan and not mlir and not any_token_count and not zoo"

# The sanitizer cannot see how OpenMP synchronises, so these tests bring threads of their own.
# Older versions of it need addresses that are not random, and crash a shell that inherits them.
sanitize-threads: $(INSTALLED)
	CXX="$(CURDIR)/tests/support/sanitizing_cxx" SANITIZERS=thread OMP_NUM_THREADS=1 \
	OPGRAFT_CACHE_DIR="$(CURDIR)/build/thread-sanitized" TSAN_OPTIONS=halt_on_error=1 \
	setarch --addr-no-randomize env LD_PRELOAD="$$(g++ -print-file-name=libtsan.so)" \
		$(BIN)/python -c 'import os, pytest; del os.environ["LD_PRELOAD"]; exit(pytest.main())' \
		-q --capture=sys $(REPLAY_TESTS) -k "not torchs_pool"

# Without torch's own allocator, each tensor has bounds that the tool can see.
# The tests that compile ahead launch nothing, and take minutes under it.
sanitize-gpu: TOOL ?= memcheck
sanitize-gpu: $(INSTALLED)
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $(TOOL) --error-exitcode 1 \
		--target-processes all --kernel-name-exclude kns=native \
		$(BIN)/pytest -q --numprocesses auto --dist worksteal $(KERNEL_TESTS) \
		-k "not x86 and not arm and not cpu and not replay and not ahead and not vulkan and not mlir"

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet 'torch==$(TORCH)' $(TRANSFORMERS:%=transformers==%) --editable '.[dev]'
	rm -f $(VENV)/with-torch-*
	touch $@
