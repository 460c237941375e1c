#!/usr/bin/env bash
# Installs what the benchmarks compare against: iperf3 and fio from the system, UCX from conda-forge.
set -euo pipefail
cd "$(dirname "$0")/.."

tests/install-programs.sh iperf3 fio
if [ ! -x build/benchmarks/ucx/bin/ucx_perftest ]; then
    command -v micromamba >/dev/null || { echo "error: install micromamba first; UCX comes from conda-forge" >&2; exit 1; }
    micromamba create --yes --quiet --prefix "$PWD/build/benchmarks/ucx" --channel conda-forge ucx
fi
