//! The adapter's way to memory.

use std::collections::BTreeMap;

/// Whatever answers the adapter's reads and writes. Each says whether the address exists.
pub trait Bus {
    /// Reads a queue or a doorbell record.
    fn read(&mut self, address: u64, bytes: &mut [u8]) -> bool;
    /// Writes completions or frames.
    fn write(&mut self, address: u64, bytes: &[u8]) -> bool;
    /// Whether a queue of `domain` may read, or write, these bytes with `key`.
    fn permits(&self, domain: u32, key: u32, bytes: std::ops::Range<u64>, writing: bool) -> bool;

    /// Reads a big-endian word.
    fn word(&mut self, address: u64) -> Option<u32> {
        let mut word = [0; 4];
        self.read(address, &mut word)
            .then(|| u32::from_be_bytes(word))
    }
}

pub struct Region {
    pub domain: u32,
    pub bytes: std::ops::Range<u64>,
    pub writable: bool,
}

/// Another process's memory, or this one's.
pub struct Process {
    pub id: i32,
    pub regions: BTreeMap<u32, Region>,
    /// It has exited, and its socket will say so soon.
    pub is_gone: bool,
}

impl Process {
    fn transfer(&mut self, call: libc::c_long, address: u64, local: *const u8, len: usize) -> bool {
        let [local, remote] = [local as u64, address].map(|start| libc::iovec {
            iov_base: start as _,
            iov_len: len,
        });
        // SAFETY: the callers' slices are the local side. The remote side was handed to the adapter.
        let done = unsafe {
            libc::syscall(
                call,
                self.id,
                &raw const local,
                1usize,
                &raw const remote,
                1usize,
                0usize,
            )
        };
        self.is_gone |=
            done < 0 && std::io::Error::last_os_error().raw_os_error() == Some(libc::ESRCH);
        done == len as libc::c_long
    }
}

impl Bus for Process {
    fn read(&mut self, address: u64, bytes: &mut [u8]) -> bool {
        self.transfer(
            libc::SYS_process_vm_readv,
            address,
            bytes.as_mut_ptr(),
            bytes.len(),
        )
    }

    fn write(&mut self, address: u64, bytes: &[u8]) -> bool {
        self.transfer(
            libc::SYS_process_vm_writev,
            address,
            bytes.as_ptr(),
            bytes.len(),
        )
    }

    fn permits(&self, domain: u32, key: u32, bytes: std::ops::Range<u64>, writing: bool) -> bool {
        self.regions.get(&key).is_some_and(|region| {
            let is_inside = region.bytes.start <= bytes.start
                && bytes.start <= bytes.end
                && bytes.end <= region.bytes.end;
            region.domain == domain && is_inside && (region.writable || !writing)
        })
    }
}

/// The big-endian number in `bytes`.
pub fn number(bytes: &[u8]) -> u64 {
    bytes
        .iter()
        .fold(0, |value, &byte| value << 8 | u64::from(byte))
}
