//! Reads and writes: straight to the peer's memory where it has granted that, else in frames.
//! Atomics always go in frames, for the target's CPU to carry out.

use super::accounts::Counted;
use super::connection::{Connection, Context};
use super::grants::Grant;
use super::outgoing::{Body, Outgoing, Stage};
use super::request::Action;
use crate::atomic::{Descriptor, Operator};
use crate::buffer::Buffer;
use crate::completion::{Completion, Kind};
use crate::error::Fault;
use crate::memory::{Access, check};
use crate::operation::{MAX_INJECT, Remote};
use crate::options::Options;
use crate::provider::{Mechanism, Started, Transfer, Window};
use crate::wire::{DIRECT, Frame, Header, MAPPABLE, MAX_UNANSWERED};

/// How many of a peer's regions are remembered.
const MAX_GRANTS: usize = 1024;

fn mechanism(options: &Options, write: bool, len: usize) -> Mechanism {
    match if write {
        options.max_wr_osbypass_size
    } else {
        options.max_rd_osbypass_size
    } {
        _ if options.disable_osbypass => Mechanism::BulkOnly,
        None => Mechanism::Any,
        Some(limit) if len <= limit => Mechanism::Mapping,
        Some(_) => Mechanism::Bulk,
    }
}

fn describe(frame: Frame, id: usize, at: Remote, len: usize) -> Header {
    Header {
        key: at.key.into(),
        offset: at.offset.into(),
        len: (len as u64).into(),
        ..Header::new(frame, id as u32)
    }
}

/// The initiator's side.
impl Connection {
    /// False if the operation has to wait.
    pub fn start_access(
        &mut self,
        id: usize,
        at: Remote,
        write: bool,
        context: &mut Context<'_>,
    ) -> bool {
        let request = &self.operations[id].request;
        let (len, data) = (request.buffer.len(), request.how.data);
        if !self.has_room_for_access(data) {
            return false;
        }
        match self.try_direct(id, at, write, context) {
            Ok(Started::Unable) => {}
            Ok(Started::Busy | Started::Stale) => return false,
            Ok(started) => {
                self.credit.messages -= u64::from(data.is_some());
                if started == Started::Done {
                    self.end_transfer(id, Ok(()), context);
                } else {
                    self.operations[id].stage = Stage::Direct;
                    self.grants.pending.push_back(id);
                }
                return true;
            }
            Err(fault) => {
                self.finish(id, Some(fault), context);
                return true;
            }
        }
        if !self.grants.is_idle() || (write && !self.grants.is_settled()) {
            return false;
        }
        self.credit.messages -= u64::from(data.is_some());
        self.operations[id].stage = Stage::Framed;
        context.shared.counters.framed_bytes += len as u64;
        if write {
            self.grants.framed_writes += 1;
            self.queue_part(
                describe(Frame::Write, id, at, len).with_data(data),
                id,
                0,
                len,
            );
        } else {
            self.grants.framed_reads += 1;
            self.queue(describe(Frame::Read, id, at, len));
        }
        true
    }

    fn has_room_for_access(&self, data: Option<u64>) -> bool {
        (data.is_none() || self.credit.messages != 0)
            && self.grants.framed_reads + self.grants.framed_writes < MAX_UNANSWERED
    }

    /// False if the operation has to wait.
    pub fn start_atomic(
        &mut self,
        id: usize,
        at: Remote,
        atomic: Descriptor,
        context: &mut Context<'_>,
    ) -> bool {
        let (data, len) = (self.operations[id].request.how.data, atomic.values_len());
        if !(self.has_room_for_access(data) && self.grants.is_settled()) {
            return false;
        }
        self.credit.messages -= u64::from(data.is_some());
        self.grants.framed_writes += 1;
        self.operations[id].stage = Stage::Framed;
        context.shared.counters.atomics += 1;
        let header = Header {
            address: atomic.pack().into(),
            ..describe(Frame::Atomic, id, at, len).with_data(data)
        };
        self.queue_part(header, id, 0, len);
        true
    }

