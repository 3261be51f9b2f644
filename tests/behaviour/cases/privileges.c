/* Dropping privileges, and changing namespaces. */
#include "case.h"
#include <grp.h>
#include <linux/capability.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <stddef.h>
#include <sys/prctl.h>

enum { NOBODY = 65534 };

/* On one host both sides do this, since only one user's processes share memory. */
static void become_nobody(void) {
    SHOW(setgroups(0, NULL)), SHOW(setgid(NOBODY)), SHOW(setuid(NOBODY));
    /* Lets the case read its own entries in /proc. */
    prctl(PR_SET_DUMPABLE, 1);
}

static void round_trip(int fd) {
    prove(fd);
    deliver(fd, "unread");
    SELF hand_back(fd), READ(read(fd, buffer, 60));
    prove(fd);
}

CASE(setuid_before_the_first_socket, RETURNS | ALONE | SETUID | LATE) {
    TURN (subject || loopback) become_nobody();
    round_trip(stream());
    round_trip(datagrams(family, true));
}

CASE(setuid_after_the_first_socket, RETURNS | ALONE | SETUID | LATE | LEAVES_LOCAL) {
    int tcp = stream(), udp = datagrams(family, true);
    TURN (subject || loopback) become_nobody();
    round_trip(tcp), round_trip(udp), round_trip(stream());
}

CASE(unprivileged_worker, RETURNS | ALONE | SETUID) {
    address server = of_side(true, family, fresh_port());
    int fd = subject ? bound(SOCK_STREAM, server) : socket(family, SOCK_STREAM, 0);
    SELF {
        OK(listen(fd, 1));
        pid_t worker = fork();
        if (worker) exit(reap(worker) != 0);
        become_nobody();
    }
    PEER {
        if (loopback) become_nobody(), close(fd), fd = socket(family, SOCK_STREAM, 0);
        OK(connect(fd, NAME(server)));
    }
    SELF fd = OK(accept(fd, NULL, NULL));
    round_trip(fd);
    long total = swap(subject ? fill(fd) : 0);
    part();
    if (subject) exit(0);
    SHOW(get_pattern(fd, 0, total + 1) == total);
}

CASE(unprivileged_and_killed, STAYS | ALONE | SETUID) {
    TURN (subject || loopback) become_nobody();
    int fd = stream();
    long total = swap(subject ? fill(fd) : 0);
    part();
    if (subject) raise(SIGKILL);
    SHOW(get_pattern(fd, 0, total + 1) == total), SHOW(read(fd, buffer, 1));
}

CASE(capabilities_dropped, RETURNS | ALONE) {
    int fd = stream();
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct none[2] = {0};
    deliver(fd, "unread");
    SELF SHOW(syscall(SYS_capset, &header, none)), READ(read(fd, buffer, 60));
    exchange(fd, 10);
    SELF hand_back(fd);
    exchange(fd, 10);
}

CASE(new_user_namespace, RETURNS | ALONE) {
    int fd = stream();
    deliver(fd, "unread");
    SELF SHOW(unshare(CLONE_NEWUSER)), READ(read(fd, buffer, 60));
    exchange(fd, 10);
}

CASE(network_namespace_and_back, RETURNS | ALONE) {
    int fd = stream(), home = OK(open("/proc/self/ns/net", O_RDONLY));
    deliver(fd, "unread");
    SELF {
        SHOW(unshare(CLONE_NEWNET));
        READ(read(fd, buffer, 60));
        SHOW(if_nametoindex("veth0"));
    }
    exchange(fd, 10);
    SELF SHOW(setns(home, CLONE_NEWNET));
    exchange(fd, 10);
    stream();
}

/* The keeper reads the policy. A same-host connection has none, and so stays on the kernel. */
CASE(new_root_directory, RETURNS | ALONE | VETH) {
    SELF SHOW(chroot("."));
    address server = of_side(true, family, fresh_port());
    int fd = connection(server, server, subject);
    exchange(fd, 10);
    deliver(fd, "unread");
    SELF hand_back(fd), READ(read(fd, buffer, 60));
    exchange(fd, 10);
}

CASE(seccomp_filter, RETURNS | ALONE) {
    struct sock_filter no_new_sockets[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_socket, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog program = {COUNT(no_new_sockets), no_new_sockets};
    int fd = stream();
    deliver(fd, "unread");
    SELF SHOW(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program)), READ(read(fd, buffer, 60));
    exchange(fd, 10);
}
