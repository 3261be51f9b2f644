//! Options, extension headers, tags and broken frames.

use xlio_netstack::*;

use crate::frames::{Ends, Host, mend_ipv4};
use crate::udp::{bound, drain};

/// What becomes of a frame for a bound queue.
fn fate(ends: Ends, frame: &[u8]) -> &'static str {
    let mut host = Host::default();
    let id = bound(&mut host, ends, 10_000);
    host.receive(frame);
    let Counters {
        malformed,
        bad_checksum,
        unsupported,
        ..
    } = host.stack.counters();
    match (
        drain(&mut host, id).concat().as_slice(),
        malformed,
        bad_checksum,
        unsupported,
    ) {
        (b"data", 0, 0, 0) => "delivered",
        (b"", 1, 0, 0) => "malformed",
        (b"", 0, 1, 0) => "bad checksum",
        (b"", 0, 0, 1) => "unsupported",
        other => panic!("{other:?}"),
    }
}

/// RFC 8200 section 4.
#[test]
fn ipv6_extension_headers() {
    let ends = Ends::new(true);
    let padding = |next| vec![next, 0, 1, 4, 0, 0, 0, 0];
    let cases = [
        (0, [padding(60), padding(17)].concat(), "delivered"),
        (43, vec![17, 0, 4, 0, 0, 0, 0, 0], "delivered"),
        (44, vec![17, 0, 0, 0, 0, 0, 0, 9], "delivered"),
        (
            60,
            [padding(60).repeat(7), padding(17)].concat(),
            "delivered",
        ),
        (
            60,
            [padding(60).repeat(8), padding(17)].concat(),
            "unsupported",
        ),
        (43, vec![17, 0, 4, 1, 0, 0, 0, 0], "unsupported"),
        (60, vec![17, 0, 0x80, 4, 0, 0, 0, 0], "unsupported"),
        (50, padding(17), "unsupported"),
        (60, [padding(0), padding(17)].concat(), "malformed"),
        (60, vec![17, 9, 1, 4, 0, 0, 0, 0], "malformed"),
        (60, vec![17, 0, 1, 5, 0, 0, 0, 0], "malformed"),
    ];
    for (first, headers, expected) in cases {
        let frame = ends.ip(
            first,
            0,
            &[headers.clone(), ends.datagram(b"data")].concat(),
        );
        assert_eq!(fate(ends, &frame), expected, "{first} {headers:?}");
    }
}

/// RFC 791 section 3.1, RFC 7126 section 4.3.
#[test]
fn ipv4_options() {
    let ends = Ends::new(false);
    for (options, expected) in [
        ([1, 1, 1, 0], "delivered"),
        ([148, 4, 0, 0], "delivered"),
        ([131, 3, 4, 0], "unsupported"),
        ([7, 9, 0, 0], "malformed"),
    ] {
        let mut frame = ends.ip(17, 0, &[&options, &ends.datagram(b"data")[..]].concat());
        frame[14] = 0x46;
        mend_ipv4(&mut frame);
        assert_eq!(fate(ends, &frame), expected);
    }
}

#[test]
fn a_tag_is_skipped_and_every_cut_is_counted() {
    for ends in [false, true].map(Ends::new) {
        let mut frame = ends.udp(b"data");
        frame.splice(12..12, [0x81, 0, 0, 5]);
        assert_eq!(fate(ends, &frame), "delivered");
        (0..frame.len()).for_each(|len| assert_eq!(fate(ends, &frame[..len]), "malformed"));
    }
}

#[test]
fn a_damaged_ipv4_header_is_noticed() {
    let ends = Ends::new(false);
    let mut frame = ends.udp(b"data");
    frame[22] ^= 1;
    assert_eq!(fate(ends, &frame), "bad checksum");
}

/// RFC 4942 section 2.2.
#[test]
fn mapped_addresses_do_not_reach_ipv4_sockets() {
    let [ours, peer] =
        ["[::ffff:198.18.0.1]:80", "[::ffff:198.18.0.2]:5000"].map(|name| name.parse().unwrap());
    assert_eq!(
        fate(Ends::new(false), &Ends { ours, peer }.udp(b"data")),
        "malformed"
    );
}
