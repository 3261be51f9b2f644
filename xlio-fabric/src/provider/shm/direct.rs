//! Copying straight to and from a peer's memory: through a mapping of its file, or with
//! `process_vm_writev` and `process_vm_readv`.
//!
//! The peer's permission is a *lease*, a word in the segment that holds a ticket for as long as
//! the memory may be touched.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::fence;
use std::time::{Duration, Instant};

use xlio_shm::{Mapping, cannot_shrink, unix};

use super::ShmLink;
use super::lease::{current_copy, end_lease, under_lease};
use super::segment::{LEASES, WHOLE_LINK};
use crate::buffer::Buffer;
use crate::copy::{UNCACHED_FROM, uncached};
use crate::memory::{Access, Exposed, protection};
use crate::provider::{Direct, Link, Mechanism, Started, Transfer, Window};
use crate::statistics::Counters;

/// How much is copied before the lease is looked at again.
const STRIDE: usize = 2 << 20;

/// A token's lease and ticket. Leases are reused in turn, which only makes the peer ask again.
fn lease(token: u64) -> (usize, u64) {
    match token {
        0 => (0, WHOLE_LINK),
        _ => (1 + (token % (LEASES as u64 - 1)) as usize, token),
    }
}

impl ShmLink {
    /// Runs `copy` on each stride of a transfer, while the lease holds.
    fn leased(
        &self,
        transfer: &Transfer<'_>,
        copy: impl Fn(usize, usize) -> io::Result<()>,
    ) -> io::Result<Started> {
        let Some(segment) = &self.segment else {
            return Ok(Started::Unable);
        };
        let (index, ticket) = lease(transfer.window.token);
        let len = transfer.local.len();
        for at in (0..len.max(1)).step_by(STRIDE) {
            let stride = || copy(at, (len - at).min(STRIDE));
            match under_lease(
                &*segment.ours().copying,
                &segment.theirs().leases[index],
                ticket,
                stride,
            ) {
                Some(result) => result?,
                None => return Ok(Started::Stale),
            }
        }
        Ok(Started::Done)
    }

    fn through_mapping(
        &self,
        transfer: &Transfer<'_>,
        counters: &mut Counters,
    ) -> io::Result<Started> {
        let (offset, len) = (transfer.offset as usize, transfer.local.len());
        let mapping = self.mappings.get(&transfer.window.token);
        let is_inside = |size: usize| offset <= size && len <= size - offset;
        // A file that the peer has cut short must be its trouble, not our SIGBUS.
        let is_whole = |file: &OwnedFd| {
            rustix::fs::fstat(file).is_ok_and(|now| is_inside(now.st_size as usize))
        };
        let Some((mapping, _)) = mapping.filter(|(mapping, file)| {
            is_inside(mapping.len()) && file.as_ref().is_none_or(is_whole)
        }) else {
            return Ok(Started::Unable);
        };
        let is_uncached = transfer.write && len >= UNCACHED_FROM && !self.settings.system_memcpy;
        let started = self.leased(transfer, |at, len| {
            // SAFETY: the range is inside the buffer and the mapping, which is writable if the
            // grant allows writes.
            unsafe {
                let (local, remote) = (
                    transfer.local.start().add(at),
                    mapping.start().add(offset + at),
                );
                match (transfer.write, is_uncached) {
                    (true, true) => uncached(local, remote, len),
                    (true, false) => xlio_shm::copy(local, remote, len),
                    (false, _) => xlio_shm::copy(remote, local, len),
                }
            }
            Ok(())
        })?;
        if started == Started::Done {
            counters.mapped_bytes += len as u64;
            counters.uncached_bytes += if is_uncached { len as u64 } else { 0 };
        }
        Ok(started)
    }

    fn through_kernel(&mut self, transfer: &Transfer<'_>, counters: &mut Counters) -> Started {
        let Some(process) = self.process.filter(|&process| self.is_peer(process)) else {
            return Started::Unable;
        };
        let call = if transfer.write {
            libc::process_vm_writev
        } else {
            libc::process_vm_readv
        };
        let result = self.leased(transfer, |at, len| {
            let address = transfer
                .window
                .address
                .wrapping_add(transfer.offset)
                .wrapping_add(at as u64);
            let local = libc::iovec {
                iov_base: transfer.local.start().wrapping_add(at).cast(),
                iov_len: len,
            };
            let remote = libc::iovec {
                iov_base: address as *mut _,
                iov_len: len,
            };
            // SAFETY: the local range is inside the buffer; the kernel checks the other.
            match unsafe { call(process, &local, 1, &remote, 1, 0) } {
                -1 => Err(io::Error::last_os_error()),
                copied if copied as usize == len => Ok(()),
                _ => Err(io::ErrorKind::UnexpectedEof.into()),
            }
        });
        match result {
            Ok(started) => {
                counters.bulk_bytes += if started == Started::Done {
                    transfer.local.len() as u64
                } else {
                    0
                };
                started
            }
            Err(error) => {
                tracing::debug!(%error, "cannot reach the peer's memory; copying through the ring from now on");
                self.process = None;
                Started::Unable
            }
        }
    }
}

