# Measures new commits, stores the results and publishes the site. It also comments on pull requests.
# Written by: kbench init --github --branch=main --install='make install' --no-hosted --paths 'kernellib/**' setup.py setup.cfg pyproject.toml --bench='^(kernels|sparse|overhead|sharded_kernels)\.(?!.*(baseline|ragged_dot))' --budget=1500
name: Benchmarks

on:
  push:
    branches: ["main"]
  workflow_dispatch:
    inputs:
      device:
        description: One self-hosted runner's label (cpu, gpu, rocm or tpu), or empty for all
  workflow_run:
    workflows: [Benchmark the pull request]
    types: [completed]

permissions: {}

# A device's next run starts from what its last one stored. Of those that wait, the newest stays.
concurrency: kbench-${{ inputs.device }}-${{ github.event.workflow_run.head_repository.id }}-${{ github.event.workflow_run.head_sha }}

jobs:
  # A run for each device, so that none waits for another's runner.
  start:
    if: github.event_name != 'workflow_run' && vars.BENCHMARK_DEVICES && !inputs.device
    strategy:
      fail-fast: false
      matrix:
        device: ${{ fromJSON(vars.BENCHMARK_DEVICES) }}
    runs-on: ubuntu-latest
    permissions:
      actions: write
    steps:
      - run: gh workflow run kbench-history.yml --repo "$GITHUB_REPOSITORY" --ref "$GITHUB_REF_NAME" --raw-field device="$DEVICE"
        env:
          DEVICE: ${{ matrix.device }}
          GH_TOKEN: ${{ github.token }}

  measure:
    if: inputs.device
    runs-on: [self-hosted, "${{ inputs.device }}"]
    permissions:
      contents: read
    timeout-minutes: 360
    env:
      KBENCH_DEVICE: ${{ inputs.device || 'cpu' }}
    outputs:
      artifact: ${{ steps.upload.outputs.artifact-id }}
    steps:
      - uses: actions/checkout@v5
        with:
          submodules: recursive
          ref: "main"
          fetch-depth: 2147483647 # All of this branch. With 0, the site's would come too.
          clean: false # Keeps the environments and the results of the last run.
          persist-credentials: false
      - name: Fetch the other branches
        run: git fetch --quiet --force --tags --no-recurse-submodules origin '+refs/heads/*:refs/remotes/origin/*' '^refs/heads/gh-pages'
        env:
          TOKEN: ${{ github.token }}
          GIT_CONFIG_COUNT: "1"
          GIT_CONFIG_KEY_0: "credential.${{ github.server_url }}.helper"
          GIT_CONFIG_VALUE_0: '!f() { echo username=x-access-token; echo "password=$TOKEN"; }; f'
      - uses: actions/setup-python@v6
        if: runner.environment == 'github-hosted'
        with:
          python-version: "3.12"
      - name: Install
        timeout-minutes: 30
        run: |
          make install
      - id: restore
        run: .venv/bin/kbench ci restore
      - run: .venv/bin/kbench ci measure
        timeout-minutes: 310 # A step that times out only fails, where a job would be cancelled.
      - id: upload
        if: always() && steps.restore.outputs.results
        uses: actions/upload-artifact@v6
        with:
          name: results
          path: ${{ steps.restore.outputs.results }}
          include-hidden-files: true
          overwrite: true

  publish:
    needs: measure
    if: always() && needs.measure.outputs.artifact
    runs-on: ubuntu-latest
    permissions:
      contents: write
      pages: write
    steps:
      - uses: actions/checkout@v5
        with:
          submodules: recursive
          ref: "main"
          fetch-depth: 2147483647 # All of this branch. With 0, the site's would come too.
      - name: Fetch the other branches
        run: git fetch --quiet --force --tags --no-recurse-submodules origin '+refs/heads/*:refs/remotes/origin/*' '^refs/heads/gh-pages'
        env:
          TOKEN: ${{ github.token }}
          GIT_CONFIG_COUNT: "1"
          GIT_CONFIG_KEY_0: "credential.${{ github.server_url }}.helper"
          GIT_CONFIG_VALUE_0: '!f() { echo username=x-access-token; echo "password=$TOKEN"; }; f'
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install
        timeout-minutes: 30
        run: |
          make install
      - uses: actions/download-artifact@v7
        with:
          name: results
          path: ${{ runner.temp }}/results
      - run: .venv/bin/kbench ci store "$RUNNER_TEMP/results"
      - run: .venv/bin/kbench ci publish
        env:
          GITHUB_TOKEN: ${{ github.token }}

  # It can write, so it runs only the default branch's code. The verdict is data.
  comment:
    if: github.event.workflow_run.event == 'pull_request'
    runs-on: ubuntu-latest
    permissions:
      actions: read
      contents: read
      pull-requests: write
    steps:
      - uses: actions/checkout@v5
        with:
          submodules: recursive
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install
        timeout-minutes: 30
        run: |
          make install
      - uses: actions/download-artifact@v7
        continue-on-error: true # A run that crashed has none, and the comment says so.
        with:
          name: verdict-${{ github.event.workflow_run.run_attempt }}
          path: ${{ runner.temp }}/verdict
          run-id: ${{ github.event.workflow_run.id }}
          github-token: ${{ github.token }}
      - run: .venv/bin/kbench ci comment "$RUNNER_TEMP/verdict"
        env:
          GITHUB_TOKEN: ${{ github.token }}
