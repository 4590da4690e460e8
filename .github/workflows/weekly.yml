name: weekly

on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test-full:
    runs-on: ubuntu-latest
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      - run: make test-full

  # Users install without constraints.txt, so a dependency's new release reaches them first.
  newest-dependencies:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      - run: pip install ".[dask,gtl]"
      - run: pip install --ignore-requires-python "dowhy==0.14.*"
      - working-directory: ${{ runner.temp }}
        run: |
          python -m jaxft.finetune --generator mixed+scm+teacher --steps 10
          python -c "from jaxft.gtl import GTLClassifier"
