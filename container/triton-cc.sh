#!/bin/sh
# Triton's CC in an image without a compiler: `triton-cc.sh SOURCE ... -o MODULE ...` copies the module that was
# compiled from that very source when the image was built. From 3.7 on, Triton needs no other for NVIDIA GPUs.
set -eu

prebuilt=$(dirname "$0")/../triton/$(sha256sum < "$1" | cut -d ' ' -f 1).so
if [ ! -f "$prebuilt" ]; then
    echo "error: Triton wants to compile $(basename "$1"), and this image has no C compiler;" \
        "build it with Triton 3.7 or later, or add gcc and libpython3-dev (see docs/container.md)" >&2
    exit 1
fi
while [ "$1" != -o ]; do shift; done
exec cp "$prebuilt" "$2"
