# Measures on one device's runner, stores what it got and publishes the site.
name: One device

on:
  workflow_call:
    inputs:
      device:
        type: string
        required: true

env:
  RESULTS_BRANCH: asv-results
  MACHINE: ci-${{ inputs.device }}

jobs:
  measure:
    runs-on: [self-hosted, "${{ inputs.device }}"]
    concurrency:
      group: measure-${{ inputs.device }}
    permissions:
      contents: read
    timeout-minutes: 360
    env:
      KBENCH_DEVICE: ${{ inputs.device }}
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
          clean: false # Keeps the environments and the results of the last run.
          persist-credentials: false
      # What the runner has stays, since an earlier run may not have handed it on.
      - name: Restore this machine's results
        run: |
          mkdir -p .asv/results
          if git cat-file -e "origin/$RESULTS_BRANCH:$MACHINE" 2>/dev/null; then
            git archive "origin/$RESULTS_BRANCH" "$MACHINE" | tar -x --skip-old-files -C .asv/results
          fi
      - name: Install
        timeout-minutes: 30
        run: make install
      # A step that times out only fails, where a job would be cancelled. Every case that has no
      # result in its present version is measured, newest commits first.
      - name: Measure
        timeout-minutes: 310
        run: |
          for start in 0 20 40; do
            git rev-list --first-parent --skip=$start --max-count=20 HEAD >.asv/commits
            [ -s .asv/commits ] || break
            .venv/bin/asv run HASHFILE:.asv/commits --skip-existing --machine "$MACHINE" || failed=1
          done
          exit "${failed:-0}"
      - name: Hand the results on
        if: ${{ always() }}
        uses: actions/upload-artifact@v4
        with:
          name: results-${{ inputs.device }}
          path: .asv/results
          include-hidden-files: true

  # It has no concurrency group, since GitHub drops all but the last job that waits in one.
  store:
    needs: measure
    if: ${{ always() }}
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          name: results-${{ inputs.device }}
          path: .asv/new
      - name: Merge and store
        run: .ci/store-results .asv/new "$RESULTS_BRANCH"

  publish:
    needs: store
    if: ${{ !cancelled() && needs.store.result == 'success' }}
    runs-on: ubuntu-latest
    concurrency:
      group: publish
    permissions:
      contents: read
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.deploy.outputs.page_url }}
    steps:
      - uses: actions/checkout@v4
        with:
          ref: main # Another device may have stored a later commit.
          fetch-depth: 0
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Build the site
        run: |
          git worktree add --detach .asv/results "origin/$RESULTS_BRANCH"
          make install
          .venv/bin/kbench report
      - uses: actions/upload-pages-artifact@v3
        with:
          name: site-${{ inputs.device }}
          path: .asv/html
      - id: deploy
        uses: actions/deploy-pages@v4
        with:
          artifact_name: site-${{ inputs.device }}
