//! The length of each x86-64 instruction, and the general registers that it may write.
//!
//! The opcode maps are in Intel's Software Developer's Manual, volume 2, appendix A.

use crate::code::{Effect, Instruction, Machine, Register};

pub(crate) const MACHINE: Machine = Machine {
    syscall: &[0x0f, 0x05],
    number: 0,
    arguments: [7, 6],
    decode,
    alignment: 1,
};

const RAX: u32 = 1 << 0;
const RCX: u32 = 1 << 1;
const RDX: u32 = 1 << 2;
const RSI: u32 = 1 << 6;
const RDI: u32 = 1 << 7;
const R11: u32 = 1 << 11;
const NOTHING: Effect = Effect::Writes(0);
const ANYTHING: Effect = Effect::Writes(u32::MAX);
/// A compiler reads no other register after a call unless it knows that the callee keeps it.
const CALL: Effect = Effect::Writes(RAX | RDX);

// The bits of the REX prefix.
const REX_W: u8 = 8;
const REX_R: u8 = 4;
const REX_B: u8 = 1;

struct Decoder<'a> {
    bytes: &'a [u8],
    len: usize,
    rex: u8,
    /// The prefixes for 16-bit operands and for 32-bit addresses.
    is_short: bool,
    has_short_address: bool,
}

/// The operands in a ModR/M byte.
#[derive(Clone, Copy)]
struct Operands {
    reg: Register,
    /// `None` for memory.
    rm: Option<Register>,
}

impl Operands {
    /// Some opcodes use `reg` to choose an operation.
    fn operation(self) -> u8 {
        self.reg & 7
    }

    fn reg_bit(self) -> u32 {
        1 << self.reg
    }

    fn rm_bit(self) -> u32 {
        self.rm.map_or(0, |rm| 1 << rm)
    }
}

fn decode(bytes: &[u8]) -> Option<Instruction> {
    const MAX_LEN: usize = 15;
    let mut decoder = Decoder {
        bytes: &bytes[..bytes.len().min(MAX_LEN)],
        len: 0,
        rex: 0,
        is_short: false,
        has_short_address: false,
    };
    let effect = loop {
        match decoder.byte()? {
            0x66 => decoder.is_short = true,
            0x67 => decoder.has_short_address = true,
            0x26 | 0x2e | 0x36 | 0x3e | 0x64 | 0x65 | 0xf0 | 0xf2 | 0xf3 => {}
            rex @ 0x40..=0x4f => decoder.rex = rex,
            0x0f => break decoder.byte().and_then(|it| decoder.two_byte(it))?,
            prefix @ (0x62 | 0xc4 | 0xc5) => break decoder.vector(prefix)?,
            opcode => break decoder.one_byte(opcode)?,
        }
    };
    Some(Instruction {
        len: decoder.len,
        effect,
    })
}

