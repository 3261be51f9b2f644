//! The general registers that each AArch64 instruction may write.
//!
//! The encodings are in the Arm Architecture Reference Manual, chapter C4.

use crate::code::{Effect, Instruction, Machine, Register};

const SVC_0: u32 = 0xd400_0001;

pub(crate) const MACHINE: Machine = Machine {
    syscall: &SVC_0.to_le_bytes(),
    number: 8,
    arguments: [0, 1],
    decode,
    alignment: 4,
};

fn decode(bytes: &[u8]) -> Option<Instruction> {
    use Effect::*;
    const NOP: u32 = 0xd503_201f;
    const ZERO_REGISTER: Register = 31;
    /// x0 and x1. A compiler reads no other register after a call unless it knows that the callee keeps it.
    const RESULTS: u32 = 3;
    let word = u32::from_le_bytes(*bytes.first_chunk()?);
    let is = |mask: u32, value: u32| word & mask == value;
    let register = |shift: u32| (word >> shift & 31) as Register;
    let bit = |shift: u32| 1 << register(shift);
    // A signed count of instructions.
    let distance = |shift: u32, width: u32| {
        i64::from((word << (32 - shift - width)) as i32 >> (32 - width)) * 4
    };
    let effect = match word {
        NOP => Padding,
        SVC_0 => Writes(1),
        _ if is(0xffff_0000, 0) => Invalid,
        // MOVZ with no shift, and ORR with the zero register.
        _ if is(0x7fe0_0000, 0x5280_0000) => Set(register(0), word >> 5 & 0xffff),
        _ if is(0x7fe0_ffe0, 0x2a00_03e0) => match (register(0), register(16)) {
            (to, ZERO_REGISTER) => Set(to, 0),
            (to, from) => Copy { to, from },
        },
        // B; B.cond, CBZ and CBNZ; TBZ and TBNZ.
        _ if is(0xfc00_0000, 0x1400_0000) => Jump(distance(0, 26)),
        _ if is(0xff00_0000, 0x5400_0000) || is(0x7e00_0000, 0x3400_0000) => {
            Branch(distance(5, 19))
        }
        _ if is(0x7e00_0000, 0x3600_0000) => Branch(distance(5, 14)),
        // BL and BLR; BR, RET and BRK.
        _ if is(0xfc00_0000, 0x9400_0000) || is(0xfee0_0000, 0xd620_0000) => Writes(RESULTS),
        _ if is(0xfe00_0000, 0xd600_0000) || is(0xffe0_0000, 0xd420_0000) => Leave,
        // A store, and a load, at an unsigned offset.
        _ if is(0x3bc0_0000, 0x3900_0000) => Writes(0),
        _ if is(0x3b00_0000, 0x3900_0000) => Writes(bit(0)),
        // Any other may also write a second register, its base or a status.
        _ if is(0x0a00_0000, 0x0800_0000) => Writes(bit(0) | bit(5) | bit(10) | bit(16)),
        _ => Writes(bit(0)),
    };
    Some(Instruction { len: 4, effect })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::code::Code;

    /// The values of `register` at the first `svc #0`.
    fn values(words: &[u32], register: Register) -> Option<Vec<u32>> {
        let bytes: Vec<_> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
        let mut code = Code::decode(&MACHINE, &bytes);
        code.link_branches();
        let offset = memchr::memmem::find(&bytes, MACHINE.syscall)?;
        code.constants(code.index_at(offset)?, register)
    }

    #[test]
    fn a_number_is_followed_through_registers_and_branches() {
        // mov x9, #98; b 1f; ret; 1: mov x8, x9; mov w0, #2; svc #0; cbnz w0, 1b
        let futex = [
            0xd280_0c49,
            0x1400_0002,
            0xd65f_03c0,
            0xaa09_03e8,
            0x5280_0040,
            SVC_0,
            0x35ff_ffa0,
        ];
        assert_eq!(values(&futex, MACHINE.number), Some(vec![98]));
        assert_eq!(values(&futex, MACHINE.arguments[0]), Some(vec![2]));
    }

    #[test]
    fn a_computed_number_is_unknown() {
        // After mov x8, #98: mov x8, x0; ldr x8, [sp, #8]; ldp x7, x8, [sp]; add x8, x8, #1
        for word in [0xaa00_03e8, 0xf940_07e8, 0xa940_23e7, 0x9100_0508] {
            assert_eq!(values(&[0xd280_0c48, word, SVC_0], MACHINE.number), None);
        }
    }
}