    fn try_direct(
        &mut self,
        id: usize,
        at: Remote,
        write: bool,
        context: &mut Context<'_>,
    ) -> Result<Started, Fault> {
        let is_contiguous = self.operations[id].request.buffer.is_contiguous();
        let Some(direct) = self.link.direct().filter(|_| is_contiguous) else {
            return Ok(Started::Unable);
        };
        let Some(&grant) = self.grants.held.get(&at.key) else {
            if self.grants.asked.is_none() {
                self.grants.asked = Some(at.key);
                self.queue(describe(Frame::Ask, id, at, 0));
            }
            return Ok(Started::Busy);
        };
        let local = &self.operations[id].request.buffer;
        let wanted = if write {
            Access::REMOTE_WRITE
        } else {
            Access::REMOTE_READ
        };
        // The target has the last word: the key may name another region by now.
        let is_allowed = check(
            grant.size,
            grant.access,
            at.offset,
            local.len() as u64,
            wanted,
        )
        .is_ok();
        let Some(window) = grant.window.filter(|_| is_allowed) else {
            return Ok(Started::Unable);
        };
        if self.grants.framed_reads + self.grants.framed_writes != 0 {
            // Frames in flight could be overtaken. Small operations simply follow them.
            return Ok(if local.len() <= MAX_INJECT {
                Started::Unable
            } else {
                Started::Busy
            });
        }
        let prefer = mechanism(&context.shared.options, write, local.len());
        match direct.start(
            Transfer {
                write,
                local,
                window,
                offset: at.offset,
                prefer,
            },
            &mut context.shared.counters,
        ) {
            Ok(Started::Stale) => {
                self.drop_grant(at.key);
                self.try_direct(id, at, write, context)
            }
            Ok(started) => Ok(started),
            Err(error) => {
                self.fail_link(&error);
                Err(Fault::PeerLost)
            }
        }
    }

    fn drop_grant(&mut self, key: u64) {
        if let Some(Grant {
            window: Some(window),
            ..
        }) = self.grants.held.remove(&key)
            && let Some(direct) = self.link.direct()
        {
            direct.release(window);
        }
    }

    fn end_transfer(&mut self, id: usize, result: Result<(), Fault>, context: &mut Context<'_>) {
        let request = &self.operations[id].request;
        if let (Action::Write(at), Some(data)) = (request.action, request.how.data) {
            match result {
                Ok(()) => self.queue(
                    describe(Frame::Notice, id, at, request.buffer.len()).with_data(Some(data)),
                ),
                Err(_) => self.credit.messages += 1,
            }
        }
        self.finish(id, result.err(), context);
    }

    #[inline(never)]
    pub fn collect_transfers(&mut self, context: &mut Context<'_>) -> bool {
        let mut moved = false;
        while let Some(&id) = self.grants.pending.front()
            && let Some(result) = self.link.direct().and_then(|direct| direct.finished())
        {
            self.grants.pending.pop_front();
            self.end_transfer(id, result, context);
            moved = true;
        }
        while self.grants.unconfirmed != 0 && self.grants.is_idle() {
            self.grants.unconfirmed -= 1;
            self.queue(Header::new(Frame::Revoked, 0));
        }
        moved
    }

    pub fn on_grant(&mut self, header: &Header, context: &mut Context<'_>) -> Option<()> {
        let key = self
            .grants
            .asked
            .take()
            .filter(|&key| key == header.key.get())?;
        if let Some(fault) = header.fault() {
            // The operation that asked is still first, unless it was cancelled.
            let uses_key = |id: &mut usize| matches!(self.operations[*id].request.action, Action::Read(at) | Action::Write(at) if at.key == key);
            if let Some(id) = self.backlog.pop_front_if(uses_key) {
                self.finish(id, Some(fault), context);
            }
            return Some(());
        }
        if self.grants.held.len() >= MAX_GRANTS {
            self.drop_grant(*self.grants.held.keys().next()?);
        }
        let (size, access) = (
            header.len.get(),
            Access::from_bits(header.offset.get().try_into().ok()?)?,
        );
        header.address.get().checked_add(size)?;
        let window = Window {
            address: header.address.get(),
            token: header.data.get(),
            mappable: header.has(MAPPABLE),
        };
        let window = header.has(DIRECT).then_some(window);
        if let Some(window) = window {
            self.link.direct()?.admit(window, size, access);
        }
        self.grants.held.insert(
            key,
            Grant {
                size,
                access,
                window,
            },
        );
        Some(())
    }

    pub fn on_revoke(&mut self, key: u64) {
        self.drop_grant(key);
        self.grants.unconfirmed += 1;
    }
}

/// The target's side.
impl Connection {
    pub fn on_ask(&mut self, key: u64, context: &mut Context<'_>) {
        let mut answer = Header {
            key: key.into(),
            ..Header::new(Frame::Grant, 0)
        };
        let Some(region) = context.shared.regions.get(&key) else {
            return self.queue(answer.with_fault(Some(Fault::BadKey)));
        };
        answer.len = (region.memory.len as u64).into();
        answer.offset = u64::from(region.access.bits()).into();
        // Only what comes in frames can be counted.
        let is_counted = region.counter.is_some()
            || [Counted::RemoteWrites, Counted::RemoteReads]
                .iter()
                .any(|&counted| context.accounts.counter(counted).is_some());
        if !region.access.is_empty()
            && !is_counted
            && let Some(direct) = self.link.direct()
        {
            if let Some((earlier, _)) = self.grants.given.get(&key) {
                direct.revoke(Some(*earlier));
            }
            if let Some(window) = direct.grant(region) {
                answer.flags = DIRECT | if window.mappable { MAPPABLE } else { 0 };
                answer.address = window.address.into();
                answer.data = window.token.into();
                self.grants
                    .given
                    .insert(key, (window, region.memory.clone()));
            }
        }
        self.queue(answer);
    }