impl Decoder<'_> {
    fn byte(&mut self) -> Option<u8> {
        self.immediate(1).map(|it| it as u8)
    }

    /// A signed number of 1 to 8 bytes.
    fn immediate(&mut self, size: usize) -> Option<i64> {
        let bytes = self.bytes.get(self.len..self.len + size)?;
        self.len += size;
        let value = (bytes.iter().rev()).fold(0, |value, &byte| value << 8 | i64::from(byte));
        Some(value << (64 - 8 * size) >> (64 - 8 * size))
    }

    /// An immediate of the operand's size, but at most 4 bytes. An even opcode has a byte operand.
    fn operand_immediate(&mut self, is_byte: bool) -> Option<i64> {
        self.immediate(match (is_byte, self.is_short && self.rex & REX_W == 0) {
            (true, _) => 1,
            (false, true) => 2,
            (false, false) => 4,
        })
    }

    fn distance(&mut self, size: usize) -> Option<i64> {
        Some(self.immediate(size)? + self.len as i64)
    }

    fn extended(&self, register: u8, rex_bit: u8) -> Register {
        register & 7 | if self.rex & rex_bit == 0 { 0 } else { 8 }
    }

    fn operands(&mut self) -> Option<Operands> {
        let byte = self.byte()?;
        let (mode, has_sib) = (byte >> 6, byte >> 6 != 3 && byte & 7 == 4);
        let base = if has_sib { self.byte()? } else { byte } & 7;
        match (mode, base) {
            (0, 5) | (2, _) => self.immediate(4)?,
            (1, _) => self.immediate(1)?,
            _ => 0,
        };
        Some(Operands {
            reg: self.extended(byte >> 3, REX_R),
            rm: (mode == 3).then(|| self.extended(byte, REX_B)),
        })
    }

    fn operands_and_byte(&mut self) -> Option<Operands> {
        self.operands().filter(|_| self.byte().is_some())
    }

    /// Without REX, the byte registers 4 to 7 are the second bytes of the registers 0 to 3.
    fn writes(&self, mask: u32, is_byte: bool) -> Effect {
        Effect::Writes(match is_byte && self.rex == 0 {
            true => (mask | mask >> 4) & 15,
            false => mask,
        })
    }

    fn one_byte(&mut self, opcode: u8) -> Option<Effect> {
        use Effect::*;
        const COMPARE: u8 = 7;
        let (is_byte, is_whole) = (opcode & 1 == 0, opcode & 1 == 1 && !self.is_short);
        let named = self.extended(opcode, REX_B);
        Some(match opcode {
            // Zeros would decode as an addition, but are always data.
            0x00 if self.bytes.get(self.len) == Some(&0) => self.byte().map(|_| Invalid)?,
            0x00..=0x3f => {
                let written = match opcode & 7 {
                    0..=3 => match self.operands()? {
                        Operands { reg, rm } if is_whole && opcode >> 3 == 6 && rm == Some(reg) => {
                            return Some(Set(reg, 0));
                        }
                        operands if opcode & 2 == 0 => operands.rm_bit(),
                        operands => operands.reg_bit(),
                    },
                    4 | 5 => self.operand_immediate(is_byte).map(|_| RAX)?,
                    _ => return None,
                };
                self.writes(if opcode >> 3 == COMPARE { 0 } else { written }, is_byte)
            }
            0x50..=0x57 | 0x9b..=0x9e | 0xf5 | 0xf8..=0xfd => NOTHING,
            0x58..=0x5f => Writes(1 << named),
            0x68 | 0x6a => self.operand_immediate(opcode == 0x6a).map(|_| NOTHING)?,
            0x69 | 0x6b => {
                let written = self.operands()?.reg_bit();
                (self.operand_immediate(opcode == 0x6b)).map(|_| Writes(written))?
            }
            0x70..=0x7f | 0xe3 => Branch(self.distance(1)?),
            0x80 | 0x81 | 0x83 => {
                let operands = self.operands()?;
                self.operand_immediate(opcode != 0x81)?;
                match operands.operation() {
                    COMPARE => NOTHING,
                    _ => self.writes(operands.rm_bit(), is_byte),
                }
            }
            0x84 | 0x85 | 0x8e => self.operands().map(|_| NOTHING)?,
            0x86 | 0x87 => {
                let operands = self.operands()?;
                self.writes(operands.reg_bit() | operands.rm_bit(), is_byte)
            }
            0x88 | 0x89 => match self.operands()? {
                Operands { reg, rm: Some(to) } if is_whole => Copy { to, from: reg },
                operands => self.writes(operands.rm_bit(), is_byte),
            },
            0x63 | 0x8a | 0x8b => match self.operands()? {
                Operands {
                    reg,
                    rm: Some(from),
                } if is_whole => Copy { to: reg, from },
                operands => self.writes(operands.reg_bit(), is_byte),
            },
            0x8c | 0x8f => Writes(self.operands()?.rm_bit()),
            0x8d => Writes(self.operands()?.reg_bit()),
            0x90 if named == 0 => Padding,
            0x90..=0x97 => Writes(RAX | 1 << named),
            0x98 | 0x9f | 0xd7 => Writes(RAX),
            0x99 => Writes(RDX),
            0xa0..=0xa3 => {
                let size = if self.has_short_address { 4 } else { 8 };
                self.immediate(size).map(|_| Writes(RAX))?
            }
            0xa8 | 0xa9 => self.operand_immediate(is_byte).map(|_| NOTHING)?,
            0x6c..=0x6f | 0xa4..=0xaf | 0xec..=0xef => Writes(RAX | RCX | RSI | RDI),
            0xb0..=0xb7 => self.byte().map(|_| self.writes(1 << named, true))?,
            0xb8..=0xbf if self.rex & REX_W != 0 => Set(named, self.immediate(8)? as u32),
            0xb8..=0xbf if self.is_short => self.immediate(2).map(|_| Writes(1 << named))?,
            0xb8..=0xbf => Set(named, self.immediate(4)? as u32),
            0xc0 | 0xc1 => self
                .operands_and_byte()
                .map(|it| self.writes(it.rm_bit(), is_byte))?,
            0xc2 | 0xca => self.immediate(2).map(|_| Leave)?,
            0xc3 | 0xcb | 0xcf | 0xf4 => Leave,
            0xc6 | 0xc7 => match (self.operands()?, self.operand_immediate(is_byte)?) {
                // `xbegin` and `xabort`.
                (operands, _) if operands.operation() != 0 => Writes(RAX),
                (Operands { rm: Some(to), .. }, value) if is_whole => Set(to, value as u32),
                (operands, _) => self.writes(operands.rm_bit(), is_byte),
            },
            0xc8 => self.immediate(3).map(|_| ANYTHING)?,
            0xc9 | 0xf1 => ANYTHING,
            0xcc => Padding,
            0xcd | 0xe0..=0xe2 | 0xe4..=0xe7 => self.byte().map(|_| ANYTHING)?,
            0xd0..=0xd3 => self
                .operands()
                .map(|it| self.writes(it.rm_bit(), is_byte))?,
            0xd8..=0xdf => self.operands().map(|_| Writes(RAX))?,
            0xe8 => self.immediate(4).map(|_| CALL)?,
            0xe9 => Jump(self.distance(4)?),
            0xeb => Jump(self.distance(1)?),
            0xf6 | 0xf7 => {
                let operands = self.operands()?;
                match operands.operation() {
                    0 | 1 => self.operand_immediate(is_byte).map(|_| NOTHING)?,
                    2 | 3 => self.writes(operands.rm_bit(), is_byte),
                    _ => Writes(RAX | RDX),
                }
            }
            0xfe | 0xff => {
                let operands = self.operands()?;
                match (operands.operation(), is_byte) {
                    (0 | 1, _) => self.writes(operands.rm_bit(), is_byte),
                    (2 | 3, false) => CALL,
                    (4 | 5, false) => Leave,
                    (6, false) => NOTHING,
                    _ => return None,
                }
            }
            _ => return None,
        })
    }

    /// The opcodes after 0F.
    fn two_byte(&mut self, opcode: u8) -> Option<Effect> {
        use Effect::*;
        let both = |it: Operands| it.reg_bit() | it.rm_bit();
        Some(match opcode {
            0x05 => Writes(RAX | RCX | R11),
            0x0b => Leave,
            0x06..=0x09 | 0x30..=0x37 | 0xa0..=0xa2 | 0xa8..=0xaa => ANYTHING,
            0x04 | 0x0a | 0x0c | 0x24..=0x27 | 0x39 | 0x3b..=0x3f => return None,
            0x0e | 0x77 => NOTHING,
            0x1f => self.operands().map(|_| Padding)?,
            0x2c | 0x2d | 0x40..=0x50 | 0xaf | 0xb6..=0xb8 | 0xbc..=0xbf | 0xd7 => {
                Writes(self.operands()?.reg_bit())
            }
            0x38 => (self.byte().and(self.operands())).map(|it| Writes(both(it) | RCX))?,
            0x3a => (self.byte().and(self.operands_and_byte())).map(|it| Writes(both(it) | RCX))?,
            0x0f | 0x70..=0x73 | 0xc2 | 0xc4 | 0xc6 => self.operands_and_byte().map(|_| NOTHING)?,
            0x7e => Writes(self.operands()?.rm_bit()),
            0x80..=0x8f => Branch(self.distance(4)?),
            0x90..=0x9f => self.operands().map(|it| self.writes(it.rm_bit(), true))?,
            0xa4 | 0xac | 0xba | 0xc5 => Writes(both(self.operands_and_byte()?)),
            0xb0 | 0xb1 => Writes(self.operands()?.rm_bit() | RAX),
            0xc8..=0xcf => Writes(1 << self.extended(opcode, REX_B)),
            0x0d | 0x10..=0x1e | 0x28..=0x2f | 0x51..=0x7f | 0xa3 | 0xc3 | 0xd0..=0xfe => {
                self.operands().map(|_| NOTHING)?
            }
            _ => Writes(both(self.operands()?) | RAX | RCX | RDX),
        })
    }

    /// An instruction with a VEX or EVEX prefix.
    fn vector(&mut self, prefix: u8) -> Option<Effect> {
        let first = self.byte()?;
        let map = match prefix {
            0xc5 => 1,
            0xc4 => self.byte().map(|_| first & 31)?,
            _ => self.immediate(2).map(|_| first & 7)?,
        };
        // The prefix holds REX's bits inverted, and its short form only R.
        self.rex = 0x40 | !first >> 5 & if prefix == 0xc5 { REX_R } else { 7 };
        match (map, self.byte()?) {
            (1, 0x40..=0x4f | 0x90..=0x9f) => self.operands().map(|_| ANYTHING),
            (1, opcode @ (0x10..=0x17 | 0x28..=0x2f | 0x50..=0x7f | 0xae | 0xc2..=0xfe)) => {
                self.two_byte(opcode)
            }
            (2 | 5 | 6, _) => self.operands().map(|_| ANYTHING),
            (3, _) => self.operands_and_byte().map(|_| ANYTHING),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::code::Code;

    fn bytes(text: &str) -> Vec<u8> {
        let byte = |word| u8::from_str_radix(word, 16).unwrap();
        text.split_whitespace().map(byte).collect()
    }

    /// What can be in `eax` at the last 0F 05. The outer `None` says that it is no instruction.
    fn numbers(text: &str) -> Option<Option<Vec<u32>>> {
        let bytes = bytes(text);
        let mut code = Code::decode(&MACHINE, &bytes);
        code.link_branches();
        let index = code.index_at(memchr::memmem::rfind(&bytes, MACHINE.syscall)?)?;
        Some(code.constants(index, MACHINE.number))
    }

    #[test]
    fn each_form_has_its_length() {
        for text in [
            "f3 0f 1e fa",                      // endbr64
            "66 2e 0f 1f 84 00 00 00 00 00",    // nopw cs:[rax+rax]
            "48 b8 01 02 03 04 05 06 07 08",    // movabs rax
            "66 81 7c 24 08 34 12",             // cmp word [rsp+8], 0x1234
            "64 48 8b 04 25 28 00 00 00",       // mov rax, fs:[0x28]
            "f7 05 01 02 03 04 01 00 00 00",    // test dword [rip+...], 1
            "f7 d8",                            // neg eax
            "66 0f 3a 0f c1 08",                // palignr
            "c5 f8 77",                         // vzeroupper
            "c5 f9 70 c0 05",                   // vpshufd
            "c4 e3 7d 39 c1 01",                // vextracti128
            "62 f1 fe 48 6f 84 24 08 01 00 00", // vmovdqu64 zmm0, [rsp+0x108]
        ] {
            let len = decode(&[bytes(text), vec![0x90; 8]].concat()).map(|it| it.len);
            assert_eq!(len, Some(bytes(text).len()), "{text}");
        }
    }

    #[test]
    fn the_bytes_inside_another_instruction_are_no_call() {
        assert_eq!(numbers("b8 01 00 00 00  e8 0f 05 00 00"), None);
        assert_eq!(numbers("31 c0  83 e1 0f  05 01 00 00 00"), None);
    }

    #[test]
    fn a_number_is_followed_through_registers_and_branches() {
        assert_eq!(numbers("31 c0  48 89 df  0f 05"), Some(Some(vec![0])));
        // r9d = 202, then a loop that copies it to eax.
        let futex = "41 b9 ca 00 00 00  eb 02  66 90  4c 89 c8  0f 05  85 c0  75 f7  c3";
        assert_eq!(numbers(futex), Some(Some(vec![202])));
        let either = "b8 27 00 00 00  85 ff  74 05  b8 01 00 00 00  0f 05";
        assert_eq!(numbers(either), Some(Some(vec![1, 39])));
    }

    #[test]
    fn a_computed_number_is_unknown() {
        for text in [
            "48 89 f8  0f 05",                       // An argument.
            "b8 27 00 00 00  8b 45 f8  0f 05",       // From the stack.
            "b8 27 00 00 00  b4 01  0f 05",          // Changed through ah.
            "b8 27 00 00 00  0f 44 c1  0f 05",       // cmove
            "b8 27 00 00 00  e8 00 01 00 00  0f 05", // A function's result.
            "b8 27 00 00 00  ff e1  0f 05",          // After an indirect jump.
        ] {
            assert_eq!(numbers(text), Some(None), "{text}");
        }
    }
}
