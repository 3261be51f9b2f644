/* The network changes under a running program. veth0 is 198.18.0.0/24 and fd00::/64, veth1 is
 * 198.18.1.0/24 and fd00:1::/64, and the subject is host 1 on both. */
#include "case.h"

/* One socket of each kind in each family. */
struct sockets {
    int fds[4];
};
#define EACH_SOCKET(fd, s) for (int i_ = 0, fd; i_ < 4 && (fd = (s).fds[i_], true); i_++)

static struct sockets between(const char *own4, const char *own6, const char *peer4,
                              const char *peer6) {
    struct sockets s;
    for (int i = 0; i < 2; i++) {
        int port = fresh_port();
        address ends[] = {parse(i ? peer6 : peer4, port), parse(i ? own6 : own4, port)};
        if (i && IN6_IS_ADDR_LINKLOCAL(&ends[0].v6.sin6_addr))
            ends[0].v6.sin6_scope_id = ends[1].v6.sin6_scope_id = if_nametoindex("veth0");
        s.fds[i] = connection(ends[0], ends[0], !subject);
        s.fds[2 + i] = bound(SOCK_DGRAM, ends[subject]);
        OK(connect(s.fds[2 + i], NAME(ends[!subject])));
        meet();
    }
    EACH_SOCKET (fd, s) prove(fd);
    return s;
}

static struct sockets on_first_link(void) {
    return between("198.18.0.1", "fd00::1", "198.18.0.2", "fd00::2");
}

/* Addresses that the peer has on lo, behind a gateway. */
static struct sockets through_gateway(void) {
    PEER
        shell("ip address add 198.19.0.2/32 dev lo; ip address add fd00:9::2/128 dev lo nodad");
    SELF
        shell("ip route add 198.19.0.0/24 via 198.18.0.2; ip route add fd00:9::/64 via fd00::2");
    return between("198.18.0.1", "fd00::1", "198.19.0.2", "fd00:9::2");
}

static void loosen_path_filter(void) {
    shell("for file in /proc/sys/net/ipv4/conf/*/rp_filter; do echo 0 >$file; done");
    meet();
}

static long sent_on(const char *link) {
    char path[64], text[32] = "";
    sprintf(path, "/sys/class/net/%s/statistics/tx_bytes", link);
    int fd = OK(open(path, O_RDONLY));
    OK(read(fd, text, sizeof text - 1));
    close(fd);
    return atol(text);
}

/* One try at a round trip of `len` bytes. The library follows a change after a moment, and a
 * datagram may be lost until then. */
static bool answers(int fd, int len) {
    bool is_stream = get(fd, SOL_SOCKET, SO_TYPE) == SOCK_STREAM, heard = true;
    for (int sender = 1; sender >= 0; sender--) {
        if (subject == sender)
            pattern(buffer, 0, len), heard &= write(fd, buffer, len) == len;
        else if (is_stream)
            CHECK(get_pattern(fd, 0, len) == len);
        else
            heard &= poll(&(struct pollfd){fd, POLLIN}, 1, 50) == 1 &&
                     recv(fd, buffer, len, MSG_DONTWAIT) == len && is_pattern(buffer, 0, len);
    }
    return swap(heard) && heard;
}

/* Waits until a datagram that was sent last arrives, so that none of the tries is still to come. */
static void flush(int fd) {
    if (get(fd, SOL_SOCKET, SO_TYPE) == SOCK_STREAM) return;
    put(fd, "!");
    while (read(fd, buffer, sizeof buffer) != 1) {}
    meet();
}

static void recover(struct sockets s, int len) {
    EACH_SOCKET (fd, s) {
        renew_timeout();
        while (!answers(fd, len)) {}
        flush(fd);
    }
}

static void until_it_leaves_by(struct sockets s, const char *link) {
    EACH_SOCKET (fd, s) {
        renew_timeout();
        for (bool moved = false; !moved;) {
            long before = sent_on(link);
            moved = answers(fd, 1200) && (!subject || sent_on(link) - before >= 1200);
            moved &= swap(moved);
        }
        flush(fd);
    }
}

static void prove_all(struct sockets s) {
    EACH_SOCKET (fd, s) prove(fd);
}

/* Adoption backs off while it fails, so it may take many calls to be tried again. */
static void until_accelerated(struct sockets s) {
    EACH_SOCKET (fd, s) {
        for (bool done = false; !done;) {
            done = kernel_share(fd) == 0 || !getenv("LD_PRELOAD");
            done &= swap(done);
        }
    }
}

CASE(gateway, STAYS | VETH | ALONE) { recover(through_gateway(), 9000); }

CASE(link_local, RETURNS | VETH | ALONE) {
    shell("ip address add fe80::%d/64 dev veth0 nodad", subject ? 1 : 2);
    meet();
    struct sockets s = between("198.18.0.1", "fe80::1", "198.18.0.2", "fe80::2");
    address from;
    put(s.fds[3], "scoped");
    READ(recvfrom(s.fds[3], buffer, 60, 0, &from.any, &(socklen_t){sizeof from}));
    say("%s, scope is right: %d", ip_of(&from), from.v6.sin6_scope_id == if_nametoindex("veth0"));
    SELF hand_back(s.fds[1]);
    prove(s.fds[1]);
}

