# Starts kbench-history.yml each night. GitHub turns a workflow that has a schedule off after 60 days
# without activity, whatever its other triggers, so the schedule has this file to itself.
# Written by: <<command>>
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
