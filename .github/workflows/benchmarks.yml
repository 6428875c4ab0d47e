# Measures new commits on self-hosted runners. device.yml does the work.
# docs/accelerators.md says how to set it up, and how to keep forks off the runners.
name: Benchmarks

on:
  push:
    branches: [main]
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  # A workflow for each device, so that none waits for another's runner.
  device:
    if: ${{ vars.BENCHMARK_DEVICES != '' }}
    strategy:
      fail-fast: false
      matrix:
        device: ${{ fromJSON(vars.BENCHMARK_DEVICES) }} # Some of ["cpu", "gpu", "rocm", "tpu"]
    permissions:
      contents: write
      pages: write
      id-token: write
    uses: ./.github/workflows/device.yml
    with:
      device: ${{ matrix.device }}
