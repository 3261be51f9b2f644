//! Segments of a ring's connections that arrive on another interface, as with asymmetric routes.
//!
//! They reach the kernel's parked socket instead of the ring. An eBPF filter on that socket drops
//! everything, and first copies these to a BPF ring buffer. No other traffic pays for it.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64, fence};

use xlio_shm::Mapping;

use super::assembler::Size::{Double, Word};
use super::assembler::Test::{Above, Equal};
use super::assembler::*;
use super::bpf::{self, ProgramType};
use crate::linux::sys::Fd;

/// A multiple of every architecture's page size.
const BUFFER_LEN: usize = 64 << 10;
/// How much of a segment is copied.
const SNAP_LEN: usize = 2048;
/// A record has the socket's cookie, the segment's length, and its first bytes.
const LEN_OFFSET: usize = 8;
const BYTES_OFFSET: usize = 12;
const RECORD_LEN: usize = BYTES_OFFSET + SNAP_LEN;

// From linux/bpf.h.
const RECORD_HEADER_LEN: usize = 8;
const RECORD_IS_BUSY: u32 = 1 << 31;
const SKB_LOAD_BYTES: i32 = 26;
const GET_SOCKET_COOKIE: i32 = 46;
const RINGBUF_RESERVE: i32 = 131;
const RINGBUF_SUBMIT: i32 = 132;
const SKB_LEN: i16 = 0;
const SKB_INGRESS_IFINDEX: i16 = 36;

/// A TCP segment that a [`StrayFilter`] dropped.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Stray {
    /// Its socket's `SO_COOKIE`.
    pub cookie: u64,
    /// From its TCP header on, up to 2,048 bytes. The checksum may not have been verified.
    pub bytes: Vec<u8>,
    /// Its whole length.
    pub len: usize,
}

/// A socket filter that drops all segments, and reports those that did not come by one interface.
/// Its descriptor polls readable when it has one. Needs CAP_BPF.
#[derive(Debug)]
pub struct StrayFilter {
    program: Fd,
    buffer: Fd,
    /// The page with our position.
    consumer: Mapping,
    /// The page with the kernel's position, and then the records, mapped twice so that none wraps.
    producer: Mapping,
}

impl StrayFilter {
    /// For the sockets whose ring is on this interface.
    pub fn new(ifindex: u32) -> io::Result<Self> {
        // SAFETY: it only returns a number.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let buffer = bpf::ring_buffer(BUFFER_LEN as u32)?;
        Ok(Self {
            program: bpf::load(ProgramType::SocketFilter, &assemble(ifindex, &buffer))?,
            consumer: Mapping::at(&buffer, 0, page)?,
            producer: Mapping::read_only_at(&buffer, page as u64, page + 2 * BUFFER_LEN)?,
            buffer,
        })
    }

    /// The program, for `SO_ATTACH_BPF`.
    pub fn program(&self) -> BorrowedFd<'_> {
        self.program.as_fd()
    }

    /// Takes the oldest segment. About 30 can wait, and later ones are lost.
    pub fn take(&mut self) -> Option<Stray> {
        let consumed = self.consumer.field::<AtomicU64>(0);
        let position = consumed.load(Relaxed);
        if position == self.producer.field::<AtomicU64>(0).load(Relaxed) {
            return None;
        }
        fence(Acquire);
        let header = self.consumer.len() + position as usize % BUFFER_LEN;
        if self.producer.field::<AtomicU32>(header).load(Relaxed) & RECORD_IS_BUSY != 0 {
            return None;
        }
        fence(Acquire);
        let record = header + RECORD_HEADER_LEN;
        let len = (self.producer.field::<AtomicU32>(record + LEN_OFFSET)).load(Relaxed) as usize;
        let mut bytes = vec![0; len.min(SNAP_LEN)];
        self.producer.read(record + BYTES_OFFSET, &mut bytes);
        let cookie = self.producer.field::<AtomicU64>(record).load(Relaxed);
        let step = (RECORD_HEADER_LEN + RECORD_LEN).next_multiple_of(8);
        consumed.store(position + step as u64, Release);
        Some(Stray { cookie, bytes, len })
    }
}

impl AsFd for StrayFilter {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.buffer.as_fd()
    }
}

fn assemble(ifindex: u32, buffer: &Fd) -> Vec<Instruction> {
    let (context, record) = (R6, R7);
    let mut code = Assembler::default();
    let [cut, copy, submit, drop] = [(); 4].map(|()| code.label());
    code.copy(context, R1);
    code.load(Word, R1, context, SKB_INGRESS_IFINDEX);
    code.jump_if(R1, Equal, ifindex as i32, drop);

    code.map(R1, buffer);
    code.set(R2, RECORD_LEN as i32);
    code.set(R3, 0);
    code.call(RINGBUF_RESERVE);
    code.jump_if(R0, Equal, 0, drop);
    code.copy(record, R0);
    code.copy(R1, context);
    code.call(GET_SOCKET_COOKIE);
    code.store_at(Double, record, 0, R0);
    code.load(Word, R4, context, SKB_LEN);
    code.store_at(Word, record, LEN_OFFSET as i16, R4);

    // The verifier wants both bounds of the length.
    code.jump_if(R4, Above, SNAP_LEN as i32, cut);
    code.jump_if(R4, Above, 0, copy);
    code.jump(submit);
    code.place(cut);
    code.set(R4, SNAP_LEN as i32);
    code.place(copy);
    code.copy(R1, context);
    code.set(R2, 0);
    code.copy(R3, record);
    code.add(R3, BYTES_OFFSET as i32);
    code.call(SKB_LOAD_BYTES);

    code.place(submit);
    code.copy(R1, record);
    code.set(R2, 0);
    code.call(RINGBUF_SUBMIT);
    code.place(drop);
    code.set(R0, 0);
    code.exit();
    code.finish()
}
