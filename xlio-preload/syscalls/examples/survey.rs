//! Prints the inline system calls in ELF files that would keep a process on the kernel.
//!
//! `cargo run -p xlio-syscalls --example survey -- /usr/bin/* /usr/lib/*/*.so.*`

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use libc::Elf64_Phdr;
use xlio_syscalls::{Image, Object, Progress};

struct OnDisk(File);

impl Image for OnDisk {
    fn read(&self, segment: &Elf64_Phdr, offset: u64, into: &mut [u8]) -> io::Result<()> {
        self.0.read_exact_at(into, segment.p_offset + offset)
    }
}

impl OnDisk {
    fn number(&self, offset: u64, size: usize) -> io::Result<u64> {
        let mut bytes = [0; 8];
        self.0.read_exact_at(&mut bytes[..size], offset)?;
        Ok(u64::from_le_bytes(bytes))
    }

    /// The offsets are those of elf(5).
    fn headers(&self) -> io::Result<Vec<Elf64_Phdr>> {
        if self.number(0, 5)?.to_le_bytes() != *b"\x7fELF\x02\0\0\0" {
            return Err(io::Error::other("not a 64-bit ELF file"));
        }
        let (first, count) = (self.number(32, 8)?, self.number(56, 2)?);
        let header = |start| {
            Ok(Elf64_Phdr {
                p_type: self.number(start, 4)? as u32,
                p_flags: self.number(start + 4, 4)? as u32,
                p_offset: self.number(start + 8, 8)?,
                p_vaddr: self.number(start + 16, 8)?,
                p_paddr: self.number(start + 24, 8)?,
                p_filesz: self.number(start + 32, 8)?,
                p_memsz: self.number(start + 40, 8)?,
                p_align: self.number(start + 48, 8)?,
            })
        };
        (0..count).map(|index| header(first + 56 * index)).collect()
    }
}

fn survey(path: &str) -> io::Result<()> {
    let file = OnDisk(File::open(path)?);
    let headers = file.headers()?;
    let (mut object, mut from) = (Object::new(&headers, &file), 0);
    loop {
        from = match object.search(from)? {
            Progress::Reached(address) => address,
            Progress::Found(site) => {
                println!("{path}: {site}");
                site.address + 1
            }
            Progress::Finished => return Ok(()),
        }
    }
}

fn main() {
    for path in std::env::args().skip(1) {
        if let Err(error) = survey(&path) {
            eprintln!("{path}: {error}");
        }
    }
}
