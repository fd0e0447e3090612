# Builds the portable binary and its wheel for each processor, and keeps them as the run's
# artifacts. It publishes nothing: no registry gets a package, and no release is made.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    strategy:
      fail-fast: false
      matrix:
        # Each processor has a runner of its own kind, so that the job can run what it has built.
        include:
          - { processor: x86_64, runner: ubuntu-24.04 }
          - { processor: aarch64, runner: ubuntu-24.04-arm }
    name: ${{ matrix.processor }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Install uv, and the Rust that Cargo.toml names
        run: |
          pipx install "$(grep '^uv==' .ci/requirements.txt)"
          version=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
          rustup toolchain install "$version" --profile minimal
          rustup default "$version"
      - name: Build the binary and the wheel
        run: .ci/wheel dist
      - name: Install them, and run the demo
        run: .ci/wheel-check dist
      - name: Write their checksums
        working-directory: dist
        run: sha256sum usher* >SHA256SUMS
      - uses: actions/upload-artifact@v4
        with:
          name: usher-linux-${{ matrix.processor }}
          path: dist/
          if-no-files-found: error
