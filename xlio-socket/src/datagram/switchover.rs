//! Moving a flow to a ring that gets only copies of it, so that each datagram is read once.
//!
//! Linux shows a datagram to the ring first, and to the shadow's filter some time later. Neither can tell
//! what the other did with it, so the move has three steps, with a [grace period](crate::grace_period) between them:
//!
//! 1. The ring *listens*, and its [`Copies`] are held back. The program goes on reading from the shadow,
//!    and each read cancels a copy with the same sender and bytes.
//! 2. Every datagram that missed the ring has now reached the shadow, which gets its filter. Later copies go to
//!    the program. Once the shadow is empty, so do those that no read has cancelled: the filter drops their originals.
//! 3. Every datagram that missed the filter has now reached the shadow too. One that came after its copy
//!    was released has been discarded.
//!
//! Senders repeat themselves, so a datagram from before step 1 may cancel the copy of one that the filter
//! drops. The shadow then counts more drops than the ring has delivered, and step 3 delivers that many of the
//! cancelled copies after all. It does not after an overflow: those drops look the same, and the program
//! would read twice what no sender had repeated.

use std::net::SocketAddr;

use rustix::io::Errno;
use xlio_host::{Shadow, address, canonical, clock};
use xlio_netstack::{Readiness, UdpStack};
use xlio_ring::{Flow, Ring};

use super::Datagrams;
use super::attachment::Unread;
use super::copies::{Copies, Read};
use super::overlap;
use super::senders::{covers, flow};
use crate::call_stack::on_large_stack;
use crate::{Incoming, Received, grace_period, kernel};

/// Names no owner, so that a copy which is held back wakes nobody.
const NO_TOKEN: u64 = u64::MAX;
/// How often step 3 compares the counts. A datagram between the ring and the shadow spoils a comparison.
const COMPARISONS: usize = 32;

/// The flows that are at one step of the move.
#[derive(Default)]
pub(super) struct Switchover {
    copies: Copies,
    /// The number of the grace period that ends this step, once it has been asked for.
    grace_period: Option<u64>,
    /// Reads were not matched while an engine was paused, so step 1 has to start again.
    has_missed_reads: bool,
    /// The engines' count of drops at step 1, unless the shadow has overflowed since.
    engine_drops: Option<u64>,
}

impl Datagrams {
    #[inline]
    pub(super) fn is_switching(&self) -> bool {
        self.listening.is_some() || self.filtered.is_some()
    }

    /// Step 1: has an attachment listen to these flows, and no others. Call
    /// [`await_grace_period`](Self::await_grace_period) afterwards.
    pub(super) fn listen(&mut self, shadow: Shadow<'_>, position: usize, wanted: &[Flow]) {
        let attachment = &mut self.attachments[position];
        if attachment.listening.is_empty() && wanted.is_empty() {
            return;
        }
        let Some(mut engine) = attachment.interface.engine() else {
            return;
        };
        let buffer = self.settings.buffer;
        let id =
            *(attachment.held).get_or_insert_with(|| engine.stack_mut().udp_open(buffer, NO_TOKEN));
        engine.stack_mut().udp(id).set_buffer(buffer);
        let dropped =
            Vec::from_iter((attachment.listening).extract_if(.., |it| !wanted.contains(it)));
        for flow in &dropped {
            engine.unsteer(*flow);
            engine.stack_mut().udp(id).unbind(flow.local, flow.remote);
        }
        let mut added = wanted.to_vec();
        // Housekeeping comes back for the flows whose rules are not ready.
        added.retain(|flow| !attachment.listening.contains(flow) && engine.prepare(flow));
        if !added.is_empty() {
            // The program may have read what the ring has of them so far.
            engine.wait_for_frames();
            engine.drain();
        }
        // A flow that the ring refuses, such as multicast on xdp, is heard through the shadow.
        added.retain(|&flow| engine.steer(shadow, flow).is_ok());
        for flow in &added {
            // It fails only for a flow of two families, which no ring steers.
            let _ = engine.stack_mut().udp(id).bind(flow.local, flow.remote);
        }
        attachment.listening.extend(&added);
        if let Some(id) = attachment.held.take_if(|_| attachment.listening.is_empty()) {
            engine.stack_mut().udp(id).remove();
        }
        drop(engine);
        if !added.is_empty() {
            let mut step = self.listening.take().unwrap_or_else(|| self.begin(shadow));
            step.grace_period = None;
            self.listening = Some(step);
        }
        if self.attachments.iter().all(|it| it.listening.is_empty()) {
            self.listening = None;
        }
        self.hold_copies();
        if let Some(step) = self.listening.as_mut().filter(|_| !dropped.is_empty()) {
            let index = self.attachments[position].index;
            step.copies.retain(|datagram, interface| {
                let flow = flow(datagram.destination, datagram.source);
                interface != index || !dropped.iter().any(|it| covers(it, &flow))
            });
        }
    }

    fn begin(&mut self, shadow: Shadow<'_>) -> Box<Switchover> {
        if self.filtered.is_none() {
            // Earlier overflows are no part of this move.
            let unexplained = self.undropped(shadow, 1).min(0).unsigned_abs();
            self.expected_drops = self.expected_drops.wrapping_add(unexplained);
        }
        Box::new(Switchover {
            engine_drops: self.engine_drops(),
            ..Switchover::default()
        })
    }

