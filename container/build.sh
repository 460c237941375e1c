#!/usr/bin/env bash
# Builds the image with docker or podman. See docs/container.md.
set -euo pipefail

root=$(cd "$(dirname "$(readlink -f "$0")")/.." && pwd)
default_base=$(sed -n 's/^ARG BASE_IMAGE=//p' "$root/container/Dockerfile")

usage() {
    cat <<EOF
Usage: container/build.sh [OPTIONS] [-- ARGUMENTS FOR THE ENGINE'S BUILD]

  --build-type MODE     release (default), debugoptimized or debug.
  --slim                Leave out torch and the other heavy packages. Tags end in -slim.
  --base-image IMAGE    Debian 12, Ubuntu 24.04 or later. Default: $default_base.
  --base-image-tag TAG  The base image's tag.
  --tag NAME:TAG        Default: xferbench:VERSION-MODE, and xferbench:MODE beside it.
  --arch ARCH           x86_64 or aarch64. Default: this machine's.
  --no-cache            Build every layer anew.
  --torch SPEC          Such as torch==2.13.0. Default: the newest, which on PyPI is a CUDA build.
  --torch-index URL     Take torch from this package index.
  --rocm VERSION        For AMD GPUs, with torch's build for this ROCm, such as 7.1. Tags end in -rocm.
  --with SPEC           Also install this Python package, such as nixl-cu13. May be repeated.
  --wheelhouse DIR      Install Python packages from this folder alone.
  --engine ENGINE       docker or podman. Default: the first of them that works.
  --dry-run             Print the engine's command and stop.
  -h, --help            Show this message.
EOF
}

refuse() {
    printf 'error: %s\n' "$*" >&2
    exit 2
}

mode=release base='' base_tag='' tag='' arch='' torch='' torch_index='' rocm='' wheelhouse='' engine='' dry_run='' slim=''
with=() options=()

parse_arguments() {
    while (($#)); do
        local given=$1 name=${1%%=*} value
        name=${name//_/-}
        shift
        case $name in
            --) break ;;
            -h | --help) usage; exit ;;
            --no-cache | --dry-run | --slim)
                [[ $given != *=* ]] || refuse "$name takes no value"
                case $name in
                    --no-cache) options+=(--no-cache) ;;
                    --dry-run) dry_run=yes ;;
                    --slim) slim=yes ;;
                esac
                continue
                ;;
            --build-type | --base-image | --base-image-tag | --tag | --arch | --torch | --torch-index | --with | \
                --rocm | --wheelhouse | --engine) ;;
            --nixl | --nixlbench | --ucx) refuse "$name does not apply: NIXL and UCX come as a wheel; use --with nixl-cu13" ;;
            --python-versions | --apt-mirror) refuse "$name does not apply: the base image decides that; use --base-image" ;;
            *) refuse "unknown option '${given%%=*}'; see --help. Arguments for the engine go after --" ;;
        esac
        if [[ $given == *=* ]]; then
            value=${given#*=}
        else
            value=${1-}
            shift || true
        fi
        [[ -n $value && $value != -* ]] || refuse "$name needs a value"
        case $name in
            --build-type) mode=$(lower "$value") ;;
            --base-image) base=$value ;;
            --base-image-tag) base_tag=$value ;;
            --tag) tag=$value ;;
            --arch) arch=$(lower "$value") ;;
            --torch) torch=$value ;;
            --torch-index) torch_index=$value ;;
            --rocm) rocm=$value ;;
            --with) with+=("${value// /}") ;;
            --wheelhouse) wheelhouse=$value ;;
            --engine) engine=$(lower "$value") ;;
        esac
    done
    for_engine=("$@")
}

lower() {
    printf %s "$1" | tr '[:upper:]' '[:lower:]'
}

add_build_argument() {
    [[ -z $2 ]] || options+=(--build-arg "$1=$2")
}

add_mode() {
    [[ $mode =~ ^(release|debugoptimized|debug)$ ]] || refuse "--build-type is '$mode'; use release, debugoptimized or debug"
    # The engine would obey it, and put a debug build under a release tag.
    [[ " ${for_engine[*]-}" != *[\ =]BUILD_TYPE* ]] || refuse "give the mode with --build-type, so that the tag shows it"
    add_build_argument BUILD_TYPE "$mode"
}

add_base() {
    if [[ -n $base_tag ]]; then
        [[ ${base##*/} != *[:@]* ]] || refuse "--base-image $base already has a tag; leave out --base-image-tag"
        base=${base:-${default_base%:*}}:$base_tag
    fi
    add_build_argument BASE_IMAGE "${base:=$default_base}"
}

add_platform() {
    case $arch in
        "") ;;
        x86_64 | amd64) options+=(--platform linux/amd64) ;;
        aarch64 | arm64) options+=(--platform linux/arm64) ;;
        *) refuse "--arch is '$arch'; use x86_64 or aarch64" ;;
    esac
}

