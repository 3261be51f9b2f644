//! Finds the system calls that an ELF object makes without the C library, and that could touch a socket.
//!
//! [`Object::search`] looks for the bytes of the system-call instruction. Nearly all that it finds are
//! parts of other instructions, or data, so it decodes the function around each. For a real one it follows
//! the function's branches backwards, to the constants that can be in the call's number and arguments.

#![forbid(unsafe_code)]

#[cfg(any(test, target_arch = "aarch64"))]
mod aarch64;
mod calls;
mod code;
mod object;
#[cfg(any(test, target_arch = "x86_64"))]
mod x86_64;

pub use object::{Image, Object, Progress, Site};
