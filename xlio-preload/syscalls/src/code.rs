//! Decoded instructions, and the constants that can be in a register when one of them runs.

/// A processor's instruction set, and how Linux is called on it.
pub(crate) struct Machine {
    /// The system-call instruction.
    pub(crate) syscall: &'static [u8],
    /// The registers with the call's number and with its first two arguments.
    pub(crate) number: Register,
    pub(crate) arguments: [Register; 2],
    /// `None` for bytes that are no instruction, or are cut short.
    pub(crate) decode: fn(&[u8]) -> Option<Instruction>,
    /// Every instruction starts at a multiple of this.
    pub(crate) alignment: usize,
}

/// A general register's number in the instruction set.
pub(crate) type Register = u8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Instruction {
    pub(crate) len: usize,
    pub(crate) effect: Effect,
}

/// What an instruction does to the low 32 bits of the general registers, or to the flow of control.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Effect {
    Set(Register, u32),
    Copy {
        to: Register,
        from: Register,
    },
    /// It may change any register whose bit is set.
    Writes(u32),
    /// It may go to this offset from its own start.
    Branch(i64),
    /// It always does.
    Jump(i64),
    /// A return, an indirect jump or a trap.
    Leave,
    /// A no-op, as compilers put between blocks.
    Padding,
    Invalid,
}

/// A run of instructions, each with its offset.
pub(crate) struct Code {
    instructions: Vec<(usize, Effect)>,
    /// The indices of each direct branch's target and of the branch, in order.
    branches: Vec<(usize, usize)>,
}

impl Code {
    pub(crate) fn decode(machine: &Machine, bytes: &[u8]) -> Self {
        let (mut instructions, mut offset) = (Vec::with_capacity(bytes.len() / 3), 0);
        while offset < bytes.len() {
            let decoded = (machine.decode)(&bytes[offset..]);
            instructions.push((offset, decoded.map_or(Effect::Invalid, |it| it.effect)));
            offset += decoded.map_or(machine.alignment, |it| it.len);
        }
        Self {
            instructions,
            branches: Vec::new(),
        }
    }

    /// The index of the instruction that starts at `offset`, if one does.
    pub(crate) fn index_at(&self, offset: usize) -> Option<usize> {
        (self.instructions.binary_search_by_key(&offset, |it| it.0)).ok()
    }

    /// Those from `before` instructions ahead of `index` to the one after it.
    pub(crate) fn around(&self, index: usize, before: usize) -> impl Iterator<Item = Effect> {
        let instructions = self.instructions.iter().take(index + 2);
        instructions
            .skip(index.saturating_sub(before))
            .map(|it| it.1)
    }

    /// Call before [`constants`](Self::constants).
    pub(crate) fn link_branches(&mut self) {
        let branch = |(index, &(offset, effect)): (usize, &(usize, Effect))| match effect {
            Effect::Branch(distance) | Effect::Jump(distance) => {
                let target = offset.checked_add_signed(distance as isize)?;
                Some((self.index_at(target)?, index))
            }
            _ => None,
        };
        let all = self.instructions.iter().enumerate();
        self.branches = all.filter_map(branch).collect();
        self.branches.sort_unstable();
    }

    /// Every value that `register` can have as the instruction at `index` starts, if all are constants.
    pub(crate) fn constants(&self, index: usize, register: Register) -> Option<Vec<u32>> {
        let (mut values, mut open) = (Vec::new(), vec![(index, register)]);
        let mut visited = vec![0u32; self.instructions.len()];
        while let Some((index, register)) = open.pop() {
            if visited[index] >> register & 1 != 0 {
                continue;
            }
            visited[index] |= 1 << register;
            // The first instruction gets its registers from the caller.
            let previous = index.checked_sub(1)?;
            let falls_in = !matches!(
                self.instructions[previous].1,
                Effect::Jump(_) | Effect::Leave
            );
            let first = self.branches.partition_point(|it| it.0 < index);
            let branches = self.branches[first..].iter().take_while(|it| it.0 == index);
            let mut sources = (branches.map(|it| it.1))
                .chain(falls_in.then_some(previous))
                .peekable();
            // Only an indirect jump leads here, from we know not where.
            if sources.peek().is_none() && self.instructions[index].1 != Effect::Padding {
                return None;
            }
            for source in sources {
                match self.instructions[source].1 {
                    Effect::Set(to, value) if to == register => values.push(value),
                    Effect::Copy { to, from } if to == register => open.push((source, from)),
                    Effect::Writes(mask) if mask >> register & 1 != 0 => return None,
                    Effect::Invalid => return None,
                    _ => open.push((source, register)),
                }
            }
        }
        (!values.is_empty()).then_some(values)
    }
}
