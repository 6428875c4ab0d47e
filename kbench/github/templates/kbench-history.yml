<% import "steps.jinja" as steps with context %>
# Measures new commits, stores the results and publishes the site. It also comments on pull requests.
# Written by: <<command>>
name: Benchmarks

on:
  push:
    branches: [<<branch_filter | quoted>>]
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

<<steps.defaults()>>jobs:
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
<% if folder != "." %>
        working-directory: .
<% endif %>
        env:
          DEVICE: ${{ matrix.device }}
          GH_TOKEN: ${{ github.token }}

  measure:
<% if hosted %>
    if: github.event_name != 'workflow_run' && (inputs.device || !vars.BENCHMARK_DEVICES)
    runs-on: ${{ inputs.device && fromJSON(format('["self-hosted", "{0}"]', inputs.device)) || 'ubuntu-latest' }}
<% else %>
    if: inputs.device
    runs-on: [self-hosted, "${{ inputs.device }}"]
<% endif %>
    permissions:
      contents: read
    timeout-minutes: 360
    env:
      KBENCH_DEVICE: ${{ inputs.device || 'cpu' }}
    outputs:
      artifact: ${{ steps.upload.outputs.artifact-id }}
    steps:
<<steps.checkout()>>
          ref: <<branch | quoted>>
<<steps.whole_history()>>
          clean: false # Keeps the environments and the results of the last run.
          persist-credentials: false
<<steps.fetch([SITE])>>
<<steps.install("runner.environment == 'github-hosted'")>>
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
<<steps.checkout()>>
          ref: <<branch | quoted>>
<<steps.whole_history()>>
<<steps.fetch([SITE])>>
<<steps.install()>>
      - uses: actions/download-artifact@v7
        with:
          name: results
          path: ${{ runner.temp }}/results
      - run: .venv/bin/kbench ci store "$RUNNER_TEMP/results"
      - run: .venv/bin/kbench ci publish<<publish_flags>>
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
<<steps.checkout()>>
          persist-credentials: false
<<steps.install()>>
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
