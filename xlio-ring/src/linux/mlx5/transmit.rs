//! From a frame to the form of descriptor that suits it.

use super::Mlx5Ring;
use super::descriptor::{MIN_HEADER, SHORT, Work};
use super::sender::{MAX_HEADER, MAX_SPANS, Refusal};
use crate::offload::{ETHERNET, network_offset};
use crate::{Offload, Span, Transport, TxError, TxFrame};

impl Mlx5Ring {
    #[inline(never)]
    pub(super) fn send(&mut self, frame: &TxFrame<'_>) -> Result<(), TxError> {
        let sent = match *frame.payload {
            [span] => self.send_short(frame, Some(span)),
            [] => self.send_short(frame, None),
            _ => None,
        };
        sent.map_or_else(|| self.send_any(frame), Ok)
    }

    /// Takes what a stack mostly sends: one packet, with its headers in the head.
    #[inline(always)]
    fn send_short(&mut self, frame: &TxFrame<'_>, payload: Option<Span>) -> Option<()> {
        let (head, len) = (frame.head, payload.map_or(0, Span::len));
        if head.len() + len > self.plain_limit || !(32..=SHORT).contains(&head.len()) {
            return None;
        }
        if let Some(offload) = &frame.offload {
            let (start, end) = (
                usize::from(offload.transport_offset),
                usize::from(offload.header_len),
            );
            // Most headers are long enough for any protocol, which spares asking which.
            if end != head.len()
                || start + 20 > end && (offload.transport == Transport::Tcp || start + 8 > end)
                || start < ETHERNET + 40 && (offload.ipv6 || start < ETHERNET + 20)
                || len > offload.segment_size.into() && offload.segment_size != 0
            {
                return None;
            }
        }
        // SAFETY: a ring has at least one port.
        let port = unsafe { self.ports.get_unchecked_mut(0) };
        port.sender.post_short(
            head,
            payload,
            frame.offload.is_some(),
            &mut self.pool,
            &port.keys,
        )
    }

    #[inline(never)]
    fn send_any(&mut self, frame: &TxFrame<'_>) -> Result<(), TxError> {
        let len = frame.check(&self.capabilities)?;
        let cut = frame.offload.filter(|offload| offload.is_cut(len));
        let packet = cut.map_or(len, |cut| {
            usize::from(cut.header_len) + usize::from(cut.segment_size)
        });
        let tag = self.vlan.map_or(0, |_| 4);
        if cut.is_some_and(|cut| usize::from(cut.header_len) + tag > MAX_HEADER) {
            return Err(TxError::TooLarge);
        }
        let index = self
            .bond
            .as_ref()
            .map_or(Some(0), |bond| bond.choose(frame));
        let fits = packet <= network_offset(frame.head) + self.interface.mtu as usize;
        let Some(index) = index.filter(|_| fits && !self.has_failed) else {
            self.intake.stats.tx_drops += 1;
            return Ok(());
        };
        let mut refusal = self.post(index, frame, len, cut).err();
        if let Some(Refusal::Full) = refusal {
            self.ports[index].sender.flush();
            self.reap(index);
            if !self.has_failed {
                refusal = self.post(index, frame, len, cut).err();
            }
        }
        match refusal {
            None => Ok(()),
            Some(Refusal::Full) => {
                self.ports[index].sender.awaited = true;
                Err(TxError::Full)
            }
            Some(Refusal::Stale) => Err(TxError::Malformed),
            Some(Refusal::Registration(error)) => {
                self.fail(format_args!(
                    "{error}: raise `ulimit -l`, or grant CAP_IPC_LOCK"
                ));
                self.intake.stats.tx_drops += 1;
                Ok(())
            }
        }
    }

    fn post(
        &mut self,
        index: usize,
        frame: &TxFrame<'_>,
        mut len: usize,
        cut: Option<Offload>,
    ) -> Result<(), Refusal> {
        let (port, pool) = (&mut self.ports[index], &mut self.pool);
        let work = Work {
            checksums: frame.offload.is_some(),
            segment_size: cut.map_or(0, |cut| cut.segment_size),
        };
        let mut header_len = cut.map(|cut| usize::from(cut.header_len));
        let (mut head, mut payload) = (frame.head, frame.payload);
        if self.vlan.is_some() || head.len() < MIN_HEADER {
            self.scratch.clear();
            self.scratch.extend(&head[..12]);
            if let Some(vlan) = self.vlan {
                self.scratch
                    .extend((0x8100 << 16 | u32::from(vlan)).to_be_bytes());
                (len, header_len) = (len + 4, header_len.map(|len| len + 4));
            }
            self.scratch.extend(&head[12..]);
            if self.scratch.len() < MIN_HEADER {
                payload
                    .iter()
                    .for_each(|&span| self.scratch.extend(pool.bytes(span)));
                self.scratch.resize(self.scratch.len().max(MIN_HEADER), 0);
                (payload, len) = (&[], self.scratch.len());
            }
            head = &self.scratch;
        }
        if let Some(parts) = head.split_first_chunk()
            && cut.is_none()
            && (MIN_HEADER + 1..=port.sender.max_inline).contains(&len)
            && !frame.borrows(pool)
        {
            return port.sender.copy(parts, payload, len, work, pool);
        }
        let inside = header_len.unwrap_or(if head.len() <= MAX_HEADER {
            head.len()
        } else {
            MIN_HEADER
        });
        let (header, rest) = head.split_at(inside);
        if rest.is_empty() {
            return port
                .sender
                .point(header, payload, work, pool, &mut port.keys);
        }
        // The adapter reads only registered memory.
        let mut staged = pool.alloc(rest.len()).ok_or(Refusal::Full)?;
        pool.append(&mut staged, rest);
        let mut spans = [Span::default(); MAX_SPANS + 1];
        spans[0] = staged.span();
        spans[1..=payload.len()].copy_from_slice(payload);
        let posted =
            port.sender
                .point(header, &spans[..=payload.len()], work, pool, &mut port.keys);
        pool.release(staged);
        posted
    }
}
