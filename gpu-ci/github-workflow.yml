# Copy this to .github/workflows/ in a repository that has a runner labelled "gpu".
# It does not run on pull requests, which would give strangers' code your machine.
name: GPU

on:
  workflow_dispatch:
  schedule:
    - cron: "17 3 * * 1"

permissions:
  contents: read

# The checks of free memory, and the benchmarks, need the GPUs to themselves.
concurrency: gpu

jobs:
  gpu:
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 240
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: python gpu-ci/run.py
      - if: always()
        run: cat build/gpu-ci/report.md >> "$GITHUB_STEP_SUMMARY"
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: gpu-report
          path: build/gpu-ci/*.*
