name: test

on:
  push:
    branches: [main]
  pull_request:
  # A new torch can break the private APIs at any time.
  schedule:
    - cron: "17 4 * * 1"

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

env:
  # PyPI's torch for Linux brings several GB of CUDA libraries.
  PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

jobs:
  test:
    name: ${{ matrix.os }}, ${{ matrix.versions.name }} torch
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
        versions:
          - { name: oldest, python: "3.11", torch: "torch==2.9.*" }
          - { name: newest, python: "3.12", torch: torch }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.versions.python }}
          cache: pip
      - run: python -m pip install "${{ matrix.versions.torch }}" -e ".[dev]"
      - run: python -m pytest -q -n auto

  lint-and-package:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      - run: make demo lint package
