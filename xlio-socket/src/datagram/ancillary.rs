//! Control messages (cmsg(3), ip(7), RFC 3542).

use std::net::IpAddr;
use std::time::{Duration, SystemTime};

use libc::{IPPROTO_IP, IPPROTO_IPV6, SOL_SOCKET, c_int};
use xlio_host::Shadow;
use xlio_host::address::{field, mapped};
use xlio_netstack::Datagram;
use xlio_ring::Timestamps;
use zerocopy::IntoBytes;

const WORD: usize = size_of::<usize>();
const HEADER: usize = size_of::<libc::cmsghdr>();

/// The messages that we can make, in the order in which Linux delivers them.
const KINDS: [(c_int, c_int); 11] = [
    (SOL_SOCKET, libc::SO_TIMESTAMP),
    (SOL_SOCKET, libc::SO_TIMESTAMPNS),
    (SOL_SOCKET, libc::SO_TIMESTAMPING),
    (SOL_SOCKET, libc::SO_RXQ_OVFL),
    (libc::SOL_UDP, libc::UDP_GRO),
    (IPPROTO_IPV6, libc::IPV6_RECVPKTINFO),
    (IPPROTO_IP, libc::IP_PKTINFO),
    (IPPROTO_IP, libc::IP_RECVTTL),
    (IPPROTO_IP, libc::IP_RECVTOS),
    (IPPROTO_IPV6, libc::IPV6_RECVHOPLIMIT),
    (IPPROTO_IPV6, libc::IPV6_RECVTCLASS),
];

/// The place of `UDP_GRO` among them.
const GRO: usize = 4;

/// The flags of `SO_TIMESTAMPING` that we follow. The others ask for stamps of what is sent, for a
/// virtual clock or for a further message.
pub(super) const RECEIVE_STAMP_FLAGS: u32 = libc::SOF_TIMESTAMPING_RX_SOFTWARE
    | libc::SOF_TIMESTAMPING_RX_HARDWARE
    | libc::SOF_TIMESTAMPING_SOFTWARE
    | libc::SOF_TIMESTAMPING_SYS_HARDWARE
    | libc::SOF_TIMESTAMPING_RAW_HARDWARE
    | libc::SOF_TIMESTAMPING_OPT_CMSG
    | libc::SOF_TIMESTAMPING_OPT_ID
    | libc::SOF_TIMESTAMPING_OPT_TSONLY
    | libc::SOF_TIMESTAMPING_OPT_RX_FILTER;

/// Which of them the program has asked for.
#[derive(Clone, Copy)]
pub(super) struct Wanted {
    kinds: [bool; KINDS.len()],
    /// Whether `SCM_TIMESTAMPING` has the system's time, and the adapter's.
    stamps: [bool; 2],
}

/// Where a datagram came in.
pub(super) struct Arrival {
    pub(super) interface: u32,
    /// The interface's first address.
    pub(super) primary: Option<IpAddr>,
    /// The clock of its timestamp, if an adapter made that.
    pub(super) adapter_clock: Option<Timestamps>,
}

impl Wanted {
    pub(super) fn read(shadow: Shadow<'_>) -> Self {
        use libc::*;
        let flags = shadow.get::<u32>(SOL_SOCKET, SO_TIMESTAMPING).unwrap_or(0);
        // One flag has a stamp made and another has it reported, but unless it filters, a socket also
        // gets the stamps that were made for others.
        let reports = |reported, made| {
            flags & reported != 0
                && (flags & made != 0 || flags & SOF_TIMESTAMPING_OPT_RX_FILTER == 0)
        };
        Self {
            kinds: KINDS.map(|(level, name)| shadow.flag(level, name)),
            stamps: [
                reports(SOF_TIMESTAMPING_SOFTWARE, SOF_TIMESTAMPING_RX_SOFTWARE),
                reports(SOF_TIMESTAMPING_RAW_HARDWARE, SOF_TIMESTAMPING_RX_HARDWARE),
            ],
        }
    }

    pub(super) fn has_gro(self) -> bool {
        self.kinds[GRO]
    }