    pub fn on_revoked(&mut self) -> Option<()> {
        self.grants.retired.pop_front().map(drop)
    }

    pub fn on_read(&mut self, header: &Header, context: &mut Context<'_>) {
        let (key, id) = (header.key.get(), header.id.get());
        let done = Header::new(Frame::Done, id);
        let source = context.shared.resolve(
            key,
            header.offset.get(),
            header.len.get(),
            Access::REMOTE_READ,
        );
        let counter = context.accounts.counter(Counted::RemoteReads);
        context.shared.count(counter, source.is_ok());
        match source {
            Ok(buffer) => {
                self.count_data(buffer.len());
                let reply = Header {
                    len: header.len,
                    ..Header::new(Frame::Reply, id)
                };
                for (header, body) in [(reply, Body::Buffer(buffer)), (done, Body::None)] {
                    self.outgoing.push_back(Outgoing {
                        key: Some(key),
                        ..Outgoing::new(header, body)
                    });
                }
            }
            Err(fault) => self.queue(done.with_fault(Some(fault))),
        }
    }

    pub fn on_atomic(
        &mut self,
        header: &Header,
        atomic: Descriptor,
        values: &[u8],
        context: &mut Context<'_>,
    ) {
        let (id, len) = (header.id.get(), u64::from(atomic.len));
        let mut wanted = Access::empty();
        wanted.set(Access::REMOTE_WRITE, atomic.operator != Operator::Read);
        wanted.set(
            Access::REMOTE_READ,
            atomic.fetches || atomic.operator == Operator::Read,
        );
        let target = context
            .shared
            .resolve(header.key.get(), header.offset.get(), len, wanted);
        if let Ok(target) = &target {
            // SAFETY: `resolve` has checked the range, and that it is writable if that is needed.
            let earlier = unsafe { atomic.apply(target.start(), values) };
            if atomic.fetches {
                let reply = Header {
                    len: len.into(),
                    ..Header::new(Frame::Reply, id)
                };
                self.outgoing
                    .push_back(Outgoing::new(reply, Body::Buffer(Buffer::owning(earlier))));
            }
        }
        let header = Header {
            len: len.into(),
            ..*header
        };
        self.report_remote(Kind::RemoteAtomic, &header, target.is_ok(), context);
        self.queue(Header::new(Frame::Done, id).with_fault(target.err()));
    }

    /// Counts a peer's write or atomic, and gives it a completion if it carried data and succeeded.
    pub fn report_remote(
        &mut self,
        kind: Kind,
        header: &Header,
        succeeded: bool,
        context: &mut Context<'_>,
    ) {
        let atomic =
            Descriptor::unpack(header.address.get()).filter(|_| kind == Kind::RemoteAtomic);
        let counted = match atomic {
            Some(atomic) if atomic.fetches => Counted::RemoteReads,
            _ => Counted::RemoteWrites,
        };
        context
            .shared
            .count(context.accounts.counter(counted), succeeded);
        if succeeded && atomic.is_none_or(|atomic| atomic.operator != Operator::Read) {
            let region = context.shared.regions.get(&header.key.get());
            context
                .shared
                .count(region.and_then(|region| region.counter), true);
        }
        match header.completion_data() {
            None => {}
            Some(data) if succeeded && !context.accounts.closing => {
                let completion = Completion {
                    len: header.len.get() as usize,
                    offset: header.offset.get() as usize,
                    data: Some(data),
                    peer: self.peer,
                    ..Completion::new(kind, 0)
                };
                context.shared.queues[context.accounts.bound.receive_queue]
                    .push(completion, Some(self.window.read_count.clone()));
            }
            Some(_) => self.window.consumed.messages += 1,
        }
    }

    /// Stops all use of a region. False if the peer may still be copying.
    pub fn withdraw(&mut self, key: u64, context: &mut Context<'_>) -> bool {
        self.reader.withdraw(key);
        for frame in self
            .outgoing
            .iter_mut()
            .filter(|frame| frame.key == Some(key))
        {
            match &frame.body {
                Body::Buffer(buffer) => frame.body = Body::Zeros(buffer.len()),
                Body::None if frame.sent == 0 => {
                    frame.header = frame.header.with_fault(Some(Fault::BadKey))
                }
                _ => {}
            }
        }
        let Some((window, memory)) = self.grants.given.remove(&key) else {
            return true;
        };
        let is_quiet = self
            .link
            .direct()
            .is_none_or(|direct| direct.revoke(Some(window)));
        self.grants.retired.push_back(memory);
        self.queue(Header {
            key: key.into(),
            ..Header::new(Frame::Revoke, 0)
        });
        self.transmit(context);
        is_quiet
    }
}
