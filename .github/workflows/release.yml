# Builds and tests the npm package for each platform. It publishes nothing.
name: release
on:
  push:
    tags: ["v*"]
  workflow_dispatch:
permissions:
  contents: read
env:
  RUSTUP_TOOLCHAIN: "1.100"
  # Node.js 26 requires the same version.
  GLIBC_VERSION: "2.28"
  # The executables must not depend on the Visual C++ redistributable.
  CARGO_TARGET_X86_64_PC_WINDOWS_MSVC_RUSTFLAGS: -C target-feature=+crt-static
jobs:
  package:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-26.04, ubuntu-26.04-arm, macos-26-intel, macos-26, windows-2025]
    runs-on: ${{ matrix.runner }}
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-node@v7
        with:
          node-version: 26
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - run: cargo test --locked
      # Zig links against an old glibc. A static musl build would have a much slower allocator.
      - name: Build the package for any glibc from GLIBC_VERSION
        if: runner.os == 'Linux'
        run: |
          python3 -m venv "$RUNNER_TEMP/zig"
          export PATH="$RUNNER_TEMP/zig/bin:$PATH"
          pip install cargo-zigbuild==0.24.0 ziglang==0.17.0
          target=$(rustc --print host-tuple)
          cargo zigbuild --release --locked --target "$target.$GLIBC_VERSION"
          node .ci/pack-npm.js packages "target/$target/release"
      - name: Build the package
        if: runner.os != 'Linux'
        run: node .ci/pack-npm.js packages
      - name: Hide a turn with the installed commands
        run: |
          npm install --global ./packages/*.tgz
          cp -r tests/sample "$RUNNER_TEMP/home"
          cd "$RUNNER_TEMP"
          dsh-tombstone --home home 3f59 --turn 3
          dsh-turns --home home 3f59 | grep '"hidden"'
      - name: Find the installed manual
        if: runner.os != 'Windows'
        run: dsh-setup man && man -w dsh-erase
      - uses: actions/upload-artifact@v7
        with:
          name: npm-${{ matrix.runner }}
          path: packages
