#!/bin/sh
# pip-install.sh ARGUMENT...: from the mounted wheels alone if WHEELHOUSE is set, else from the index.
set -eu

exec pip install --no-cache-dir --disable-pip-version-check --progress-bar off \
    ${WHEELHOUSE:+--no-index --find-links /mnt/wheels} "$@"
