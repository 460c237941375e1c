#!/bin/sh
# The image's `xferbench`: [--build-mode MODE] [xferbench arguments]. Without a command it runs the sweep.
set -eu

root=$(dirname "$(dirname "$0")")

choose_core() {
    mode=$(printf %s "$1" | tr '[:upper:]' '[:lower:]')
    case $mode in
        release | debugoptimized | debug) export XFERBENCH_CORE_LIBRARY="$root/cores/$mode/libxferbench.so" ;;
        *) printf "error: --build-mode is '%s'; use release, debugoptimized or debug\n" "$1" >&2; exit 2 ;;
    esac
}

# Takes --build-mode out, wherever it stands; the other arguments go round to the back.
left=$#
while [ "$left" -gt 0 ]; do
    argument=$1
    shift
    left=$((left - 1))
    case $argument in
        --build[-_]mode=*) choose_core "${argument#*=}" ;;
        --build[-_]mode)
            [ "$left" -gt 0 ] || choose_core ""
            choose_core "$1"
            shift
            left=$((left - 1))
            ;;
        *) set -- "$@" "$argument" ;;
    esac
done

case ${1-} in
    -h | --help) printf 'In this image, --build-mode release|debugoptimized|debug picks the core for one run.\n\n' ;;
    --version) ;;
    "" | -*) set -- run "$@" ;;
esac

if [ -z "${CC-}" ] && ! command -v gcc >/dev/null && ! command -v clang >/dev/null; then
    export CC="$root/libexec/triton-cc.sh"
fi
exec "$root/venv/bin/xferbench" "$@"
