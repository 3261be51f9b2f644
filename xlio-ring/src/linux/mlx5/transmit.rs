//! Chooses the WQE for a frame.
//!
//! A frame that fits the last [template](super::template) takes a fast path: all inline if it is short,
//! and otherwise with one data segment. `send_any` handles segmentation, VLANs, bonds and the rest.

use super::sq::{MAX_HEADER, MAX_SPANS, PostError};
use super::template::WqeTemplate;
use super::wqe::{EthOffloads, Head, MIN_HEADER};
use super::{Mlx5Ring, first};
use crate::offload::network_offset;
use crate::{Offload, Span, TxError, TxFrame};

impl Mlx5Ring {
    #[inline(always)]
    pub(super) fn send(&mut self, frame: &TxFrame<'_>) -> Result<(), TxError> {
        let [span] = frame.payload else {
            return self.send_without_one_span(frame);
        };
        match self.data_template.head(frame) {
            None => self.send_new_template(frame),
            Some(_) if span.len() > self.data_template.max_payload => self.send_any(frame),
            Some(head) if span.len() < self.data_template.min_gathered => {
                self.send_inline(frame, span, head)
            }
            Some(head) => self.send_gather(frame, span, head),
        }
    }

    #[inline(never)]
    fn send_gather(
        &mut self,
        frame: &TxFrame<'_>,
        span: &Span,
        head: Head<'_>,
    ) -> Result<(), TxError> {
        let port = first(&mut self.ports);
        let sent = (port.sq).post_gather_fast(
            head,
            *span,
            &self.data_template,
            &mut self.pool,
            &port.keys,
        );
        sent.map_or_else(|| self.send_any(frame), Ok)
    }

    #[inline(never)]
    fn send_inline(
        &mut self,
        frame: &TxFrame<'_>,
        span: &Span,
        head: Head<'_>,
    ) -> Result<(), TxError> {
        let sq = &mut first(&mut self.ports).sq;
        let sent = (self.pool.own_bytes(*span))
            .and_then(|payload| sq.post_inline_fast(head, payload, &self.data_template));
        sent.map_or_else(|| self.send_any(frame), Ok)
    }

    #[inline(never)]
    fn send_new_template(&mut self, frame: &TxFrame<'_>) -> Result<(), TxError> {
        let Some(template) =
            WqeTemplate::of(frame, self.fast_path_limit, self.ports[0].sq.max_inline)
        else {
            return self.send_any(frame);
        };
        self.data_template = template;
        self.send(frame)
    }

    /// Acknowledgements have a template of their own, so that they do not displace that of the data.
    #[inline(never)]
    fn send_without_one_span(&mut self, frame: &TxFrame<'_>) -> Result<(), TxError> {
        if frame.payload.is_empty() {
            let (sq, template) = (&mut first(&mut self.ports).sq, &mut self.ack_template);
            if template.head(frame).is_none() {
                *template = WqeTemplate::of(frame, self.fast_path_limit, sq.max_inline)
                    .unwrap_or(*template);
            }
            if let Some(head) = template.head(frame)
                && template.min_gathered > 0
                && sq.post_inline_fast(head, &[], template).is_some()
            {
                return Ok(());
            }
        }
        self.send_any(frame)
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
            self.rx.stats.tx_drops += 1;
            return Ok(());
        };
        let mut error = self.post_or_bounce(index, frame, len, cut).err();
        if let Some(PostError::Full) = error {
            self.ports[index].sq.flush();
            self.reap(index);
            if !self.has_failed {
                error = self.post_or_bounce(index, frame, len, cut).err();
            }
        }
        match error {
            None => Ok(()),
            Some(PostError::Full) => {
                self.ports[index].sq.awaited = true;
                Err(TxError::Full)
            }
            Some(PostError::Stale) => Err(TxError::Malformed),
            Some(PostError::Registration(error)) => {
                self.fail(format_args!(
                    "{error}: raise `ulimit -l`, or grant CAP_IPC_LOCK"
                ));
                self.rx.stats.tx_drops += 1;
                Ok(())
            }
        }
    }

    fn post_or_bounce(
        &mut self,
        index: usize,
        frame: &TxFrame<'_>,
        len: usize,
        cut: Option<Offload>,
    ) -> Result<(), PostError> {
        match (self.post(index, frame, len, cut), &mut self.bounce) {
            (Err(PostError::Registration(_)), Some(bounce)) => {
                let payload = [bounce
                    .copy(frame.payload, &mut self.pool)
                    .ok_or(PostError::Full)?];
                self.post(
                    index,
                    &TxFrame::new(frame.head, &payload, frame.offload),
                    len,
                    cut,
                )
            }
            (result, _) => result,
        }
    }

    fn post(
        &mut self,
        index: usize,
        frame: &TxFrame<'_>,
        mut len: usize,
        cut: Option<Offload>,
    ) -> Result<(), PostError> {
        let (port, pool) = (&mut self.ports[index], &mut self.pool);
        let offloads = EthOffloads {
            checksums: frame.offload.is_some(),
            segment_size: cut.map_or(0, |cut| cut.segment_size),
        };
        let mut header_len = cut.map(|cut| usize::from(cut.header_len));
        let (mut head, mut payload) = (frame.head, frame.payload);
        if self.vlan.is_some() || head.len() < MIN_HEADER {
            self.scratch.clear();
            self.scratch.extend(&head[..12]);
            if let Some(vlan) = self.vlan {
                (self.scratch).extend(
                    [vlan.protocol, vlan.id]
                        .map(u16::to_be_bytes)
                        .as_flattened(),
                );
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
        if let Some((header, rest)) = head.split_first_chunk()
            && cut.is_none()
            && (MIN_HEADER + 1..=port.sq.max_inline).contains(&len)
            && !frame.borrows(pool)
        {
            return port
                .sq
                .post_inline(header, rest, payload, len, offloads, pool);
        }
        let inside = header_len.unwrap_or(if head.len() <= MAX_HEADER {
            head.len()
        } else {
            MIN_HEADER
        });
        let (header, rest) = head.split_at(inside);
        if rest.is_empty() {
            return port
                .sq
                .post_gather(header, payload, offloads, pool, &mut port.keys);
        }
        // The adapter reads only registered memory.
        let mut staged = pool.alloc(rest.len()).ok_or(PostError::Full)?;
        pool.append(&mut staged, rest);
        let mut spans = [Span::default(); MAX_SPANS + 1];
        spans[0] = staged.span();
        spans[1..=payload.len()].copy_from_slice(payload);
        let posted = port.sq.post_gather(
            header,
            &spans[..=payload.len()],
            offloads,
            pool,
            &mut port.keys,
        );
        pool.release(staged);
        posted
    }
}