impl Direct for ShmLink {
    fn grant(&mut self, region: &Exposed) -> Option<Window> {
        self.tickets += 1;
        let (index, token) = lease(self.tickets);
        self.segment.as_ref()?.ours().leases[index].store(token, Release);
        let mappable = region
            .memory
            .file
            .as_ref()
            .is_some_and(|file| unix::send(&self.socket, token, &[file.as_fd()]).is_ok());
        Some(Window {
            address: region.memory.address as u64,
            token,
            mappable,
        })
    }

    fn admit(&mut self, window: Window, size: u64, access: Access) {
        if !window.mappable {
            return;
        }
        // The file was sent before the grant.
        self.on_readable();
        if let Some((token, file)) = self.files.pop_front()
            && token == window.token
            && let Ok(mapping) = Mapping::file(
                &file,
                size as usize,
                protection(access.contains(Access::REMOTE_WRITE)),
            )
        {
            // Beyond this, a region is more likely sparse than used from end to end.
            if size <= 64 << 20 {
                mapping.populate();
            }
            let is_sealed = cannot_shrink(&file);
            self.mappings
                .insert(token, (mapping, (!is_sealed).then_some(file)));
        } else {
            self.mappings.remove(&window.token);
        }
    }

    fn release(&mut self, window: Window) {
        self.mappings.remove(&window.token);
    }

    fn revoke(&mut self, window: Option<Window>) -> bool {
        let Some(segment) = &self.segment else {
            return true;
        };
        let leases = &segment.ours().leases;
        match window.map(|window| lease(window.token)) {
            Some((index, ticket)) if leases[index].load(Relaxed) == ticket => {
                end_lease(&leases[index])
            }
            Some(_) => fence(SeqCst),
            None => leases
                .iter()
                .filter(|lease| lease.load(Relaxed) != 0)
                .for_each(end_lease),
        }
        let (start, copy) = (Instant::now(), current_copy(&*segment.theirs().copying));
        let is_copying = |link: &Self| {
            let now = link
                .segment
                .as_ref()
                .and_then(|segment| current_copy(&*segment.theirs().copying));
            link.ended.is_none() && copy.is_some() && now == copy
        };
        while is_copying(self) {
            if self.stuck == copy || start.elapsed() > self.settings.timeout {
                self.stuck = copy;
                return false;
            }
            std::thread::sleep(Duration::from_micros(20));
            self.on_readable();
        }
        true
    }

    fn reaches_any_memory(&mut self) -> bool {
        let address =
            (self.segment.as_ref()).map_or(0, |segment| segment.theirs().address.load(Acquire));
        // Yama and seccomp forbid it on many hosts, which only trying shows.
        if address != 0 && !std::mem::replace(&mut self.is_probed, true) {
            let mut byte = 0;
            let transfer = Transfer {
                write: false,
                // SAFETY: the byte outlives the transfer.
                local: &unsafe { Buffer::from_raw(&raw mut byte, 1) },
                window: Window {
                    address,
                    token: 0,
                    mappable: false,
                },
                offset: 0,
                prefer: Mechanism::BulkOnly,
            };
            if self.through_kernel(&transfer, &mut Counters::default()) != Started::Done {
                self.process = None;
            }
        }
        self.process.is_some()
    }

    fn start(&mut self, transfer: Transfer<'_>, counters: &mut Counters) -> io::Result<Started> {
        if let Some(kind) = self.ended {
            return Err(kind.into());
        }
        let mut started = Started::Unable;
        if matches!(transfer.prefer, Mechanism::Mapping | Mechanism::Any) {
            started = self.through_mapping(&transfer, counters)?;
        }
        if started == Started::Unable && transfer.prefer != Mechanism::Mapping {
            started = self.through_kernel(&transfer, counters);
        }
        if started == Started::Unable && transfer.prefer == Mechanism::Bulk {
            started = self.through_mapping(&transfer, counters)?;
        }
        Ok(started)
    }
}