add_rocm() {
    [[ -n $rocm ]] || return 0
    [[ $rocm =~ ^[0-9]+(\.[0-9]+){1,2}$ ]] || refuse "--rocm is '$rocm'; give a version, such as 7.1"
    [[ ! $arch =~ ^(aarch64|arm64)$ ]] || refuse "torch has no ROCm build for $arch"
    [[ -n $wheelhouse ]] || torch_index=${torch_index:-https://download.pytorch.org/whl/rocm$rocm}
    add_build_argument ROCM "$rocm"
}

add_packages() {
    [[ -z $slim || -z $torch$torch_index$rocm ]] || refuse "--slim has no torch; leave out --torch, --torch-index and --rocm"
    add_build_argument SLIM "$slim"
    [[ $torch != [0-9]*.* || $torch == */* ]] || torch=torch==$torch
    if [[ "$torch $torch_index ${with[*]-}" =~ ://[^/\ ]*@ ]]; then
        refuse "an address with a password would stay in the image's history; download the wheels and use --wheelhouse"
    fi
    add_build_argument TORCH "$torch"
    add_build_argument TORCH_INDEX "$torch_index"
    add_build_argument WITH "${with[*]-}"
    [[ -n $wheelhouse ]] || return 0
    [[ -z $torch_index ]] || refuse "--wheelhouse uses no index; leave out --torch-index"
    [[ -d $wheelhouse ]] || refuse "--wheelhouse $wheelhouse is not a folder"
    wheelhouse=$(CDPATH='' cd "$wheelhouse" && pwd)
    local wheels=("$wheelhouse"/*.whl)
    [[ -f ${wheels[0]} ]] || refuse "--wheelhouse $wheelhouse holds no .whl file; docs/container.md says how to fill it"
    options+=(--build-context "wheels=$wheelhouse")
    add_build_argument WHEELHOUSE "$(cd "$wheelhouse" && cksum ./*.whl | cksum | cut -d ' ' -f 1)"
}

add_identity() {
    local version variant=$mode${rocm:+-rocm}${slim:+-slim} commit=${XFERBENCH_COMMIT-}
    version=$(sed -n 's/^version = "\(.*\)"/\1/p' "$root/pyproject.toml")
    if [[ -z $commit && -e $root/.git ]] && commit=$(git -C "$root" rev-parse --short=12 HEAD 2>/dev/null); then
        [[ -z $(git -C "$root" status --porcelain -- xferbench backends container pyproject.toml) ]] || commit+=-dirty
    fi
    add_build_argument VERSION "$version"
    add_build_argument COMMIT "$commit"
    if [[ -z $tag ]]; then
        tag=xferbench:${version//+/-}-$variant
        options+=(--tag "xferbench:$variant")
    fi
    options+=(--tag "$tag")
}

# A docker client often stands without an engine behind it, so ask rather than look.
choose_engine() {
    [[ $engine =~ ^(docker|podman)?$ ]] || refuse "--engine is '$engine'; use docker or podman"
    [[ -z $engine || -z $dry_run ]] || return 0
    local candidate answer reasons='' limit=()
    if command -v timeout >/dev/null; then limit=(timeout 30); fi
    for candidate in ${engine:-docker podman}; do
        if ! command -v "$candidate" >/dev/null; then
            answer="not installed"
        elif answer=$(${limit[@]+"${limit[@]}"} "$candidate" info 2>&1 >/dev/null); then
            engine=$candidate
            return
        fi
        answer=${answer%%$'\n'*}
        reasons+=$'\n'"  $candidate: ${answer:-no answer}"
    done
    if [[ -z $dry_run ]]; then
        printf 'error: no container engine works here%s\n' "$reasons" >&2
        exit 1
    fi
    engine=docker
}

parse_arguments "$@"
add_mode
add_base
add_platform
add_rocm
add_packages
add_identity
choose_engine

command=("$engine" build --file "$root/container/Dockerfile" "${options[@]}" ${for_engine[@]+"${for_engine[@]}"} "$root")
if [[ -n $dry_run ]]; then
    line=$(printf '%q ' "${command[@]}")
    echo "${line% }"
    exit
fi
echo "Building $tag ($mode) on $base with $engine" >&2
[[ $mode == release ]] || echo "warning: a $mode image is for debugging; measure with a release build" >&2
# Docker before 23 needs to be told to use BuildKit, which mounts the wheels.
DOCKER_BUILDKIT=1 exec "${command[@]}"
