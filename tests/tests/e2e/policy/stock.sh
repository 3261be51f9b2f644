#!/bin/bash
# Usage: stock.sh ufw|firewalld|docker PORT
# Has Debian's package set this network namespace's firewall up as it would a host's, with PORT open.
#
# The packages are only unpacked, and laid over /usr and /etc for this script: installing them would
# change the machine's own firewall at its next boot.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin
tool=$1 port=$2
case $tool in
    ufw) packages=(ufw) ;;
    firewalld) packages=(firewalld python3-firewall python3-nftables) ;;
    docker) packages=(docker.io containerd runc) ;;
esac
tree=${XDG_CACHE_HOME:-$HOME/.cache}/xlio-firewalls/$tool

if [[ ${3-} == unpack ]]; then
    [[ ! -d $tree ]] || exit 0
    mkdir -p "${tree%/*}"
    staging=$(mktemp -d "$tree.XXXXXX")
    trap 'rm -rf "$staging"' EXIT
    cd "$staging"
    apt-get -qq download "${packages[@]}"
    for package in ./*.deb; do dpkg-deb -x "$package" tree; done
    mkdir -p tree/etc
    [[ ! -d tree/lib ]] || cp -a tree/lib tree/usr/
    mv -T tree "$tree"
    exit 0
fi

# The caller has given us mount and PID namespaces, so nothing but the rules outlives this script.
mount -t tmpfs tmpfs /run
mount -t tmpfs tmpfs /var/lib
mount -t tmpfs tmpfs /var/log
for directory in usr etc; do
    mkdir -p /run/{upper,work}/$directory
    mount -t overlay overlay /$directory \
        -o "lowerdir=$tree/$directory:/$directory,upperdir=/run/upper/$directory,workdir=/run/work/$directory"
done
# Only the network namespace's own settings may change.
mount --bind /proc/sys /proc/sys
mount --bind /proc/sys/net /proc/sys/net
mount -o remount,bind,ro /proc/sys

await() {
    for _ in $(seq 600); do "$@" >/dev/null 2>&1 && return; sleep 0.1; done
    "$@"
}

case $tool in
    ufw)
        cp /usr/share/ufw/iptables/*.rules /usr/share/ufw/ufw.conf /etc/ufw
        ufw allow "$port"
        ufw --force enable
        ;;
    firewalld)
        mkdir -p /run/dbus
        printf '%s' '<busconfig><listen>unix:path=/run/dbus/system_bus_socket</listen><policy context="default">
            <allow own="*"/><allow send_destination="*"/><allow receive_sender="*"/></policy></busconfig>' >/run/bus.conf
        dbus-daemon --config-file /run/bus.conf --fork
        firewalld --nofork --nopid &
        await firewall-cmd --state
        firewall-cmd --add-port "$port/tcp" --add-port "$port/udp"
        ;;
    docker)
        dockerd --storage-driver vfs --exec-opt native.cgroupdriver=cgroupfs --oom-score-adjust 0 &
        await env -u DOCKER_HOST docker -H unix:///run/docker.sock network inspect bridge
        ;;
esac