CASE(route_moves, RETURNS | TWO_LINKS) {
    loosen_path_filter();
    struct sockets s = through_gateway();
    SELF
        shell("ip route replace 198.19.0.0/24 via 198.18.1.2; ip route replace fd00:9::/64 via "
              "fd00:1::2");
    PEER
        shell("ip route add 198.18.0.1/32 via 198.18.1.1; ip route add fd00::1/128 via fd00:1::1");
    until_it_leaves_by(s, "veth1");
    recover(s, 20000);
}

CASE(policy_rule, RETURNS | TWO_LINKS) {
    loosen_path_filter();
    struct sockets s = through_gateway();
    SELF
        shell("ip route add 198.19.0.0/24 via 198.18.1.2 table 7; ip route add fd00:9::/64 via "
              "fd00:1::2 table 7;"
              "ip rule add from 198.18.0.1 to 198.19.0.2 table 7; ip -6 rule add from fd00::1 to "
              "fd00:9::2 table 7");
    PEER
        shell("ip route add 198.18.0.1/32 via 198.18.1.1; ip route add fd00::1/128 via fd00:1::1");
    until_it_leaves_by(s, "veth1");
    SELF shell("ip rule del table 7; ip -6 rule del table 7");
    PEER shell("ip route del 198.18.0.1/32; ip route del fd00::1/128");
    until_it_leaves_by(s, "veth0");
}

CASE(answers_come_another_way, STARTS | TWO_LINKS) {
    loosen_path_filter();
    struct sockets s = through_gateway();
    PEER
        shell("ip route add 198.18.0.1/32 via 198.18.1.1; ip route add fd00::1/128 via fd00:1::1");
    recover(s, 20000);
}

/* Nothing is lost on the way, so the peer has nothing to send again. */
CASE(answers_change_their_way_without_a_stall, RETURNS | TWO_LINKS | SETUID) {
    loosen_path_filter();
    struct sockets s = through_gateway();
    PEER {
        shell("ip route add 198.18.0.1/32 via 198.18.1.1 rto_min 60s");
        shell("ip route add fd00::1/128 via fd00:1::1 rto_min 60s");
    }
    for (int i = 0; i < 2; i++) exchange(s.fds[i], 100);
    for (int i = 0; i < 2; i++) {
        struct tcp_info info;
        OK(getsockopt(s.fds[i], IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info}));
        PEER SHOW(info.tcpi_total_retrans);
    }
}

CASE(route_withdrawn, STARTS | VETH | ALONE) {
    struct sockets s = through_gateway();
    SELF {
        shell("ip route del 198.19.0.0/24; ip route del fd00:9::/64");
        for (int i = 2; i < 4; i++) {
            while (write(s.fds[i], "??", 2) == 2) usleep(5000);
            say("%s", strerrorname_np(errno));
        }
        shell("ip route add 198.19.0.0/24 via 198.18.0.2; ip route add fd00:9::/64 via fd00::2");
    }
    recover(s, 1000);
    until_accelerated(s);
}

CASE(address_added, STAYS | VETH | ALONE) {
    int fd = datagrams(AF_INET, false);
    SELF
        shell("ip address add 198.18.0.7/24 dev veth0; ip address add fd00::7/64 dev veth0 nodad"),
            set(fd, IPPROTO_IP, IP_PKTINFO, 1);
    PEER send_to(fd, "new address", parse("198.18.0.7", port_of(&other)));
    SELF show_datagram(fd, 512);
    between("198.18.0.7", "fd00::7", "198.18.0.2", "fd00::2");
}

CASE(address_removed, STARTS | VETH | ALONE) {
    SELF shell("ip address add 198.18.0.7/24 dev veth0");
    int port = fresh_port(),
        fd = bound(SOCK_DGRAM, subject ? parse("198.18.0.7", port) : wildcard(AF_INET, port));
    other = parse(subject ? "198.18.0.2" : "198.18.0.7", port);
    meet();
    prove(fd);
    SELF {
        shell("ip address del 198.18.0.7/24 dev veth0");
        while (sendto(fd, "x", 1, 0, NAME(other)) == 1) usleep(5000);
        say("%s", strerrorname_np(errno));
    }
}

CASE(mtu_shrinks, STARTS | VETH | ALONE) {
    struct sockets s = on_first_link();
    shell("ip link set veth0 mtu 1280");
    meet();
    recover(s, 1400);
    until_accelerated(s);
    SELF UNTIL(get(s.fds[0], IPPROTO_TCP, TCP_MAXSEG) <= 1240);
}

CASE(mtu_grows, STARTS | VETH | ALONE) {
    struct sockets s = on_first_link();
    shell("ip link set veth0 mtu 9000; sleep 0.1");
    meet();
    recover(s, 8000);
    until_accelerated(s);
    recover(s, 8000);
}

