//! Takes received frames apart, and finds their sockets.

use xlio_ring::{Ring, RxPiece, Span};

use super::NetStack;
use crate::TcpState;
use crate::counters::Discard::{self, Malformed, NoSocket, Unsupported};
use crate::env::Env;
use crate::store::{Need, slice_spans};
use crate::tcp::{Owner, Table};
use crate::udp::Arrival;
use crate::wire::ip::{self, CE, Packet};
use crate::wire::plain::{ENDS_V4, ENDS_V6, Plain};
use crate::wire::tcp::{ACK, PSH, Segment};
use crate::wire::{FlowKey, ICMP, ICMPV6, TCP, UDP, be16, icmp};

/// Shorter segments are seldom part of a burst, so nothing is merged into them.
const MIN_COALESCED: u32 = 512;

/// Whether more of the same write is likely to follow.
#[inline(always)]
fn starts_train(segment: &Segment) -> bool {
    segment.len >= MIN_COALESCED && segment.flags == ACK && segment.sacks.is_empty()
}

/// The pieces of one frame.
#[derive(Clone, Copy)]
struct Frame<'a> {
    first: &'a RxPiece,
    rest: &'a [RxPiece],
}

impl<'a> Frame<'a> {
    /// Takes the first frame off `pieces`.
    #[inline(always)]
    fn take(pieces: &mut &'a [RxPiece]) -> Option<Self> {
        let (first, others) = pieces.split_first()?;
        let mut count = 0;
        if first.more {
            count = others
                .iter()
                .position(|piece| !piece.more)
                .map_or(others.len(), |last| last + 1);
        }
        let rest;
        (rest, *pieces) = others.split_at(count);
        Some(Self { first, rest })
    }

    #[inline(always)]
    fn len(self) -> usize {
        self.rest
            .iter()
            .fold(self.first.buf.len(), |len, piece| len + piece.buf.len())
    }

    fn spans(self, skip: usize, len: usize) -> impl Iterator<Item = Span> {
        slice_spans(
            std::iter::once(self.first)
                .chain(self.rest)
                .map(|piece| piece.buf.span()),
            skip,
            len,
        )
    }
}

/// Tries the fast paths on a frame that [`Plain`] has parsed. If it returns false, nothing has changed.
#[inline(always)]
fn predict<const ENDS: usize>(
    env: &mut Env<impl Ring>,
    connections: &mut Table,
    piece: &mut RxPiece,
    last: bool,
) -> bool {
    let Some(plain) = Plain::<ENDS>::parse(env.pool().bytes(piece.buf.span())) else {
        return false;
    };
    let gro_batch = !last && plain.len >= MIN_COALESCED as usize && plain.header.flags == ACK;
    if piece.more || piece.segment_size != 0 || gro_batch {
        return false;
    }
    let Some(connection) = connections.find_ends(env, plain.ends) else {
        return false;
    };
    if !piece.checksum_ok && !plain.has_valid_checksum() {
        return false;
    }
    let Plain {
        header,
        offset,
        len,
        ..
    } = plain;
    (connection.awaits_message(env, &header, len)
        && connection.receive_message(env, &header, &mut piece.buf, offset, len))
        || connection.on_predicted(env, header, piece.buf.span().slice(offset, len))
}

impl<R: Ring> NetStack<R> {
    /// Returns how many frames the batch held.
    #[inline(always)]
    pub(super) fn receive_batch(&mut self) -> usize {
        if self.receive_lone_message().is_some() {
            1
        } else {
            self.receive_others()
        }
    }

    /// The commonest batch where latency counts: one message over IPv4, with a timestamp.
    #[inline(always)]
    fn receive_lone_message(&mut self) -> Option<()> {
        let ([piece], env) = (&mut self.batch[..], &mut self.env) else {
            return None;
        };
        let plain = Plain::<ENDS_V4>::parse_if::<true>(env.pool().bytes(piece.buf.span()))?;
        if piece.more || piece.segment_size != 0 {
            return None;
        }
        let connection = self.connections.find_ends(env, plain.ends)?;
        let Plain {
            header,
            offset,
            len,
            ..
        } = plain;
        if !connection.awaits_message(env, &header, len)
            || !(piece.checksum_ok || plain.has_valid_checksum())
        {
            return None;
        }
        connection
            .receive_message(env, &header, &mut piece.buf, offset, len)
            .then_some(())?;
        env.counters.frames_in += 1;
        // The connection has taken its reference.
        self.batch.clear();
        Some(())
    }

    /// Tells the compiler which way to favour, without making the rest of input count as cold.
    #[cold]
    #[inline(never)]
    fn receive_others(&mut self) -> usize {
        self.receive_many()
    }

