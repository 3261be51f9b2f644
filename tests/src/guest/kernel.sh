#!/bin/bash
# Usage: kernel.sh DIRECTORY MODULE...
# Unpacks Debian's kernel into DIRECTORY, with the modules numbered in the order they load.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin
target=$1
shift
mkdir -p "${target%/*}"
staging=$(mktemp -d "$target.XXXXXX")
trap 'rm -rf "$staging"' EXIT
cd "$staging"

package=$(apt-cache depends linux-image-amd64 | awk '/Depends: linux-image-/ && !n++ { print $2 }')
version=${package#linux-image-}
apt-get -qq download "${package:?apt does not know linux-image-amd64: run apt-get update}"
dpkg-deb --fsys-tarfile ./*.deb |
    tar -x --exclude='*/drivers/gpu' --exclude='*/drivers/media' --exclude='*/drivers/scsi' \
        --exclude='*/net/wireless' --exclude='*/net/ethernet' --exclude='*/sound'
[[ -d lib ]] || ln -s usr/lib lib
depmod -b . "$version"
mkdir -p out/modules
cp "boot/vmlinuz-$version" out/vmlinuz
modprobe -C /dev/null -d "$PWD" -S "$version" --show-depends -a "$@" |
    awk '/^insmod/ && !seen[$2]++ { print 100 + n++, $2 }' |
    while read -r order file; do cp "$file" "out/modules/$order-${file##*/}"; done
# Another process may have finished first.
mv -T out "$target" 2>/dev/null || [[ -d $target ]]
