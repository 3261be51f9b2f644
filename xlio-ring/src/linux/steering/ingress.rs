//! The tcx program that drops the kernel's copy of each frame that an AF_PACKET socket has taken.
//!
//! Linux runs the socket's filter and then this program on one CPU, with no other frame in between.
//! So the filter leaves its verdict in a per-CPU flag. If both looked the flow up, a frame that met a
//! change of the map between them would go to neither or to both.

use std::io;
use std::os::fd::RawFd;
use std::sync::atomic::{Ordering::SeqCst, fence};
use std::time::{Duration, Instant};

use super::assembler::Size::Word;
use super::assembler::Test::{Equal, NotEqual};
use super::assembler::*;
use super::bpf::{self, PerCpuWord, ProgramType};
use crate::linux::sys::Fd;

// From linux/bpf.h.
const PKT_TYPE: i16 = 4;
const TCX_NEXT: i32 = -1;
const TCX_DROP: i32 = 2;

/// A frame needs microseconds from the filter to this program.
const MAX_WAIT: Duration = Duration::from_millis(10);

pub struct Ingress {
    link: Fd,
    /// The filter sets it before it looks a flow up, and clears it unless it takes the frame.
    pub taken: PerCpuWord,
}

impl Ingress {
    /// Needs Linux 6.6 and CAP_NET_ADMIN.
    pub fn attach(ifindex: u32, min_fd: RawFd) -> io::Result<Self> {
        let taken = PerCpuWord::new(min_fd)?;
        let program = bpf::load(ProgramType::Tcx, &assemble(&taken))?;
        let link = bpf::link(&program, ifindex, bpf::ATTACH_TCX_INGRESS, 0)?.raised(min_fd);
        Ok(Self { link, taken })
    }

    pub fn descriptors(&self) -> [RawFd; 2] {
        [self.link.raw(), self.taken.0.raw()]
    }

    /// Waits until the frames that found a flow before it was removed are in the socket's ring.
    pub fn wait_for_taken_frames(&self) -> io::Result<()> {
        // Pairs with the filter's exchange: either it misses the flow, or we see its flag.
        fence(SeqCst);
        let start = Instant::now();
        let mut cpus = self.taken.cpus_where_set()?;
        while !cpus.is_empty() {
            // Another program has dropped the frame before ours saw it, or the CPU is stalled.
            // In that case the kernel now gets the frame too.
            if start.elapsed() > MAX_WAIT {
                return self.taken.clear();
            }
            let still = self.taken.cpus_where_set()?;
            cpus.retain(|cpu| still.contains(cpu));
        }
        Ok(())
    }
}

fn assemble(taken: &PerCpuWord) -> Vec<Instruction> {
    let context = R6;
    let mut code = Assembler::default();
    let next = code.label();
    code.copy(context, R1);
    code.store_value(Word, -4, 0);
    code.look_up(&taken.0, -4);
    code.jump_if(R0, Equal, 0, next);
    code.load(Word, R1, R0, 0);
    code.jump_if(R1, Equal, 0, next);
    code.set(R1, 0);
    code.store_at(Word, R0, 0, R1);
    code.load(Word, R1, context, PKT_TYPE);
    code.jump_if(R1, NotEqual, libc::PACKET_HOST.into(), next);
    code.set(R0, TCX_DROP);
    code.exit();
    code.place(next);
    code.set(R0, TCX_NEXT);
    code.exit();
    code.finish()
}
