<% import "steps.jinja" as steps with context %>
# Judges a pull request against its merge base. kbench-history.yml then writes the comment.
# Written by: <<command>>
name: Benchmark the pull request

on:
  pull_request:
<% if paths %>
    paths:
<% for path in paths %>
      - <<path | quoted>>
<% endfor %>
      - .github/workflows/kbench-pull-request.yml
<% endif %>

# The job runs the pull request's code, so it can write nothing and stays on GitHub's runners.
permissions:
  contents: read

concurrency:
  group: kbench-pull-request-${{ github.event.pull_request.number }}
  cancel-in-progress: true

<<steps.defaults()>>jobs:
  compare:
    runs-on: ubuntu-latest
    timeout-minutes: <<minutes>>
    steps:
<<steps.checkout()>>
          ref: ${{ github.event.pull_request.head.sha }}
<<steps.whole_history()>>
          persist-credentials: false
<<steps.fetch([SITE, RESULTS])>>
<<steps.install()>>
      - name: Compare
        run: |
          .venv/bin/kbench ci judge "$RUNNER_TEMP/verdict"<<compare_flags>>
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v6
        with:
          name: verdict-${{ github.run_attempt }}
          path: ${{ runner.temp }}/verdict