    /// Asks for the grace period that ends step 1. With `XLIO_ALWAYS_ADOPT=1` or `XLIO_ADOPT_AFTER=0` the
    /// move must be made in this call, which therefore waits and takes step 2.
    pub(super) fn await_grace_period(&mut self, shadow: Shadow<'_>) {
        if (self.listening.as_ref()).is_none_or(|it| it.grace_period.is_some()) {
            return;
        }
        if self.runtime.options().prefers_faster_path() {
            let number = self.request_grace_period();
            (self.listening.iter_mut()).for_each(|it| it.grace_period = number);
        } else {
            grace_period::wait();
            self.finish_switchover(shadow);
            self.filter(shadow);
        }
    }

    fn request_grace_period(&self) -> Option<u64> {
        let context = &self.runtime.context;
        let number = self.attachments.iter().find_map(|it| {
            let engine = it.interface.engine()?;
            Some(context.grace_periods.request(engine.owners.get(it.token)?))
        });
        context.housekeeper.wake();
        number
    }

    fn is_over(&self, step: &Switchover) -> bool {
        (step.grace_period).is_some_and(|it| self.runtime.context.grace_periods.has_ended(it))
    }

    /// Takes the steps that are due, after a grace period or a read from the shadow.
    pub(crate) fn continue_switchover(&mut self, shadow: Shadow<'_>) {
        if let Some(step) = &self.filtered {
            let is_over = self.is_over(step);
            let has_work = step.copies.has_unmatched() || is_over;
            let may_match = step.copies.has_unmatched() || step.copies.has_released();
            // What the shadow still holds may be the original of a copy, so the program reads that first.
            let is_readable = || kernel::readiness(shadow).contains(Readiness::READABLE);
            if !has_work || may_match && is_readable() {
                return;
            }
            match is_over {
                true => on_large_stack(|| self.finish_switchover(shadow)),
                false => on_large_stack(|| self.release()),
            }
        }
        if self.filtered.is_none() && (self.listening.as_ref()).is_some_and(|it| self.is_over(it)) {
            on_large_stack(|| self.filter(shadow));
        }
    }

    /// Takes in the copies of all that has reached the shadow so far.
    fn hold_copies(&mut self) {
        let Some(step) = &mut self.listening else {
            return;
        };
        for attachment in self.attachments.iter().filter(|it| it.held.is_some()) {
            if let Some(mut engine) = attachment.interface.engine() {
                step.has_missed_reads |= engine.is_paused(clock::now());
                for copy in attachment.take_held(&mut engine) {
                    step.copies.add(copy, self.settings.buffer);
                }
            }
        }
    }

    /// Step 2.
    fn filter(&mut self, shadow: Shadow<'_>) {
        self.hold_copies();
        let Some(mut step) = self.listening.take() else {
            return;
        };
        if std::mem::take(&mut step.has_missed_reads) {
            (step.copies, step.grace_period) = (Copies::default(), self.request_grace_period());
            self.listening = Some(step);
            return;
        }
        step.engine_drops.take_if(|_| self.undropped(shadow, 1) < 0);
        let listening = (self.attachments.iter())
            .flat_map(|it| it.listening.iter().map(|&flow| (it.index, flow)));
        let flows = Vec::from_iter(self.copied().into_iter().chain(listening));
        if let Err(error) = xlio_host::filter::drop_copies(shadow, &flows) {
            let local = self.settings.local;
            tracing::info!("udp local={local} path=kernel reason=no room for its filter: {error}");
            return (0..self.attachments.len()).for_each(|it| self.listen(shadow, it, &[]));
        }
        for attachment in &mut self.attachments {
            let Some(mut engine) = attachment.interface.engine() else {
                continue;
            };
            for copy in attachment.take_held(&mut engine) {
                step.copies.add(copy, self.settings.buffer);
            }
            if let Some(id) = attachment.held.take() {
                engine.stack_mut().udp(id).remove();
            }
            for flow in attachment.listening.drain(..) {
                let _ = (engine.stack_mut().udp(attachment.id)).bind(flow.local, flow.remote);
                attachment.flows.push(flow);
            }
        }
        self.backlog = true;
        if step.copies.has_unmatched() || step.copies.has_matched() {
            step.grace_period = self.request_grace_period();
            self.filtered = Some(step);
            self.continue_switchover(shadow);
        }
    }

    /// Gives the program the copies that no read has cancelled.
    fn release(&mut self) {
        if let Some(step) = &mut self.filtered {
            let released = step.copies.release();
            self.deliver(released);
        }
    }

    /// Puts datagrams at the front of the queues.
    fn deliver(&self, unread: Vec<Unread>) {
        for attachment in &self.attachments {
            if unread.iter().any(|it| it.interface == attachment.index) {
                attachment.put_back(&unread);
                attachment.notify();
            }
        }
    }

