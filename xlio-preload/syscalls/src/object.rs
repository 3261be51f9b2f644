//! Searching one object's executable segments, in steps of some microseconds.

use std::fmt;
use std::io;
use std::ops::Range;

use libc::{Elf64_Phdr, PF_X, PT_GNU_EH_FRAME, PT_LOAD};

#[cfg(target_arch = "aarch64")]
use crate::aarch64::MACHINE;
use crate::calls;
use crate::code::{Code, Effect};
#[cfg(target_arch = "x86_64")]
use crate::x86_64::MACHINE;

/// The most that one step searches.
const CHUNK: u64 = 32 << 10;
/// The most that is decoded on either side of a candidate. x86 code that is decoded from a wrong
/// start falls into step within a few instructions.
const CONTEXT: u64 = 2048;

/// Where an object's bytes come from: its file, or the memory that it is loaded in.
pub trait Image {
    /// Fills `into` from `offset` bytes into one of the object's `PT_LOAD` segments, and from within it.
    fn read(&self, segment: &Elf64_Phdr, offset: u64, into: &mut [u8]) -> io::Result<()>;
}

/// An ELF object for this processor. Addresses are those in its program headers.
pub struct Object<'a> {
    headers: &'a [Elf64_Phdr],
    image: &'a dyn Image,
    chunk: Vec<u8>,
}

/// How a step of a search ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    /// There is nothing below this address, where the search goes on.
    Reached(u64),
    /// This is the next call that could touch a socket.
    Found(Site),
    /// There is nothing more.
    Finished,
}

/// A system-call instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Site {
    /// As `objdump` shows it.
    pub address: u64,
    /// `None` if its number is computed.
    pub call: Option<&'static str>,
}

impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let call = self.call.unwrap_or("a computed number");
        write!(f, "{call} at {:#x}", self.address)
    }
}

fn addresses(segment: &Elf64_Phdr) -> Range<u64> {
    segment.p_vaddr..segment.p_vaddr.saturating_add(segment.p_filesz)
}

impl<'a> Object<'a> {
    /// The object that has these program headers.
    pub fn new(headers: &'a [Elf64_Phdr], image: &'a dyn Image) -> Self {
        Self {
            headers,
            image,
            chunk: Vec::new(),
        }
    }

    /// Takes one step from the address `from`, which is 0 at first. After an error it can be repeated.
    pub fn search(&mut self, from: u64) -> io::Result<Progress> {
        let is_next = |it: &&Elf64_Phdr| it.p_flags & PF_X != 0 && from < addresses(it).end;
        let Some(segment) = self.loaded().find(is_next) else {
            return Ok(Progress::Finished);
        };
        let (start, end) = (from.max(segment.p_vaddr), addresses(segment).end);
        // An instruction may lie across the end of the chunk.
        let len = (end - start).min(CHUNK + MACHINE.syscall.len() as u64 - 1);
        self.chunk.resize(len as usize, 0);
        (self.image).read(segment, start - segment.p_vaddr, &mut self.chunk)?;
        let Some(offset) = memchr::memmem::find(&self.chunk, MACHINE.syscall) else {
            return Ok(Progress::Reached(end.min(start + CHUNK)));
        };
        let address = start + offset as u64;
        let site = self.examine(segment, address)?;
        Ok(site.map_or(Progress::Reached(address + 1), Progress::Found))
    }

    fn loaded(&self) -> impl Iterator<Item = &'a Elf64_Phdr> + use<'a> {
        self.headers.iter().filter(|it| it.p_type == PT_LOAD)
    }