    #[inline(never)]
    fn receive_many(&mut self) -> usize {
        let mut batch = std::mem::take(&mut self.batch);
        let before = self.env.counters.frames_in;
        if self.env.pool().is_low() {
            self.shed(&mut batch);
        }
        if batch.len() > 1 && self.connections.slab.outgrows_cache() {
            self.connections.prefetch(&self.env, &batch);
        }
        let mut next = 0;
        while let Some([first, rest @ ..]) = batch.get_mut(next..) {
            let (env, connections, last) = (&mut self.env, &mut self.connections, rest.is_empty());
            env.counters.frames_in += 1;
            next = if predict::<ENDS_V4>(env, connections, first, last)
                || predict::<ENDS_V6>(env, connections, first, last)
            {
                next + 1
            } else {
                batch.len() - self.receive_next(&batch[next..]).len()
            };
        }
        while let Some(piece) = batch.pop() {
            self.env.ring.pool_mut().release(piece.buf);
        }
        self.batch = batch;
        (self.env.counters.frames_in - before) as usize
    }

    /// Drops the last frames of a batch that has filled the pool, so that the first can be stored.
    #[cold]
    fn shed(&mut self, batch: &mut Vec<RxPiece>) {
        while !self.env.memory().can_take(Need::Essential)
            && let Some(last_kept) = batch.iter().rev().skip(1).position(|piece| !piece.more)
        {
            let pool = self.env.ring.pool_mut();
            batch
                .drain(batch.len() - 1 - last_kept..)
                .for_each(|piece| pool.release(piece.buf));
            self.env.counters.frames_in += 1;
            self.env.counters.no_memory += 1;
        }
    }

