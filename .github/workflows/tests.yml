name: Tests

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1"

permissions:
  contents: read

jobs:
  tox:
    name: ${{ matrix.env }}
    runs-on: ubuntu-latest
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        env:
          - lint,docs,package,compat011
          - py310-celery52
          - py311-celery52-core
          - py310-celery53
          - py311-celery53-core
          - py312-celery53-core
          - py310-celery54-core
          - py311-celery54-core
          - py312-celery54
          - py310-celery55-core
          - py311-celery55-core
          - py312-celery55-core
          - py313-celery55
          - py310-celery56-core
          - py311-celery56-core
          - py312-celery56-core
          - py313-celery56-core
          - py314-celery56
          - py310-celery57-core
          - py311-celery57
          - py311-celery57-core-slow
          - py311-celery57-faults
          - py312-celery57-core
          - py312-celery57-core-valkey-rabbitmq310
          - py312-celery57-support
          - py313-celery57-core
          - py314-celery57-core
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0  # a test runs the released version beside this one
      - uses: mamba-org/setup-micromamba@v2
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: t/run -e "${{ matrix.env }}"

  celery-development:
    if: github.event_name == 'schedule'
    runs-on: ubuntu-latest
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0  # a test runs the released version beside this one
      - uses: mamba-org/setup-micromamba@v2
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: t/run -e celerydev
