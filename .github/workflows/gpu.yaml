name: GPU

on: workflow_dispatch

permissions:
  contents: read

concurrency: gpu

jobs:
  gpu:
    # The benchmarks need 80 GB. The runner needs Python 3.11 or later with its headers, make and gcc.
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: make install
      - run: make gpu
