# Measures new commits on self-hosted runners, merges their results and publishes the site.
# docs/accelerators.md says how to set it up.
name: Benchmarks

on:
  push:
    branches: [main]
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

# Never for pull requests: their code would run on the self-hosted machines.
permissions:
  contents: read

concurrency:
  group: benchmarks

env:
  RESULTS_BRANCH: asv-results

jobs:
  measure:
    if: ${{ vars.BENCHMARK_DEVICES != '' }}
    strategy:
      fail-fast: false
      matrix:
        device: ${{ fromJSON(vars.BENCHMARK_DEVICES) }} # ["cpu", "gpu", "tpu"], or some of them
    runs-on: [self-hosted, "${{ matrix.device }}"]
    timeout-minutes: 360
    env:
      KBENCH_DEVICE: ${{ matrix.device }}
      MACHINE: ci-${{ matrix.device }}
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
          clean: false # Keeps the environments of the last run.
          persist-credentials: false
      - name: Restore this machine's results
        run: |
          rm -rf .asv/results
          mkdir -p .asv/results
          if git cat-file -e "origin/$RESULTS_BRANCH:$MACHINE" 2>/dev/null; then
            git archive "origin/$RESULTS_BRANCH" "$MACHINE" | tar -x -C .asv/results
          fi
      - name: Install
        run: make install
      # The newest commits that this machine has not measured. Later runs take the older ones.
      - name: Measure
        run: |
          for commit in $(git rev-list --first-parent --max-count=200 HEAD); do
            compgen -G ".asv/results/$MACHINE/${commit:0:8}-*.json" >/dev/null || echo "$commit"
          done >.asv/unmeasured
          head -n 20 .asv/unmeasured >.asv/commits
          if [ -s .asv/commits ]; then
            .venv/bin/asv run HASHFILE:.asv/commits --machine "$MACHINE"
          fi
      - name: Hand the results on
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: results-${{ matrix.device }}
          path: .asv/results
          include-hidden-files: true

  publish:
    needs: measure
    if: ${{ !cancelled() && needs.measure.result != 'skipped' }}
    runs-on: ubuntu-latest
    permissions:
      contents: write
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.deploy.outputs.page_url }}
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Check out the stored results
        run: |
          if git rev-parse --quiet --verify "origin/$RESULTS_BRANCH"; then
            git worktree add -B "$RESULTS_BRANCH" .asv/results "origin/$RESULTS_BRANCH"
          else
            git worktree add --orphan -b "$RESULTS_BRANCH" .asv/results
          fi
      # One at a time: every runner brings a benchmarks.json, and a folder of its own.
      - uses: actions/download-artifact@v4
        with:
          pattern: results-*
          path: .asv/new
      - name: Merge and store
        working-directory: .asv/results
        run: |
          for folder in ../new/results-*; do cp -R "$folder/." .; done
          git add --all
          if ! git diff --cached --quiet; then
            git -c user.name='github-actions[bot]' \
              -c user.email='41898282+github-actions[bot]@users.noreply.github.com' \
              commit --message "Add results up to ${GITHUB_SHA:0:8}"
            git push origin "$RESULTS_BRANCH"
          fi
      - name: Build the site
        run: |
          make install
          .venv/bin/kbench report
      - uses: actions/upload-pages-artifact@v3
        with:
          path: .asv/html
      - id: deploy
        uses: actions/deploy-pages@v4
