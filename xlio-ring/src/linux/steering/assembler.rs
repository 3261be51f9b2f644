//! Just enough of an eBPF assembler (RFC 9669) for the steering programs.

use crate::linux::sys::Fd;

#[derive(Clone, Copy)]
pub struct Register(u8);

/// A helper's or the program's result.
pub const R0: Register = Register(0);
/// R1 to R4 are a helper's arguments, and do not survive the call.
pub const R1: Register = Register(1);
pub const R2: Register = Register(2);
pub const R3: Register = Register(3);
pub const R4: Register = Register(4);
pub const R6: Register = Register(6);
pub const R7: Register = Register(7);
pub const R8: Register = Register(8);
pub const R9: Register = Register(9);
/// The top of the stack.
pub const FRAME: Register = Register(10);

#[derive(Clone, Copy)]
pub enum Size {
    Word = 0x00,
    Half = 0x08,
    Byte = 0x10,
    Double = 0x18,
}

#[derive(Clone, Copy)]
pub enum Test {
    Equal = 0x10,
    Above = 0x20,
    AnyBit = 0x40,
    NotEqual = 0x50,
}

#[derive(Clone, Copy)]
pub struct Label(usize);

/// `struct bpf_insn`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Instruction {
    code: u8,
    registers: u8,
    offset: i16,
    immediate: i32,
}

#[derive(Default)]
pub struct Assembler {
    code: Vec<Instruction>,
    labels: Vec<usize>,
    jumps: Vec<(usize, Label)>,
}

impl Assembler {
    fn emit(&mut self, code: u8, to: Register, from: Register, offset: i16, immediate: i32) {
        let registers = match cfg!(target_endian = "little") {
            true => from.0 << 4 | to.0,
            false => to.0 << 4 | from.0,
        };
        self.code.push(Instruction {
            code,
            registers,
            offset,
            immediate,
        });
    }

    pub fn label(&mut self) -> Label {
        self.labels.push(0);
        Label(self.labels.len() - 1)
    }

    /// Makes `label` name the next instruction.
    pub fn place(&mut self, label: Label) {
        self.labels[label.0] = self.code.len();
    }

    pub fn set(&mut self, to: Register, value: i32) {
        self.emit(0xb7, to, R0, 0, value);
    }

    pub fn copy(&mut self, to: Register, from: Register) {
        self.emit(0xbf, to, from, 0, 0);
    }

    pub fn add(&mut self, to: Register, value: i32) {
        self.emit(0x07, to, R0, 0, value);
    }

    pub fn add_register(&mut self, to: Register, from: Register) {
        self.emit(0x0f, to, from, 0, 0);
    }

    pub fn and(&mut self, to: Register, mask: i32) {
        self.emit(0x57, to, R0, 0, mask);
    }

    pub fn shift_left(&mut self, to: Register, bits: i32) {
        self.emit(0x67, to, R0, 0, bits);
    }

    pub fn shift_right(&mut self, to: Register, bits: i32) {
        self.emit(0x77, to, R0, 0, bits);
    }

    pub fn shift_right_by_register(&mut self, to: Register, bits: Register) {
        self.emit(0x7f, to, bits, 0, 0);
    }

    pub fn xor_register(&mut self, to: Register, from: Register) {
        self.emit(0xaf, to, from, 0, 0);
    }

    /// Swaps a register with the word at `address`, which is also a full memory barrier.
    pub fn exchange(&mut self, address: Register, with: Register) {
        self.emit(0xc3, address, with, 0, 0xe1);
    }

    pub fn load(&mut self, size: Size, to: Register, base: Register, offset: i16) {
        self.emit(0x61 | size as u8, to, base, offset, 0);
    }

    /// Stores a register on the stack.
    pub fn store(&mut self, size: Size, offset: i16, from: Register) {
        self.store_at(size, FRAME, offset, from);
    }

    pub fn store_at(&mut self, size: Size, base: Register, offset: i16, from: Register) {
        self.emit(0x63 | size as u8, base, from, offset, 0);
    }

    /// Stores a constant on the stack.
    pub fn store_value(&mut self, size: Size, offset: i16, value: i32) {
        self.emit(0x62 | size as u8, FRAME, R0, offset, value);
    }

    pub fn stack_address(&mut self, to: Register, offset: i16) {
        self.copy(to, FRAME);
        self.add(to, offset.into());
    }

    pub fn map(&mut self, to: Register, map: &Fd) {
        const PSEUDO_MAP_FD: Register = Register(1);
        self.emit(0x18, to, PSEUDO_MAP_FD, 0, map.raw());
        self.emit(0, R0, R0, 0, 0);
    }

    /// Leaves in R0 the address of the value for the key on the stack, or 0.
    pub fn look_up(&mut self, map: &Fd, key: i16) {
        const MAP_LOOKUP_ELEM: i32 = 1;
        self.map(R1, map);
        self.stack_address(R2, key);
        self.call(MAP_LOOKUP_ELEM);
    }

    pub fn jump(&mut self, target: Label) {
        self.jumps.push((self.code.len(), target));
        self.emit(0x05, R0, R0, 0, 0);
    }

    pub fn jump_if(&mut self, register: Register, test: Test, value: i32, target: Label) {
        self.jumps.push((self.code.len(), target));
        self.emit(0x05 | test as u8, register, R0, 0, value);
    }

    pub fn call(&mut self, helper: i32) {
        self.emit(0x85, R0, R0, 0, helper);
    }

    /// Returns R0.
    pub fn exit(&mut self) {
        self.emit(0x95, R0, R0, 0, 0);
    }

    pub fn finish(mut self) -> Vec<Instruction> {
        for (at, label) in self.jumps {
            self.code[at].offset = self.labels[label.0] as i16 - at as i16 - 1;
        }
        self.code
    }
}
