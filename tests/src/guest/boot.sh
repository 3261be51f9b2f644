#!/bin/bash
# Usage: boot.sh DIRECTORY KERNEL MODULE...
# Runs the guest until this script's input ends, which the death of its parent also brings about.
set -euo pipefail
trap '' INT HUP
dir=$1 kernel=$2
shift 2
cd "$dir"
qemu=
finish() {
    [[ -z $qemu ]] || kill "$qemu" 2>/dev/null || true
    touch jobs/stopped
    # Whoever waits for the guest reads the logs first.
    read -r _ || true
    wait
    rm -rf -- "$dir"
}
trap finish EXIT

[[ -d $kernel ]] || bash kernel.sh "$kernel" "$@"
mkdir initrd
cp -r "$kernel/modules" "$(command -v busybox)" initrd
install -m 755 init.sh initrd/init
(cd initrd && find . | busybox cpio -o -H newc) >initrd.cpio
mkfifo requests.in requests.out

# Software emulation works everywhere, and the guest has no network device.
qemu-system-x86_64 -accel tcg -cpu max -smp 2 -m 2048 -nodefaults -nic none -display none -no-reboot \
    -kernel "$kernel/vmlinuz" -initrd initrd.cpio -serial file:console -serial pipe:requests \
    -append 'console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests' \
    -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap \
    -virtfs local,path=jobs,mount_tag=jobs,security_model=none </dev/null &
qemu=$!
# A status above 128 is the time limit; any other is a line or the end of the input.
while kill -0 "$qemu" 2>/dev/null; do
    read -r -t 1 _ || (($? > 128)) || break
done
