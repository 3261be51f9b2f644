#!/bin/bash
# Usage: cables.sh QEMU ARGUMENT...
# Makes the taps that the arguments name, joins each `tapNa` to its `tapNb`, and runs QEMU.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin
for cable in $(grep -oP 'ifname=tap\K\d+(?=a)' <<<"$*"); do
    ip link add "cable$cable" type bridge mcast_snooping 0
    for tap in "tap$cable"{a,b}; do
        ip tuntap add "$tap" mode tap multi_queue vnet_hdr
        ip link set "$tap" addrgenmode none
        ip link set "$tap" mtu 9100 master "cable$cable" up
    done
    ip link set "cable$cable" addrgenmode none
    ip link set "cable$cable" up
done
exec "$@"
