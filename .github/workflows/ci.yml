name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  linux:
    runs-on: ubuntu-24.04
    # The linters are Debian 12's, so that a newer one cannot fail code that has not changed.
    container: debian:12
    timeout-minutes: 45
    steps:
      - run: apt-get update -qq && apt-get install -qq --yes ca-certificates git make python3
      - uses: actions/checkout@v4
      - run: .ci/run

  # The runner's GPU is virtual: it has no matrix instructions and no residency sets.
  macos:
    runs-on: macos-15
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: make selftest
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: selftest
          path: build/selftest.txt
      - run: make test