    /// Handles the first frame, with any that coalesce with it, and returns the other pieces.
    #[inline(never)]
    fn receive_next<'a>(&mut self, mut pieces: &'a [RxPiece]) -> &'a [RxPiece] {
        let mut spans = std::mem::take(&mut self.spans);
        spans.clear();
        if let Some(frame) = Frame::take(&mut pieces)
            && let Err(reason) = self.receive_frame(frame, &mut pieces, &mut spans)
        {
            self.env.counters.discard(reason);
        }
        self.spans = spans;
        pieces
    }

    fn receive_frame(
        &mut self,
        frame: Frame<'_>,
        following: &mut &[RxPiece],
        spans: &mut Vec<Span>,
    ) -> Result<(), Discard> {
        let head = self.env.pool().bytes(frame.first.buf.span());
        let packet = ip::parse(head, frame.len())?;
        if packet.protocol != TCP || packet.fragment.is_some() {
            return self.receive_other(frame, packet, spans);
        }
        let header = &head[packet.offset..];
        let mut segment = Segment::parse(header, packet.len)?;
        let flow = packet.flow(header);
        self.finish_segment(frame, &packet, &mut segment)?;
        spans.extend(frame.spans(packet.offset + segment.header_len, segment.len as usize));
        while starts_train(&segment)
            && self
                .coalesce(&flow, packet.vlan, &mut segment, following, spans)
                .is_some()
        {}
        self.receive_segment(frame, &flow, packet.vlan, &segment, spans)
    }

    /// Verifies the checksum, and adds what the frame and the IP header say of a segment.
    fn finish_segment(
        &self,
        frame: Frame<'_>,
        packet: &Packet,
        segment: &mut Segment,
    ) -> Result<(), Discard> {
        if !frame.first.checksum_ok {
            packet.verify(self.env.pool(), frame.spans(packet.offset, packet.len))?;
        }
        if frame.first.segment_size != 0 {
            segment.count = segment.len.div_ceil(frame.first.segment_size.into()).max(1);
        }
        segment.congested = packet.traffic_class & CE == CE;
        Ok(())
    }

    /// Receive coalescing: merges the next frame into `segment` if only its data differs.
    #[inline(never)]
    fn coalesce(
        &mut self,
        flow: &FlowKey,
        vlan: u16,
        segment: &mut Segment,
        following: &mut &[RxPiece],
        spans: &mut Vec<Span>,
    ) -> Option<()> {
        let mut after = *following;
        let frame = Frame::take(&mut after)?;
        let head = self.env.pool().bytes(frame.first.buf.span());
        let packet = ip::parse(head, frame.len()).ok()?;
        let header = &head[packet.offset..];
        let mut next = Segment::parse(header, packet.len).ok()?;
        let continues = (packet.protocol, packet.vlan) == (TCP, vlan)
            && packet.fragment.is_none()
            && packet.flow(header) == *flow
            && (next.seq, next.ack, next.flags & !PSH) == (segment.end(), segment.ack, ACK)
            && (next.window, next.timestamp) == (segment.window, segment.timestamp)
            && (packet.traffic_class & CE == CE) == segment.congested
            && next.len > 0
            && next.sacks.is_empty()
            && self
                .connections
                .find(&self.env, flow)
                .is_some_and(|connection| connection.expects(segment));
        if !continues {
            return None;
        }
        self.finish_segment(frame, &packet, &mut next).ok()?;
        spans.extend(frame.spans(packet.offset + next.header_len, next.len as usize));
        segment.len += next.len;
        segment.count += next.count;
        segment.flags = next.flags;
        self.env.counters.frames_in += 1;
        self.env.counters.coalesced += 1;
        *following = after;
        Some(())
    }

    fn receive_segment(
        &mut self,
        frame: Frame<'_>,
        flow: &FlowKey,
        vlan: u16,
        segment: &Segment,
        data: &[Span],
    ) -> Result<(), Discard> {
        let env = &mut self.env;
        let Some(connection) = self.connections.find(env, flow) else {
            return self.receive_unconnected(frame, flow, segment, data);
        };
        // A ring may strip the tag, so only a different one is wrong.
        if vlan != 0 && vlan != connection.vlan {
            return Err(NoSocket);
        }
        if connection.state != TcpState::Established {
            if connection.yields_to(segment)
                && (connection.state == TcpState::Closed || self.listeners.hears(env, flow))
            {
                return self.receive_unconnected(frame, flow, segment, data);
            }
            if self.listeners.blocks(connection, segment) {
                env.counters.listen_overflows += 1;
                return Ok(());
            }
        }
        connection.on_segment(env, segment, data);
        if connection.owner != Owner::Caller {
            let key = connection.key;
            self.listeners.review(env, &mut self.connections, key);
        }
        Ok(())
    }

    #[cold]
    fn receive_unconnected(
        &mut self,
        frame: Frame<'_>,
        flow: &FlowKey,
        segment: &Segment,
        data: &[Span],
    ) -> Result<(), Discard> {
        let sender = ip::link_source(self.env.pool().bytes(frame.first.buf.span()));
        self.listeners.on_segment(
            &mut self.env,
            &mut self.connections,
            flow,
            sender,
            segment,
            data,
        )
    }

    /// Everything but unfragmented TCP.
    fn receive_other(
        &mut self,
        frame: Frame<'_>,
        packet: Packet,
        spans: &mut Vec<Span>,
    ) -> Result<(), Discard> {
        spans.extend(frame.spans(packet.offset, packet.len));
        let fragment = match (packet.protocol, packet.fragment) {
            (UDP | ICMP | ICMPV6, None) => return self.receive_payload(frame, &packet, spans),
            (TCP | UDP, Some(fragment)) => fragment,
            _ => return Err(Unsupported),
        };
        let Some(mut whole) = self
            .fragments
            .insert(&mut self.env, &packet, fragment, spans)
        else {
            return Ok(());
        };
        spans.clear();
        spans.extend(whole.spans(&self.env.chunks));
        let result = self.receive_payload(
            frame,
            &Packet {
                len: whole.len() as usize,
                ..packet
            },
            spans,
        );
        whole.clear(&mut self.env.memory());
        result
    }

    /// `spans` hold a whole IP payload. If it was reassembled, `frame` brought its last part.
    fn receive_payload(
        &mut self,
        frame: Frame<'_>,
        packet: &Packet,
        spans: &mut [Span],
    ) -> Result<(), Discard> {
        if packet.protocol == UDP {
            return self.receive_udp(frame, packet, spans);
        }
        let pool = self.env.pool();
        let header = pool.bytes(*spans.first().ok_or(Malformed)?);
        if packet.protocol == TCP {
            let (mut segment, flow) = (Segment::parse(header, packet.len)?, packet.flow(header));
            packet.verify(pool, spans.iter().copied())?;
            segment.congested = packet.traffic_class & CE == CE;
            spans[0] = spans[0].slice(segment.header_len, usize::MAX);
            let data = &spans[usize::from(spans[0].is_empty())..];
            return self.receive_segment(frame, &flow, packet.vlan, &segment, data);
        }
        let report = icmp::parse(packet, header)?;
        packet.verify(pool, spans.iter().copied())?;
        self.receive_icmp(report)
    }

    fn receive_udp(
        &mut self,
        frame: Frame<'_>,
        packet: &Packet,
        spans: &[Span],
    ) -> Result<(), Discard> {
        let pool = self.env.pool();
        let header: &[u8; 8] = spans
            .first()
            .and_then(|&span| pool.bytes(span).first_chunk())
            .ok_or(Malformed)?;
        let len = usize::from(be16(header, 4));
        if len < 8 || len > packet.len || packet.source.is_group() {
            return Err(Malformed);
        }
        let whole = packet.fragment.is_none();
        if !(whole && frame.first.checksum_ok) {
            match be16(header, 6) {
                0 if packet.source.is_v4() => {}
                // RFC 8200 section 8.1.
                0 => return Err(Discard::BadChecksum),
                _ => Packet { len, ..*packet }
                    .verify(pool, slice_spans(spans.iter().copied(), 0, len))?,
            }
        }
        let arrival = Arrival {
            flow: packet.flow(header),
            hop_limit: packet.hop_limit,
            traffic_class: packet.traffic_class,
            timestamp: frame.first.timestamp,
        };
        // Only the link header tells a subnet's broadcast address from a host's.
        let to_all =
            packet.destination.is_group() || ip::link_is_group(pool.bytes(frame.first.buf.span()));
        // A sender's UDP_SEGMENT reaches us uncut over a virtual link.
        let size = if whole && frame.first.segment_size != 0 {
            frame.first.segment_size.into()
        } else {
            len
        };
        let mut offset = 8;
        loop {
            let count = size.min(len - offset);
            self.receivers
                .deliver(&mut self.env, &arrival, spans, offset, count, to_all)?;
            offset += count;
            if offset == len {
                return Ok(());
            }
        }
    }
}
