name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - { torch: 2.11.0, transformers: 5.17.0, python: "3.12" }
          - { torch: 2.13.0, python: "3.11" }
          - { torch: 2.14.1, python: "3.11" }
    env:
      PIP_NO_CACHE_DIR: "1" # torch's CUDA libraries would be on the disk twice.
      PYTEST_ADDOPTS: --no-missing-extras
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Install a Vulkan adapter that runs on the CPU, and the tools for Arm
        run: |
          sudo apt-get update
          sudo apt-get install --yes --no-install-recommends libvulkan1 mesa-vulkan-drivers \
            g++-aarch64-linux-gnu qemu-user
      - run: make test TORCH=${{ matrix.torch }} TRANSFORMERS=${{ matrix.transformers }}
