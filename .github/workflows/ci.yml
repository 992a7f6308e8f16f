# This workflow has not been run.
name: CI
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/run

  dist:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make test-cross test-dist
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist

  arm:
    runs-on: ubuntu-24.04-arm
    steps:
      - uses: actions/checkout@v4
      - run: make demo

  windows:
    runs-on: windows-2025
    steps:
      - uses: actions/checkout@v4
      - run: cargo build --release --workspace --locked
      - run: target\release\rillet video -m examples\demo\model --prompts examples\demo\tour.jsonl --frames 125 -o demo.mp4