    /// Whether a read with this much room for messages would learn where coalesced datagrams end.
    #[inline]
    pub(super) fn allows_coalescing(self, room: usize) -> bool {
        const SIZES: [usize; GRO + 1] = [2 * WORD, 2 * WORD, 6 * WORD, WORD, size_of::<c_int>()];
        let wanted = SIZES.iter().zip(self.kinds).filter(|&(_, wanted)| wanted);
        self.kinds[GRO] && wanted.map(|(size, _)| HEADER + size).sum::<usize>() <= room
    }

    /// Writes a datagram's messages. Says how long they are, and `MSG_CTRUNC` if any were cut off.
    #[inline]
    pub(super) fn write(
        self,
        datagram: &Datagram,
        Arrival {
            interface,
            primary,
            adapter_clock,
        }: Arrival,
        buffer: &mut [u8],
    ) -> (usize, c_int) {
        let mut out = ControlWriter::new(buffer);
        let to = datagram.destination.ip();
        let now = || SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let arrival = || match datagram.timestamp {
            0 => now(),
            nanos => Duration::from_nanos(nanos),
        };
        for (&(level, name), _) in KINDS.iter().zip(self.kinds).filter(|&(_, wanted)| wanted) {
            match (level, name, to) {
                (SOL_SOCKET, libc::SO_TIMESTAMP | libc::SO_TIMESTAMPNS, _) => {
                    let time = arrival();
                    let fraction = if name == libc::SO_TIMESTAMP {
                        time.subsec_micros()
                    } else {
                        time.subsec_nanos()
                    };
                    out.put(level, name, &[[time.as_secs(), fraction.into()].as_bytes()]);
                }
                (SOL_SOCKET, libc::SO_TIMESTAMPING, _) => {
                    let software = self.stamps[0].then(|| match adapter_clock {
                        Some(Timestamps::Adapter) => now(),
                        _ => arrival(),
                    });
                    let hardware = adapter_clock
                        .filter(|_| self.stamps[1] && datagram.timestamp != 0)
                        .map(|_| arrival());
                    // `struct scm_timestamping`, whose second time is no longer used.
                    let times = [software, None, hardware].map(Option::unwrap_or_default);
                    let times = times.map(|time| [time.as_secs(), time.subsec_nanos().into()]);
                    if software.or(hardware).is_some() {
                        out.put(level, name, &[times.as_bytes()]);
                    }
                }
                (SOL_SOCKET, libc::SO_RXQ_OVFL, _) if datagram.drops != 0 => {
                    out.put(level, name, &[datagram.drops.as_bytes()])
                }
                (libc::SOL_UDP, libc::UDP_GRO, _) if datagram.segment_size != 0 => out.put(
                    level,
                    name,
                    &[c_int::from(datagram.segment_size).as_bytes()],
                ),
                (IPPROTO_IPV6, libc::IPV6_RECVPKTINFO, _) => out.put(
                    level,
                    libc::IPV6_PKTINFO,
                    &[&mapped(to).octets(), interface.as_bytes()],
                ),
                (IPPROTO_IP, libc::IP_PKTINFO, IpAddr::V4(to)) => {
                    let local = if let (true, Some(IpAddr::V4(own))) = (to.is_multicast(), primary)
                    {
                        own
                    } else {
                        to
                    };
                    out.put(
                        level,
                        name,
                        &[interface.as_bytes(), &local.octets(), &to.octets()],
                    );
                }
                (IPPROTO_IP, libc::IP_RECVTTL, IpAddr::V4(_)) => out.put(
                    level,
                    libc::IP_TTL,
                    &[c_int::from(datagram.hop_limit).as_bytes()],
                ),
                (IPPROTO_IP, libc::IP_RECVTOS, IpAddr::V4(_)) => {
                    out.put(level, libc::IP_TOS, &[&[datagram.traffic_class]])
                }
                (IPPROTO_IPV6, libc::IPV6_RECVHOPLIMIT, IpAddr::V6(_)) => out.put(
                    level,
                    libc::IPV6_HOPLIMIT,
                    &[c_int::from(datagram.hop_limit).as_bytes()],
                ),
                (IPPROTO_IPV6, libc::IPV6_RECVTCLASS, IpAddr::V6(_)) => out.put(
                    level,
                    libc::IPV6_TCLASS,
                    &[c_int::from(datagram.traffic_class).as_bytes()],
                ),
                _ => {}
            }
        }
        out.finish()
    }
}

