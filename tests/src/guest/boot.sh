#!/bin/bash
# Usage: boot.sh DIRECTORY CACHE MACHINE
# Runs the guest until this script's input ends, which the death of its parent also brings about.
# DIRECTORY has the scripts, and the files `modules` and `devices`: one word a line, for modprobe
# and for QEMU. MACHINE is `roce` or `adapters`.
set -euo pipefail
trap '' INT HUP
dir=$1 cache=$2 machine=$3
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

[[ -d $cache ]] || bash download.sh "$cache" "$machine" "$(<modules)"
mkdir initrd
cp -r "$cache/modules" "$(command -v busybox)" initrd
install -m 755 init.sh initrd/init
(cd initrd && find . | busybox cpio -o -H newc) >initrd.cpio
mkfifo requests.in requests.out

emulator=(qemu-system-x86_64)
if [[ -d $cache/qemu ]]; then
    # QEMU finds its modules and its own data beside itself.
    emulator=("$cache/qemu/usr/bin/qemu-system-x86_64" -L "$cache/qemu/usr/share/seabios")
fi
mapfile -t devices <devices
# The taps that join its adapters exist only in this namespace, which has nothing else.
isolate=() cpu=max tuning=quiet
if [[ $machine == adapters ]]; then
    isolate=(unshare --net)
    ((EUID == 0)) || isolate+=(--map-root-user)
    isolate+=(bash cables.sh)
    # These are slow to emulate: five levels of page tables, string instructions, clearing every page,
    # and the clocks that replace the TSC when a busy host makes it look unsteady.
    cpu+=,la57=off,erms=off,fsrm=off
    # Level 5 has the kernel's warnings.
    tuning='init_on_alloc=0 tsc=reliable norandmaps loglevel=5'
fi
# Software emulation works everywhere, and the guest has no network path to the host.
start() {
    : >console
    "${isolate[@]}" "${emulator[@]}" -accel tcg -cpu "$cpu" -smp 2 -m 2048 -nodefaults -nic none -display none -no-reboot \
        -kernel "$cache/vmlinuz" -initrd initrd.cpio -serial file:console -serial pipe:requests \
        -append "console=ttyS0 panic=-1 mitigations=off cryptomgr.notests $tuning machine=$machine" \
        -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap \
        -virtfs local,path=jobs,mount_tag=jobs,security_model=none "${devices[@]}" </dev/null &
    qemu=$! SECONDS=0
}
is_running() { kill -0 "$qemu" 2>/dev/null; }
# On a very busy host two things go wrong while Linux boots. An emulated CPU can lose its timer and
# never wake again. And QEMU can abort in `iotlb_to_section`, when one CPU moves a PCI device's memory
# under the other. Nothing has run by then, so it boots again.
has_failed_to_boot() {
    [[ ! -e jobs/ready ]] && { ! is_running || ((SECONDS > 150)) || grep -q 'rcu.*detected stalls' console; }
}
start
boots=1
while :; do
    # A status above 128 is the time limit; any other is a line or the end of the input.
    read -r -t 1 _ || (($? > 128)) || break
    if ((boots < 4)) && has_failed_to_boot; then
        kill "$qemu" 2>/dev/null && wait "$qemu" || true
        start
        boots=$((boots + 1))
    elif ! is_running && { [[ -e jobs/ready ]] || ((boots == 4)); }; then
        break
    fi
done