    /// Judges the bytes of a system-call instruction.
    fn examine(&self, segment: &Elf64_Phdr, address: u64) -> io::Result<Option<Site>> {
        if !address.is_multiple_of(MACHINE.alignment as u64) {
            return Ok(None);
        }
        let (function, segment_range) = (self.function_at(address)?, addresses(segment));
        let bounds = function.clone().unwrap_or(segment_range.clone());
        let start = (address.saturating_sub(CONTEXT).max(bounds.start)).max(segment_range.start);
        let end = (address + CONTEXT).min(bounds.end).min(segment_range.end);
        let mut bytes = vec![0; (end - start) as usize];
        (self.image).read(segment, start - segment.p_vaddr, &mut bytes)?;
        let mut code = Code::decode(&MACHINE, &bytes);
        let Some(index) = code.index_at((address - start) as usize) else {
            return Ok(None);
        };
        code.link_branches();
        let numbers = code.constants(index, MACHINE.number);
        if function.is_none() && !seems_to_be_code(&code, index, numbers.is_some()) {
            return Ok(None);
        }
        let Some(numbers) = numbers else {
            return Ok(Some(Site {
                address,
                call: None,
            }));
        };
        let argument = |position: usize| code.constants(index, MACHINE.arguments[position]);
        let call = (numbers.into_iter()).find_map(|it| calls::touching_sockets(it, argument));
        Ok(call.is_some().then_some(Site { address, call }))
    }

    /// The function that has this address, according to the unwinder's index (Linux Standard Base,
    /// "Exception Frames").
    fn function_at(&self, address: u64) -> io::Result<Option<Range<u64>>> {
        /// Version 1, with the encodings that every linker uses: 4 bytes for each number.
        const FORMAT: i32 = i32::from_le_bytes([1, 0x1b, 0x03, 0x3b]);
        let Some(index) = self.headers.iter().find(|it| it.p_type == PT_GNU_EH_FRAME) else {
            return Ok(None);
        };
        let relative = |offset: i32| index.p_vaddr.wrapping_add_signed(offset.into());
        let Some([FORMAT, _, count]) = self.words(index.p_vaddr)? else {
            return Ok(None);
        };
        let (mut candidates, mut nearest) = (0..count.max(0) as u64, None);
        while !candidates.is_empty() {
            let middle = candidates.start.midpoint(candidates.end);
            match self.words(index.p_vaddr + 12 + 8 * middle)? {
                Some([start, entry]) if relative(start) <= address => {
                    nearest = Some((relative(start), relative(entry)));
                    candidates.start = middle + 1;
                }
                _ => candidates.end = middle,
            }
        }
        let Some((start, entry)) = nearest else {
            return Ok(None);
        };
        // An entry has its own length, a link, and the function's start and length.
        let function = (self.words(entry)?).map(|[_, _, _, len]| start..start + len.max(0) as u64);
        Ok(function.filter(|it| it.contains(&address)))
    }

    /// `None` if the object has no such address.
    fn words<const N: usize>(&self, address: u64) -> io::Result<Option<[i32; N]>> {
        let has_all = |it: &&Elf64_Phdr| {
            it.p_vaddr <= address && address.saturating_add(4 * N as u64) <= addresses(it).end
        };
        let Some(segment) = self.loaded().find(has_all) else {
            return Ok(None);
        };
        let mut words = [[0; 4]; N];
        (self.image).read(segment, address - segment.p_vaddr, words.as_flattened_mut())?;
        Ok(Some(words.map(i32::from_le_bytes)))
    }
}

/// Outside the functions that the unwinder knows, an executable segment has assembly, but also tables
/// and strings. A call there has valid neighbours, which give it a constant number or pass on their own
/// arguments.
fn seems_to_be_code(code: &Code, index: usize, has_constant_number: bool) -> bool {
    /// A wrapper moves a number and six arguments, and may save some registers.
    const WRAPPER: usize = 12;
    let is_copied = |register| {
        (code.around(index, WRAPPER))
            .any(|it| matches!(it, Effect::Copy { to, .. } if to == register))
    };
    code.around(index, 1).all(|it| it != Effect::Invalid)
        && (has_constant_number || (is_copied(MACHINE.number) && is_copied(MACHINE.arguments[0])))
}