/// Fills a read's buffer for control messages.
pub(crate) struct ControlWriter<'a> {
    buffer: &'a mut [u8],
    used: usize,
    truncated: bool,
}

impl<'a> ControlWriter<'a> {
    #[inline]
    pub(crate) fn new(buffer: &'a mut [u8]) -> Self {
        Self {
            buffer,
            used: 0,
            truncated: false,
        }
    }

    /// The length of the messages, and the read's flags.
    #[inline]
    pub(crate) fn finish(self) -> (usize, c_int) {
        (self.used, if self.truncated { libc::MSG_CTRUNC } else { 0 })
    }

    /// Like Linux, writes as much of a message as fits, provided that its header does.
    pub(crate) fn put(&mut self, level: c_int, kind: c_int, parts: &[&[u8]]) {
        let room = &mut self.buffer[self.used..];
        let whole = HEADER + parts.iter().map(|part| part.len()).sum::<usize>();
        self.truncated |= whole > room.len();
        if room.len() >= HEADER {
            let len = whole.min(room.len());
            let header = [len.as_bytes(), level.as_bytes(), kind.as_bytes()];
            self.used += whole.next_multiple_of(WORD).min(room.len());
            room.iter_mut()
                .zip(header.iter().chain(parts).copied().flatten())
                .for_each(|(to, from)| *to = *from);
        }
    }
}

/// One control message.
pub(super) struct Message<'a> {
    pub(super) level: c_int,
    pub(super) kind: c_int,
    pub(super) data: &'a [u8],
}

/// The messages in a buffer. One whose length is wrong is `None`, and the last.
#[inline]
pub(super) fn messages(mut control: &[u8]) -> impl Iterator<Item = Option<Message<'_>>> {
    std::iter::from_fn(move || {
        let bytes = Some(std::mem::take(&mut control)).filter(|bytes| bytes.len() >= HEADER)?;
        let len = usize::from_ne_bytes(field(bytes, 0)?);
        let [level, kind] =
            [WORD, WORD + 4].map(|offset| field(bytes, offset).map_or(0, c_int::from_ne_bytes));
        Some(bytes.get(HEADER..len).map(|data| {
            control = bytes.get(len.next_multiple_of(WORD)..).unwrap_or_default();
            Message { level, kind, data }
        }))
    })
}

/// What a send's control messages ask for.
#[derive(Default)]
pub(super) struct Asked {
    pub(super) source: Option<IpAddr>,
    pub(super) interface: u32,
    pub(super) segment_size: Option<u16>,
    pub(super) traffic_class: Option<u8>,
}

impl Asked {
    /// `None` if any message is one for the kernel to judge.
    pub(super) fn parse(control: &[u8], ipv4: bool) -> Option<Self> {
        let mut asked = Self::default();
        for message in messages(control) {
            let Message { level, kind, data } = message?;
            match (level, kind, data.len(), ipv4) {
                (libc::SOL_UDP, libc::UDP_SEGMENT, 2, _) => {
                    asked.segment_size = field(data, 0).map(u16::from_ne_bytes)
                }
                (IPPROTO_IP, libc::IP_PKTINFO, 12, true) => {
                    (asked.interface, asked.source) = (
                        u32::from_ne_bytes(field(data, 0)?),
                        field::<4>(data, 4).map(IpAddr::from),
                    );
                }
                (IPPROTO_IPV6, libc::IPV6_PKTINFO, 20, false) => {
                    (asked.interface, asked.source) = (
                        u32::from_ne_bytes(field(data, 16)?),
                        field::<16>(data, 0).map(IpAddr::from),
                    );
                }
                (IPPROTO_IP, libc::IP_TOS, 4, true)
                | (IPPROTO_IPV6, libc::IPV6_TCLASS, 4, false) => {
                    asked.traffic_class =
                        Some(c_int::from_ne_bytes(field(data, 0)?).try_into().ok()?);
                }
                _ => return None,
            }
        }
        asked.source = asked.source.filter(|source| !source.is_unspecified());
        Some(asked)
    }
}
