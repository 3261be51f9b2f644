//! What needs assembly: the keeper's entry point, and variadic functions, which stable Rust
//! cannot define.

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
compile_error!("libxlio.so supports x86-64 and AArch64");

#[cfg(target_arch = "x86_64")]
std::arch::global_asm!(
    ".globl xlio_keeper_start; .hidden xlio_keeper_start; xlio_keeper_start:",
    "xor ebp, ebp; mov rdi, rsp; and rsp, -16; call {main}",
    main = sym crate::keeper::main,
);

#[cfg(target_arch = "aarch64")]
std::arch::global_asm!(
    ".globl xlio_keeper_start; .hidden xlio_keeper_start; .p2align 2; xlio_keeper_start:",
    "mov x29, xzr; mov x0, sp; bl {main}",
    main = sym crate::keeper::main,
);

/// A naked function's body that calls `$target(first, rest)`, where `rest` points at the remaining
/// arguments. They must all be pointers. Those in registers are put just below those on the stack.
macro_rules! with_argument_array {
    ($target:path) => {{
        #[cfg(target_arch = "x86_64")]
        std::arch::naked_asm!(
            "pop r11; push r9; push r8; push rcx; push rdx; push rsi; mov rsi, rsp; push r11",
            "call {target}",
            "pop r11; add rsp, 40; push r11; ret",
            target = sym $target,
        );
        #[cfg(target_arch = "aarch64")]
        std::arch::naked_asm!(
            "stp x30, x1, [sp, -64]!; stp x2, x3, [sp, 16]; stp x4, x5, [sp, 32]; stp x6, x7, [sp, 48]",
            "add x1, sp, 8; bl {target}",
            "ldr x30, [sp], 64; ret",
            target = sym $target,
        );
    }};
}

/// A naked function's body that calls `$hook` with its first three arguments, and then jumps to the address
/// that it returns with every argument as it was. The hook's fourth argument is the caller's address.
macro_rules! after_hook {
    ($hook:path) => {{
        #[cfg(target_arch = "x86_64")]
        std::arch::naked_asm!(
            "push rax; push rdi; push rsi; push rdx; push rcx; push r8; push r9; sub rsp, 128",
            ".irp n, 0, 1, 2, 3, 4, 5, 6, 7; movups [rsp + 16 * \\n], xmm\\n; .endr",
            "mov rcx, [rsp + 184]; call {hook}; mov r11, rax",
            ".irp n, 0, 1, 2, 3, 4, 5, 6, 7; movups xmm\\n, [rsp + 16 * \\n]; .endr",
            "add rsp, 128; pop r9; pop r8; pop rcx; pop rdx; pop rsi; pop rdi; pop rax; jmp r11",
            hook = sym $hook,
        );
        #[cfg(target_arch = "aarch64")]
        std::arch::naked_asm!(
            "stp x29, x30, [sp, -208]!; stp x0, x1, [sp, 16]; stp x2, x3, [sp, 32]; stp x4, x5, [sp, 48]; stp x6, x7, [sp, 64]",
            "stp q0, q1, [sp, 80]; stp q2, q3, [sp, 112]; stp q4, q5, [sp, 144]; stp q6, q7, [sp, 176]",
            "mov x3, x30; bl {hook}; mov x16, x0",
            "ldp q0, q1, [sp, 80]; ldp q2, q3, [sp, 112]; ldp q4, q5, [sp, 144]; ldp q6, q7, [sp, 176]",
            "ldp x0, x1, [sp, 16]; ldp x2, x3, [sp, 32]; ldp x4, x5, [sp, 48]; ldp x6, x7, [sp, 64]; ldp x29, x30, [sp], 208; br x16",
            hook = sym $hook,
        );
    }};
}

/// A naked function's body that jumps to `$otherwise`, unless the first argument is `$value`. Then it
/// jumps to `$special`, with the caller's address in place of that argument.
macro_rules! with_caller_if {
    ($value:expr, $special:path, $otherwise:path) => {{
        #[cfg(target_arch = "x86_64")]
        std::arch::naked_asm!(
            "cmp rdi, {value}; jne {otherwise}; mov rdi, [rsp]; jmp {special}",
            value = const $value,
            special = sym $special,
            otherwise = sym $otherwise,
        );
        #[cfg(target_arch = "aarch64")]
        std::arch::naked_asm!(
            "cmp x0, {value}; b.eq 2f; b {otherwise}",
            "2: mov x0, x30; b {special}",
            value = const $value,
            special = sym $special,
            otherwise = sym $otherwise,
        );
    }};
}

/// A naked function's body that calls `$hook` with its argument. That returns a function and an argument
/// for it, and the body jumps there, so that no frame of ours stays on the stack.
macro_rules! call_returned {
    ($hook:path) => {{
        #[cfg(target_arch = "x86_64")]
        std::arch::naked_asm!(
            "push rax; call {hook}; pop rcx; mov rdi, rdx; jmp rax",
            hook = sym $hook,
        );
        #[cfg(target_arch = "aarch64")]
        std::arch::naked_asm!(
            "stp x29, x30, [sp, -16]!; bl {hook}; ldp x29, x30, [sp], 16",
            "mov x16, x0; mov x0, x1; br x16",
            hook = sym $hook,
        );
    }};
}

pub(crate) use {after_hook, call_returned, with_argument_array, with_caller_if};
