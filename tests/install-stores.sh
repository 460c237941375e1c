#!/usr/bin/env bash
# Installs the object stores that the system tests run, and the libraries that NIXL's OBJ plugin links to.
set -euo pipefail
cd "$(dirname "$0")/.."

stores=$PWD/build/stores
if [ ! -x "$stores/bin/minio" ]; then
    command -v micromamba >/dev/null || { echo "error: install micromamba first; MinIO comes from conda-forge" >&2; exit 1; }
    micromamba create --yes --quiet --no-deps --prefix "$stores" --channel conda-forge minio-server libcuobjclient libcufile
fi
if [ ! -x "$stores/node_modules/.bin/azurite-blob" ]; then
    command -v npm >/dev/null || tests/install-programs.sh npm
    npm install --silent --no-audit --no-fund --prefix "$stores" azurite
fi
