# The README's commands on each system. This workflow has been checked with actionlint, and has not been run.
name: Tests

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
  tests:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
        python: ["3.10", "3.13"]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 40
    env:
      # With "true", a test fails instead of skipping if its program, such as Redis or tmux, is missing.
      CI: "false"
      CREWAI_DISABLE_TELEMETRY: "true"
      CREWAI_TRACING_ENABLED: "false"
      OTEL_SDK_DISABLED: "true"
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
          cache: pip
      - uses: actions/setup-node@v5
        with:
          node-version: 22
      - name: Install
        run: python -m pip install -e ".[test]"
      - name: Quick start
        run: python examples/quickstart.py
      - name: Fetch the npm servers once, so that parallel tests do not race to fill the cache
        shell: bash
        run: |
          for server in filesystem everything; do
            npx -y -p "@modelcontextprotocol/server-$server" -c "exit 0"
          done
      - name: Tests
        run: python -m pytest -n 4
