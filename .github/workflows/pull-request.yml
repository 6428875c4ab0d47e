# Compares a pull request, as merged, with the branch that it targets.
name: Benchmark the pull request

on:
  pull_request:
    paths:
      - kernellib/**
      - setup.py
      - setup.cfg
      - pyproject.toml
      - .github/workflows/pull-request.yml

# The job runs the pull request's code, so it can write nothing.
permissions:
  contents: read

concurrency:
  group: compare-${{ github.event.pull_request.number }}
  cancel-in-progress: true

jobs:
  compare:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install
        run: make install
      # Only the series that run kernellib: JAX and the baselines are the same on both sides.
      - name: Compare
        run: >-
          .venv/bin/kbench compare HEAD^1 HEAD
          --bench '^(kernels|sparse|overhead|sharded_kernels)\.(?!.*(baseline|ragged_dot))'
          --budget 1500 --json compare.json --markdown compare.md
      - name: Show the verdicts
        if: ${{ !cancelled() && hashFiles('compare.md') != '' }}
        run: cat compare.md >> "$GITHUB_STEP_SUMMARY"
      - name: Keep the results
        if: ${{ !cancelled() && hashFiles('compare.json') != '' }}
        uses: actions/upload-artifact@v4
        with:
          name: compare
          path: |
            compare.json
            compare.md
