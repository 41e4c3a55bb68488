name: CI
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: {python-version: "3.11"}
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/run

  versions:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest]
        version: ["3.12", "3.13", "3.14", lowest]
        include:
          - {os: ubuntu-24.04-arm, version: "3.13"}
          - os: macos-latest
            version: "3.13"
            # These tests watch their processes through /proc, and name Linux's interfaces.
            options: >-
              --ignore=tests/transfer --ignore=tests/nixl_api
              --ignore=tests/distributed --ignore=tests/test_examples.py
    runs-on: ${{ matrix.os }}
    env:
      UV_TORCH_BACKEND: cpu
      PYTEST_ADDOPTS: ${{ matrix.options }}
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - run: make test-${{ matrix.version }}

  gate:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: {python-version: "3.11"}
      - run: sudo apt-get update && sudo apt-get install -y valgrind
      # A cache entry cannot change, so each run on main saves the history under a new key.
      - uses: actions/cache/restore@v4
        with:
          path: benchmarks/history
          key: history-${{ github.run_id }}
          restore-keys: history-
      - run: make bench PRESET=quick COMPARE="--summary $GITHUB_STEP_SUMMARY"
      - if: github.ref == 'refs/heads/main'
        uses: actions/cache/save@v4
        with:
          path: benchmarks/history
          key: history-${{ github.run_id }}
      - uses: actions/upload-artifact@v4
        with: {name: report, path: benchmarks/history/report.html}
