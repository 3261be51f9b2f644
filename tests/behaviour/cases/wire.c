/* The headers that reach the peer, for each option and host setting that could change one. */
#include "case.h"

#include <linux/if_ether.h>
#include <linux/if_packet.h>

/* Sees what arrives on the peer's interface, from the network header on. */
static int open_capture(void) {
    int fd = OK(socket(AF_PACKET, SOCK_DGRAM, htons(ETH_P_ALL)));
    struct sockaddr_ll link = {AF_PACKET, htons(ETH_P_ALL), if_nametoindex(interface)};
    OK(bind(fd, (struct sockaddr *)&link, sizeof link));
    return fd;
}

/* Shows every field that is the same in two runs, of the first packet that ends with `text`. */
static void show_headers(int capture, const char *label, const char *text) {
    unsigned char p[2048];
    long len, text_len = strlen(text);
    do len = OK(recv(capture, p, sizeof p, 0));
    while (len < 28 + text_len || memcmp(p + len - text_len, text, text_len));
    bool is_v6 = p[0] >> 4 == 6;
    int protocol = p[is_v6 ? 6 : 9], header_len = is_v6 ? 40 : (p[0] & 15) * 4;
    const unsigned char *t = p + header_len;
    if (is_v6)
        say("%s: class %d, has flow label %d, next header %d, hop limit %d", label,
            (p[0] << 4 | p[1] >> 4) & 255, ((p[1] & 15) | p[2] | p[3]) != 0, protocol, p[7]);
    else
        say("%s: header %d, tos %d, fragment %02x%02x, ttl %d", label, header_len, p[1], p[6], p[7],
            p[8]);
    if (protocol == IPPROTO_TCP)
        say("  length %ld, offset %d, flags %02x, urgent %d, options %02x%02x%02x%02x", len, t[12],
            t[13], t[18] << 8 | t[19], t[20], t[21], t[22], t[23]);
    else if (protocol == IPPROTO_UDP)
        say("  length %ld and %d, has checksum %d", len, t[4] << 8 | t[5], (t[6] | t[7]) != 0);
}

static void send_and_show(int fd, int capture, const char *label) {
    static int serial;
    char text[16];
    sprintf(text, "<%06d>", serial++);
    PEER while (recv(capture, buffer, 1, MSG_DONTWAIT) >= 0) {}
    if (swap(subject && write(fd, text, strlen(text)) > 0) && !subject) {
        show_headers(capture, label, text);
        CHECK(recv(fd, buffer, strlen(text), MSG_WAITALL) == strlen(text));
    }
    meet();
}

#define OPTION(level, name, ...) {#name, level, name, {__VA_ARGS__}}
static const struct option {
    const char *label;
    int level, name, values[3];
} OPTIONS[] = {
    OPTION(SOL_SOCKET, SO_PRIORITY, 5, 0, 7),
    OPTION(SOL_SOCKET, SO_NO_CHECK, 1, 0, 1),
    OPTION(IPPROTO_IP, IP_TOS, 0x2e, 0xff, 0),
    OPTION(IPPROTO_IP, IP_TTL, 1, 255, -1),
    OPTION(IPPROTO_IP, IP_MTU_DISCOVER, IP_PMTUDISC_DONT, IP_PMTUDISC_DO, IP_PMTUDISC_PROBE),
    OPTION(IPPROTO_IP, IP_MTU_DISCOVER, IP_PMTUDISC_INTERFACE, IP_PMTUDISC_OMIT, IP_PMTUDISC_WANT),
    OPTION(IPPROTO_IP, IP_MULTICAST_TTL, 9, 0, -1),
    OPTION(IPPROTO_IPV6, IPV6_TCLASS, 0x2e, 0xff, -1),
    OPTION(IPPROTO_IPV6, IPV6_UNICAST_HOPS, 1, 255, -1),
    OPTION(IPPROTO_IPV6, IPV6_MULTICAST_HOPS, 9, 0, -1),
    OPTION(IPPROTO_IPV6, IPV6_AUTOFLOWLABEL, 0, 1, 0),
    OPTION(IPPROTO_IPV6, IPV6_MTU_DISCOVER, IPV6_PMTUDISC_DONT, IPV6_PMTUDISC_DO, IPV6_PMTUDISC_WANT),
    OPTION(IPPROTO_TCP, TCP_NODELAY, 1, 0, 1),
    OPTION(IPPROTO_UDP, UDP_SEGMENT, 1000, 0, 8),
};

static void show_each_option(int type, int capture) {
    for (const struct option *o = OPTIONS; o < OPTIONS + COUNT(OPTIONS); o++) {
        int fd = type == SOCK_STREAM ? stream() : datagrams(family, true);
        for (const int *value = o->values; value < o->values + COUNT(o->values); value++) {
            char label[64];
            sprintf(label, "%s %d", o->label, *value);
            SELF SHOW(setsockopt(fd, o->level, o->name, value, sizeof *value));
            /* A destination returns to the ring after its first few datagrams. */
            exchange(fd, 6), send_and_show(fd, capture, label);
        }
        close(fd), renew_timeout();
    }
}

CASE(headers_with_each_option, STARTS | VETH | CAPTURES | ALONE) {
    int capture = subject ? -1 : open_capture();
    EACH_FAMILY (f) {
        family = f;
        show_each_option(SOCK_STREAM, capture), show_each_option(SOCK_DGRAM, capture);
    }
}

CASE(headers_with_each_host_setting, STARTS | VETH | CAPTURES | ALONE) {
    static const char *SETTINGS[] = {
        "true",
        "cd /proc/sys/net; echo 77 >ipv4/ip_default_ttl; echo 78 >ipv6/conf/veth0/hop_limit",
        "cd /proc/sys/net; echo 1 >ipv4/ip_no_pmtu_disc; echo 0 >ipv6/auto_flowlabels",
        "cd /proc/sys/net; echo 0 >ipv4/ip_no_pmtu_disc; echo 0 >ipv4/tcp_timestamps",
        "ip route add 198.18.0.2 dev veth0 hoplimit 33; ip route add fd00::2 dev veth0 hoplimit 34",
        "ip route change 198.18.0.2 dev veth0 mtu lock 1400",
    };
    int capture = subject ? -1 : open_capture();
    for (int i = 0; i < COUNT(SETTINGS); i++) {
        SELF shell("%s", SETTINGS[i]);
        EACH_FAMILY (f) {
            family = f;
            for (int is_stream = 0; is_stream < 2; is_stream++) {
                int fd = is_stream ? stream() : datagrams(f, true);
                send_and_show(fd, capture, SETTINGS[i]);
                /* The same as the usual default, which must not give way to the host's. */
                SELF set(fd, f == AF_INET ? IPPROTO_IP : IPPROTO_IPV6, f == AF_INET ? IP_TTL : IPV6_UNICAST_HOPS, 64);
                exchange(fd, 6), send_and_show(fd, capture, "with a limit of 64"), close(fd);
            }
        }
    }
}
