#!/busybox sh
# The guest's first process: lays guest memory over the host's files, starts Soft-RoCE if that is
# its purpose, and then runs each job whose name arrives on the second serial port.
set -e
trap '/busybox poweroff -f' EXIT
/busybox mkdir -p /bin /dev /proc /host /memory /root /jobs
/busybox --install -s /bin
export PATH=/bin
mount -t proc proc /proc
mount -t devtmpfs dev /dev
for module in /modules/*; do insmod "$module"; done

share=trans=virtio,version=9p2000.L,msize=512000
mount -t 9p -o "$share,ro,cache=loose" host /host
mount -t 9p -o "$share" jobs /jobs
mount -t tmpfs memory /memory
mkdir /memory/upper /memory/work /dev/shm /dev/pts
mount -t overlay -o lowerdir=/host,upperdir=/memory/upper,workdir=/memory/work root /root
mount -t sysfs sys /root/sys
mount -t devtmpfs dev /root/dev
mount -t tmpfs shm /root/dev/shm
mount -t devpts pts /root/dev/pts
ln -s /proc/self/fd /dev/fd

hostname localhost
ip link set lo up
# The kernel passes this on from its command line.
if [ "$machine" = roce ]; then
    ip addr add 198.19.0.1/24 dev dummy0
    ip link set dummy0 up
    PATH=/usr/bin:/usr/sbin:/bin:/sbin chroot /root rdma link add rxe0 type rxe netdev dummy0
    until grep -qs ffff:c613:0001 /root/sys/class/infiniband/rxe0/ports/1/gids/1; do sleep 0.1; done
fi
ulimit -l unlimited

# The PID namespace ends whatever a job leaves behind. Programs may change their mounts'
# propagation only if their root is a mount's, which chroot into the overlay gives them.
run() {
    status=0
    cp "/jobs/$1/script" "/root/dev/shm/.$1"
    unshare -fpm chroot /root /bin/sh "/dev/shm/.$1" </dev/null >"/jobs/$1/stdout" 2>"/jobs/$1/stderr" || status=$?
    echo $status >"/jobs/$1/ending"
    mv "/jobs/$1/ending" "/jobs/$1/status"
}
exec </dev/ttyS1
stty -echo
touch /jobs/ready
while read -r job; do run "$job" & done