CASE(neighbour_changes_its_address, STARTS | VETH | ALONE) {
    struct sockets s = on_first_link();
    PEER shell("ip link set veth0 address 02:00:00:00:00:42");
    SELF
        shell("for ip in 198.18.0.2 fd00::2; do ip neighbour replace $ip lladdr 02:00:00:00:00:42 "
              "dev veth0; done");
    recover(s, 1000);
    prove_all(s);
}

CASE(own_link_address_changes, STARTS | VETH | ALONE) {
    struct sockets s = on_first_link();
    SELF shell("ip link set veth0 address 02:00:00:00:00:41; sleep 0.1");
    PEER shell("ip neighbour flush dev veth0");
    recover(s, 1000);
    until_accelerated(s);
}

CASE(neighbours_flushed, STAYS | VETH | ALONE) {
    struct sockets s = on_first_link();
    SELF shell("ip neighbour flush dev veth0; sleep 0.1");
    recover(s, 1000);
    until_accelerated(s);
}

CASE(interface_down_and_up, RETURNS | VETH | ALONE) {
    struct sockets s = on_first_link();
    deliver(s.fds[0], "unread");
    SELF {
        shell("echo 1 >/proc/sys/net/ipv6/conf/veth0/keep_addr_on_down; ip link set veth0 down");
        while (write(s.fds[2], "??", 2) == 2) usleep(5000);
        say("%s", strerrorname_np(errno));
        put(s.fds[0], "meanwhile");
        shell("sleep 0.1; ip link set veth0 up; ip route replace 198.18.0.0/24 dev veth0; ip route "
              "replace fd00::/64 dev veth0");
        READ(read(s.fds[0], buffer, 60));
    }
    PEER READ(recv(s.fds[0], buffer, 9, MSG_WAITALL));
    recover(s, 1000);
    until_accelerated(s);
}

CASE(interface_goes_away, RETURNS | TWO_LINKS) {
    loosen_path_filter();
    SELF shell("ip address add 198.18.0.1/32 dev lo; ip address add fd00::1/128 dev lo nodad");
    struct sockets s = through_gateway();
    deliver(s.fds[0], "unread");
    SELF
        shell("ip link del veth0; ip route add 198.19.0.0/24 via 198.18.1.2; ip route add "
              "fd00:9::/64 via fd00:1::2");
    PEER
        shell("ip route add 198.18.0.1/32 via 198.18.1.1; ip route add fd00::1/128 via fd00:1::1");
    SELF READ(read(s.fds[0], buffer, 60));
    until_it_leaves_by(s, "veth1");
}

static void translated(const char *rules, const char *target) {
    SELF shell("ip address add 198.18.0.7/24 dev veth0; nft 'add table ip t; %s'", rules);
    int port = fresh_port();
    int fd = connection(wildcard(AF_INET, port), parse(target, port), !subject);
    int udp = bound(SOCK_DGRAM, wildcard(AF_INET, port));
    address from;
    put_pattern(fd, 0, 20000), SHOW(get_pattern(fd, 0, 20000));
    exchange(fd, 20);
    for (int i = 0; i < 8; i++) {
        SELF send_to(udp, "ping", parse(target, port));
        PEER
            READ(recvfrom(udp, buffer, 60, 0, &from.any, &(socklen_t){sizeof from})),
                say("%s", ip_of(&from)), send_to(udp, "pong", from);
        SELF show_datagram(udp, 0);
    }
    /* Traffic that no rule translates is still accelerated. */
    stream();
}

CASE(source_nat, STARTS | VETH | ALONE) {
    translated("add chain ip t c { type nat hook postrouting priority 100; }; add rule ip t c th "
               "dport 10000 snat to 198.18.0.7",
               "198.18.0.2");
}

CASE(destination_nat, STARTS | VETH | ALONE) {
    translated("add chain ip t c { type nat hook output priority -100; }; add rule ip t c ip daddr "
               "198.18.0.9 dnat to 198.18.0.2",
               "198.18.0.9");
}

/* Frames for another station are heard by nobody, whatever path the peer is on. */
static void cut_off(void) {
    shell("for ip in 198.18.0.2 fd00::2; do ip neighbour replace $ip lladdr 02:00:00:00:00:99 dev "
          "veth0; done; sleep 0.1");
}

CASE(silent_peer_times_out, STARTS | VETH | ALONE) {
    int sending = stream(), idle = stream();
    SELF {
        cut_off();
        set(idle, IPPROTO_TCP, TCP_KEEPIDLE, 1), set(idle, IPPROTO_TCP, TCP_KEEPINTVL, 1);
        set(idle, IPPROTO_TCP, TCP_KEEPCNT, 1), set(idle, SOL_SOCKET, SO_KEEPALIVE, 1);
        set(sending, IPPROTO_TCP, TCP_USER_TIMEOUT, 300);
        /* The library takes a moment to follow the neighbour. */
        while (write(sending, "x", 1) == 1) usleep(20000);
        say("%s", strerrorname_np(errno));
        SHOW(events(sending)), SHOW(write(sending, "x", 1));
        /* The error is the same for a program that looks late. */
        await(idle, POLLERR), usleep(600000);
        SHOW(read(idle, buffer, 1)), SHOW(read(idle, buffer, 1)), SHOW(events(idle));
    }
}
