# Builds one binary and runs that same file on each card. docs/internals/testing.md says how to add a runner.
name: hardware

# There is no pull_request trigger: a fork's code must never run on a self-hosted machine.
on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: hardware-${{ github.ref }}
  cancel-in-progress: true

jobs:
  build:
    # The binary needs a C library at least as new as the builder's.
    runs-on: ubuntu-22.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: rustup toolchain install stable --profile minimal --no-self-update
      - run: cargo +stable build --release --locked
      - run: ci/bundle --binary target/release/everyarch
      - uses: actions/upload-artifact@v4
        with:
          name: everyarch
          path: target/everyarch-hardware.tar.gz
          if-no-files-found: error

  card:
    name: ${{ matrix.card }}
    needs: build
    strategy:
      fail-fast: false
      matrix:
        card: ${{ fromJSON(vars.HARDWARE_CARDS || '["a100", "l20", "h100", "2080ti", "t4", "mi210"]') }}
    runs-on: [self-hosted, linux, "${{ matrix.card }}"]
    timeout-minutes: 65
    steps:
      # The runner empties its temporary folder for each job, and leaves its workspace as it was.
      - uses: actions/download-artifact@v4
        with:
          name: everyarch
          path: ${{ runner.temp }}
      - name: Check and time the card
        working-directory: ${{ runner.temp }}
        env:
          OUT: ${{ runner.temp }}/logs
        run: |
          tar -xzf everyarch-hardware.tar.gz
          everyarch-hardware/hardware
      - name: Show the table
        if: ${{ !cancelled() }}
        run: sed 's/^/    /' "$RUNNER_TEMP/logs/summary.txt" >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: logs-${{ matrix.card }}
          path: ${{ runner.temp }}/logs
