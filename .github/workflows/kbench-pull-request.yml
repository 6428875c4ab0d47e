# Judges a pull request against its merge base. kbench-history.yml then writes the comment.
# Written by: kbench init --github --branch=main --install='make install' --no-hosted --paths 'kernellib/**' setup.py setup.cfg pyproject.toml --bench='^(kernels|sparse|overhead|sharded_kernels)\.(?!.*(baseline|ragged_dot))' --budget=1500
name: Benchmark the pull request

on:
  pull_request:
    paths:
      - "kernellib/**"
      - "setup.py"
      - "setup.cfg"
      - "pyproject.toml"
      - .github/workflows/kbench-pull-request.yml

# The job runs the pull request's code, so it can write nothing and stays on GitHub's runners.
permissions:
  contents: read

concurrency:
  group: kbench-pull-request-${{ github.event.pull_request.number }}
  cancel-in-progress: true

jobs:
  compare:
    runs-on: ubuntu-latest
    timeout-minutes: 55
    steps:
      - uses: actions/checkout@v5
        with:
          submodules: recursive
          ref: ${{ github.event.pull_request.head.sha }}
          fetch-depth: 2147483647 # All of this branch. With 0, the site's would come too.
          persist-credentials: false
      - name: Fetch the other branches
        run: git fetch --quiet --force --tags --no-recurse-submodules origin '+refs/heads/*:refs/remotes/origin/*' '^refs/heads/gh-pages' '^refs/heads/asv-results'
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
      - name: Compare
        run: |
          .venv/bin/kbench ci judge "$RUNNER_TEMP/verdict" --bench='^(kernels|sparse|overhead|sharded_kernels)\.(?!.*(baseline|ragged_dot))' --budget=1500
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v6
        with:
          name: verdict-${{ github.run_attempt }}
          path: ${{ runner.temp }}/verdict