    /// Step 3. A hand-back or a further change of the filter cannot wait until the program has emptied the
    /// shadow, so the copies are then matched with what it still holds.
    pub(super) fn finish_switchover(&mut self, shadow: Shadow<'_>) {
        let Some(mut step) = self.filtered.take() else {
            return;
        };
        if step.copies.has_unmatched() {
            overlap::peek_all(shadow, |source, bytes| {
                step.copies.match_read(self.read(source, bytes, false));
            });
            self.deliver(step.copies.release());
        }
        if step.copies.has_matched() {
            let missing = self.undropped(shadow, COMPARISONS).min(0).unsigned_abs();
            if self.are_counts_exact(step.engine_drops) {
                self.deliver(step.copies.into_last_matched(missing as usize));
            }
        }
    }

    /// How many more datagrams the rings have delivered than the shadow has dropped: the least result of
    /// some comparisons. Below 0, the shadow has dropped datagrams that the program will not get.
    fn undropped(&self, shadow: Shadow<'_>, comparisons: usize) -> i32 {
        let (mut unread, mut copied) = (Vec::new(), self.expected_drops);
        let compare = |_| {
            // In this order, every drop that is counted is of a datagram that is counted.
            let (drops, known) = (shadow.drops(), unread.len());
            self.take_unread(&mut unread, false);
            let new = unread[known..].iter().filter(|it| it.is_copied).count();
            copied = copied.wrapping_add(new as u32);
            copied.wrapping_sub(drops) as i32
        };
        let fewest = (0..comparisons).map(compare).min().unwrap_or(0);
        self.attachments.iter().for_each(|it| it.put_back(&unread));
        fewest
    }

    /// Whether [`undropped`](Self::undropped) can be trusted. An overflow takes a datagram from only the
    /// ring or only the shadow.
    fn are_counts_exact(&self, engine_drops: Option<u64>) -> bool {
        engine_drops.is_some() && engine_drops == self.engine_drops()
    }

    /// `None` while an engine is paused, and so has yet to count what is in its ring.
    fn engine_drops(&self) -> Option<u64> {
        let engines = (self.attachments.iter()).filter_map(|it| it.interface.engine());
        let drops = engines.map(|mut engine| {
            let counters = engine.stack().counters();
            let drops =
                engine.ring().stats().rx_drops + counters.udp_overflows + counters.no_memory;
            (!engine.is_paused(clock::now())).then_some(drops)
        });
        drops.sum()
    }

    fn read<'a>(&self, source: SocketAddr, bytes: &'a [u8], is_truncated: bool) -> Read<'a> {
        Read {
            source,
            bytes,
            is_truncated,
            may_be_joined: self.settings.wanted.has_gro(),
        }
    }

    /// A receive from the shadow during the move.
    #[cold]
    pub(super) fn receive_and_match(
        &mut self,
        shadow: Shadow<'_>,
        message: &mut Incoming<'_, '_>,
    ) -> Result<Received, Errno> {
        let result = loop {
            let mut name = [0; size_of::<libc::sockaddr_in6>()];
            let mut named = Incoming {
                data: &mut *message.data,
                name: &mut name,
                control: &mut *message.control,
                flags: message.flags,
            };
            let received = match kernel::recv(shadow, &mut named) {
                Ok(received) => received,
                error => break error,
            };
            if on_large_stack(|| self.match_original(shadow, &named, received)) {
                let name = name.iter().take(received.name_len);
                (message.name.iter_mut().zip(name)).for_each(|(to, from)| *to = *from);
                break Ok(received);
            }
        };
        self.continue_switchover(shadow);
        result
    }

    /// Cancels the copy of what a receive has got from the shadow. False if it is too late: the copy has
    /// been released, so this original must be discarded.
    fn match_original(
        &mut self,
        shadow: Shadow<'_>,
        got: &Incoming<'_, '_>,
        received: Received,
    ) -> bool {
        let Some(source) = address::parse(got.name).map(canonical) else {
            return true;
        };
        let mut bytes = Vec::new();
        for part in got.data.iter() {
            bytes.extend_from_slice(&part[..part.len().min(received.len - bytes.len())]);
        }
        let read = self.read(source, &bytes, received.flags & libc::MSG_TRUNC != 0);
        let is_peek = got.flags & libc::MSG_PEEK != 0;
        self.hold_copies();
        let mut steps = self.filtered.iter_mut().chain(&mut self.listening);
        // What this host loops back passes the filter, and the stack refuses any copy of it.
        if !is_peek && steps.any(|it| it.copies.match_read(read))
            || self.senders.own.contains(&source.ip())
        {
            return true;
        }
        let Some(step) = &mut self.filtered else {
            return true;
        };
        let (count, engine_drops) = (step.copies.match_released(read), step.engine_drops);
        // If the shadow has dropped every original, this is another datagram that only looks the same.
        if count == 0 || self.undropped(shadow, 1) <= 0 && self.are_counts_exact(engine_drops) {
            return true;
        }
        self.expected_drops = self.expected_drops.wrapping_sub(count as u32);
        if is_peek {
            let _ = rustix::net::recv(shadow, &mut [0; 0], rustix::net::RecvFlags::DONTWAIT);
        }
        false
    }
}
