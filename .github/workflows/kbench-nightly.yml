# Starts kbench-history.yml each night. GitHub turns a workflow that has a schedule off after 60 days
# without activity, whatever its other triggers, so the schedule has this file to itself.
# Written by: kbench init --github --branch=main --install='make install' --no-hosted --paths 'kernellib/**' setup.py setup.cfg pyproject.toml --bench='^(kernels|sparse|overhead|sharded_kernels)\.(?!.*(baseline|ragged_dot))' --budget=1500
name: Benchmark nightly

on:
  schedule:
    - cron: "17 3 * * *"

permissions:
  actions: write

jobs:
  start:
    runs-on: ubuntu-latest
    steps:
      - run: gh workflow run kbench-history.yml --repo "$GITHUB_REPOSITORY" --ref "$GITHUB_REF_NAME"
        env:
          GH_TOKEN: ${{ github.token }}
