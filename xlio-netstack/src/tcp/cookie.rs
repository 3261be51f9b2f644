//! SYN cookies (RFC 4987 section 3.6): a handshake that keeps no state until it completes.
//!
//! Our sequence number holds 30 bits of signature and 2 for the MSS. Window scale and SACK travel
//! in the low bits of the timestamp, so a peer without timestamps gets neither.

use xlio_ring::Ring;

use super::handshake::{scale_for, syn_window};
use super::path::mss_for;
use crate::env::Env;
use crate::secret::Purpose;
use crate::time::SECOND;
use crate::wire::tcp::{ACK, Header, MAX_SCALE, SYN, Segment, SynOptions, Timestamp};
use crate::wire::{FlowKey, Headers, Seq, TCP, Template};
use crate::{Path, TcpOptions};

/// A cookie is good in the period that it was made in, and in the next.
pub(super) const PERIOD: u64 = 64 * SECOND;
const SIZES: [u16; 4] = [536, 1220, 1440, 1460];
const SCALE_BITS: u32 = 0xf;
const SACK_BIT: u32 = 0x10;

fn cookie(env: &Env<impl Ring>, flow: &FlowKey, irs: Seq, period: u64, size: u32) -> Seq {
    Seq((env
        .secret
        .sign(Purpose::Cookie, (flow, irs.0, period, size)) as u32)
        << 2
        | size)
}

/// Answers a SYN. One with an MSS that no cookie can express is dropped.
pub(super) fn send(
    env: &mut Env<impl Ring>,
    flow: &FlowKey,
    path: &Path,
    options: &TcpOptions,
    syn: &Segment,
) {
    let Some(size) = SIZES
        .iter()
        .rposition(|&size| size <= syn.syn.mss.unwrap_or(SIZES[0]))
    else {
        env.counters.listen_overflows += 1;
        return;
    };
    let kept = if syn.timestamp.is_some() {
        syn.syn
    } else {
        SynOptions::default()
    };
    let bits = kept.scale.map_or(SCALE_BITS, u32::from) | if kept.sack { SACK_BIT } else { 0 };
    let clock = env
        .millis()
        .wrapping_add((env.secret.sign(Purpose::Sequence, flow) >> 32) as u32);
    let header = Header {
        seq: cookie(env, flow, syn.seq, env.now / PERIOD, size as u32),
        ack: syn.seq + 1,
        flags: SYN | ACK,
        window: syn_window(options.recv_buffer),
        timestamp: syn.timestamp.map(|theirs| Timestamp {
            value: clock & !(SCALE_BITS | SACK_BIT) | bits,
            echo: theirs.value,
        }),
    };
    let ours = SynOptions {
        mss: Some(mss_for(path.mtu, flow.ip_header_len())),
        scale: kept.scale.map(|_| scale_for(options.recv_buffer)),
        sack: kept.sack,
    };
    // If the ring is full, the peer will ask again.
    if env
        .transmit(&Template::new(flow, path, TCP).tcp_with_options(
            &header,
            &ours.encode(),
            &mut Headers::new(),
        ))
        .is_ok()
    {
        env.counters.syn_cookies += 1;
    }
}

/// The options of the SYN, if the segment returns a good cookie.
pub(super) fn check(env: &Env<impl Ring>, flow: &FlowKey, ack: &Segment) -> Option<SynOptions> {
    let (returned, period) = (ack.ack - 1, env.now / PERIOD);
    let size = returned.0 & 3;
    let good = |period| cookie(env, flow, ack.seq - 1, period, size) == returned;
    let bits = ack.timestamp.map_or(SCALE_BITS, |timestamp| timestamp.echo);
    (good(period) || good(period.wrapping_sub(1))).then(|| SynOptions {
        mss: Some(SIZES[size as usize]),
        scale: Some((bits & SCALE_BITS) as u8).filter(|&scale| scale <= MAX_SCALE),
        sack: bits & SACK_BIT != 0,
    })
}
