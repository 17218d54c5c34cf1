name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 120
    # In a container .ci/run is root, so it installs Slurm, and Debian 12 has the tested release of it.
    container:
      image: python:3.11-bookworm
      # The tests kill process trees, whose orphans need reaping, and torch's workers share memory.
      options: --init --shm-size=2g
    env:
      PIP_NO_CACHE_DIR: "1"  # torch's CUDA wheels would be on the small disk twice
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0  # tests/release runs the released commits
      - name: Let root read a checkout that the runner's user owns
        run: git config --system --add safe.directory "$GITHUB_WORKSPACE"
      - name: Keep Push-T between runs
        uses: actions/cache@v4
        with:
          path: .test-data
          key: pusht-${{ hashFiles('tests/support/pusht.py') }}
      - name: The short tier
        if: github.event_name == 'push' || github.event_name == 'pull_request'
        run: .ci/run
      - name: Get micromamba, which installs Firefox's driver and SeaweedFS
        if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
        uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - name: The full tier
        if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
        run: .ci/run --full
