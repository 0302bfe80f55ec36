name: exhaustive

on:
  schedule:
    - cron: "17 3 * * 0"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  exhaustive:
    runs-on: ubuntu-24.04
    timeout-minutes: 240
    env:
      PIP_NO_CACHE_DIR: "1" # torch's CUDA libraries would be on the disk twice.
      PYTEST_ADDOPTS: --no-missing-extras
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install a Vulkan adapter that runs on the CPU, and the tools for Arm
        run: |
          sudo apt-get update
          sudo apt-get install --yes --no-install-recommends libvulkan1 mesa-vulkan-drivers \
            g++-aarch64-linux-gnu qemu-user
      - run: make exhaustive
