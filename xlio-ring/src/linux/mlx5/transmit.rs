//! From a frame to the form of descriptor that suits it.

use super::descriptor::{Head, MIN_HEADER, Work};
use super::form::Form;
use super::sender::{MAX_HEADER, MAX_SPANS, Refusal};
use super::{Mlx5Ring, first};
use crate::offload::network_offset;
use crate::{Offload, Span, TxError, TxFrame};

impl Mlx5Ring {
    /// What a stack mostly sends has short ways: one packet, with its headers in the head.
    #[inline(always)]
    pub(super) fn send(&mut self, frame: &TxFrame<'_>) -> Result<(), TxError> {
        let [span] = frame.payload else {
            return self.send_unusual(frame);
        };
        match self.data_form.head(frame) {
            None => self.send_new_form(frame),
            Some(_) if span.len() > self.data_form.max_payload => self.send_any(frame),
            Some(head) if span.len() < self.data_form.min_pointed => {
                self.send_copy(frame, span, head)
            }
            Some(head) => self.send_pointer(frame, span, head),
        }
    }

    #[inline(never)]
    fn send_pointer(
        &mut self,
        frame: &TxFrame<'_>,
        span: &Span,
        head: Head<'_>,
    ) -> Result<(), TxError> {
        let port = first(&mut self.ports);
        let sent =
            (port.sender).point_short(head, *span, &self.data_form, &mut self.pool, &port.keys);
        sent.map_or_else(|| self.send_any(frame), Ok)
    }

    #[inline(never)]
    fn send_copy(
        &mut self,
        frame: &TxFrame<'_>,
        span: &Span,
        head: Head<'_>,
    ) -> Result<(), TxError> {
        let sender = &mut first(&mut self.ports).sender;
        let sent = (self.pool.own_bytes(*span))
            .and_then(|payload| sender.copy_short(head, payload, &self.data_form));
        sent.map_or_else(|| self.send_any(frame), Ok)
    }

    #[inline(never)]
    fn send_new_form(&mut self, frame: &TxFrame<'_>) -> Result<(), TxError> {
        let Some(form) = Form::of(frame, self.plain_limit, self.ports[0].sender.max_inline) else {
            return self.send_any(frame);
        };
        self.data_form = form;
        self.send(frame)
    }

    /// Acknowledgements have a form of their own, so that they do not displace that of the data.
    #[inline(never)]
    fn send_unusual(&mut self, frame: &TxFrame<'_>) -> Result<(), TxError> {
        if frame.payload.is_empty() {
            let (sender, form) = (&mut first(&mut self.ports).sender, &mut self.bare_form);
            if form.head(frame).is_none() {
                *form = Form::of(frame, self.plain_limit, sender.max_inline).unwrap_or(*form);
            }
            if let Some(head) = form.head(frame)
                && form.min_pointed > 0
                && sender.copy_short(head, &[], form).is_some()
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
        let mut refusal = self.post_or_bounce(index, frame, len, cut).err();
        if let Some(Refusal::Full) = refusal {
            self.ports[index].sender.flush();
            self.reap(index);
            if !self.has_failed {
                refusal = self.post_or_bounce(index, frame, len, cut).err();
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
    ) -> Result<(), Refusal> {
        match (self.post(index, frame, len, cut), &mut self.bounce) {
            (Err(Refusal::Registration(_)), Some(bounce)) => {
                let payload = [bounce
                    .copy(frame.payload, &mut self.pool)
                    .ok_or(Refusal::Full)?];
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
