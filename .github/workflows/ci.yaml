name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 90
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
          fetch-depth: 0  # tests/release runs the released commit
      - name: Let root read a checkout that the runner's user owns
        run: git config --system --add safe.directory "$GITHUB_WORKSPACE"
      - run: .ci/run
