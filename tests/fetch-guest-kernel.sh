#!/usr/bin/env bash
# Usage: fetch-guest-kernel.sh FOLDER
# Leaves Debian's kernel there for the RDMA tests' guest, with the modules that it needs, numbered in loading order.
# The package is unpacked, not installed. Where it cannot be had, those tests skip, or fail under CI.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

folder=$(realpath --canonicalize-missing "$1")
[ -e "$folder/vmlinuz" ] && exit 0
package() {
    apt-cache depends linux-image-amd64 2>/dev/null | grep -om1 'linux-image-6\.1\..*'
}
if ! package >/dev/null && [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
    apt-get update -qq
fi
if ! name=$(package); then
    echo "the RDMA tests' guest needs Linux 6.1 from Debian 12's package sources" >&2
    exit 0
fi

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
chmod 777 .  # apt downloads as a user of its own
apt-get download -qq "$name" || { apt-get update -qq && name=$(package) && apt-get download -qq "$name"; }
dpkg-deb --extract ./*.deb .
version=${name#linux-image-}
depmod --basedir . "$version"
mkdir -p "$folder/modules"
number=10
modprobe --dirname . --set-version "$version" --show-depends --all \
    virtio_pci 9pnet_virtio 9p crc32_generic rdma_rxe e1000 dummy sch_netem |
    awk '$1 == "insmod" && !seen[$2]++ { print $2 }' |
    while read -r module; do
        cp "$module" "$folder/modules/$((number++))-${module##*/}"
    done
cp "boot/vmlinuz-$version" "$folder/vmlinuz"
