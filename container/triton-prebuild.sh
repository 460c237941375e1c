#!/bin/sh
# triton-prebuild.sh SOURCES FOLDER: compiles the C module that Triton would compile on first use. See triton-cc.sh.
set -eu

nvidia=$1
folder=$2
[ -f "$nvidia/driver.c" ] || exit 0

# The driver arrives only at run time. Linking against an empty library of its name records the need for it.
stub=$(mktemp -d)
gcc -shared -x c /dev/null -Wl,-soname,libcuda.so.1 -o "$stub/libcuda.so.1"
mkdir -p "$folder"
gcc "$nvidia/driver.c" -O3 -shared -fPIC -Wno-psabi -Wl,--no-as-needed "$stub/libcuda.so.1" \
    -I "$nvidia/include" -I "$(python -c 'import sysconfig; print(sysconfig.get_config_var("INCLUDEPY"))')" \
    -o "$folder/$(sha256sum < "$nvidia/driver.c" | cut -d ' ' -f 1).so"
