#!/bin/bash
# Usage: download.sh DIRECTORY MACHINE MODULES
# Unpacks a Debian kernel into DIRECTORY, with the modules numbered in the order they load, and for
# the machine with adapters a newer QEMU if need be. It installs nothing.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin
target=$1 machine=$2
read -r -d '' -a modules <<<"$3" || true
mkdir -p "${target%/*}"
staging=$(mktemp -d "$target.XXXXXX")
trap 'rm -rf "$staging"' EXIT
cd "$staging"
mkdir -p out/modules

# Has the calls below use one suite of the machine's own Debian mirror, with lists of their own.
apt=()
use_suite() {
    local mirror lists=$staging/$1
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Label: Debian' | sed -n 1p)
    mkdir -p "$lists/partial" none
    echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] ${mirror:?run apt-get update} $1 main" >"$1.list"
    apt=(-o "Dir::Etc::SourceList=$staging/$1.list" -o "Dir::Etc::SourceParts=$staging/none"
        -o "Dir::State::Lists=$lists" -o "Dir::Cache=$lists" -o Dir::State::status=/dev/null)
    apt-get "${apt[@]}" -qq update
}

if [[ $machine == adapters ]]; then
    # QEMU has had igb since 8.0, and its RSS since 8.1.
    if dpkg --compare-versions "$(qemu-system-x86_64 --version | awk 'NR == 1 { print $4 }')" lt 8.1; then
        use_suite "$(. /etc/os-release && echo "$VERSION_CODENAME")-backports"
        apt-get "${apt[@]}" -qq download qemu-system-{x86,common,data} seabios
        for package in ./*.deb; do dpkg-deb -x "$package" out/qemu && rm "$package"; done
    fi
    # igb has had zero-copy since Linux 6.14.
    use_suite trixie-backports
fi

dependencies() { apt-cache "${apt[@]}" depends "$1" | awk -v kinds="Depends: linux-($2)-[0-9]" '$0 ~ kinds { print $2 }'; }
image=$(dependencies linux-image-amd64 image | sed -n 1p)
version=${image#linux-image-}
# Newer kernels come in several packages.
mapfile -t parts < <(dependencies "${image:?apt does not know linux-image-amd64: run apt-get update}" 'base|binary|modules')
apt-get "${apt[@]}" -qq download "$image" "${parts[@]}"
for package in ./*.deb; do
    dpkg-deb --fsys-tarfile "$package" |
        tar -x --exclude='*/drivers/gpu' --exclude='*/drivers/media' --exclude='*/drivers/scsi' \
            --exclude='*/net/wireless' --exclude='*/sound'
done
[[ -d lib ]] || ln -s usr/lib lib
depmod -b . "$version"
cp "$(find . -type f -name 'vmlinuz*' | sed -n 1p)" out/vmlinuz
modprobe -C /dev/null -d "$PWD" -S "$version" --show-depends -a "${modules[@]}" |
    awk '/^insmod/ && !seen[$2]++ { print 100 + n++, $2 }' |
    while read -r order file; do xz -dcf "$file" >"out/modules/$order-$(basename "$file" .xz)"; done
# Another process may have finished first.
mv -T out "$target" 2>/dev/null || [[ -d $target ]]
