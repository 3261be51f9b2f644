//! `libxlio.so`: the C library's socket calls on a user-space stack.
//!
//! A call on a descriptor that is not in our [`table`] goes straight to the C library. Any other
//! runs [`inside`], where signals and cancellation wait until we hold nothing.
//!
//! [`calls`] has the C library's names, and [`api`] XLIO's own. [`real`] reaches the functions that
//! they replace. The sockets themselves are `xlio-socket`'s endpoints: this crate adds what a C program
//! expects around them, which is descriptors, [`epoll`], [`signals`], cancellation and [`fork`].

mod allocator;
mod api;
mod arch;
mod arguments;
mod calls;
mod elf;
mod environment;
mod epoll;
mod faults;
mod fork;
mod frontend;
mod holders;
mod inline_calls;
mod inside;
mod keeper;
mod libuv;
mod log;
mod masks;
mod process;
mod real;
mod recent;
mod rules;
mod sanitizers;
mod setup;
mod signals;
mod table;
mod unseen;

// What a call needs on its way straight to the kernel is in these two sections. Each begins a page and fits in
// it, since after a context switch every page costs a TLB miss.
std::arch::global_asm!(
    ".pushsection xlio_hot_text, \"ax\", %progbits",
    ".balign 4096",
    ".popsection",
    ".pushsection xlio_hot_data, \"aw\", %progbits",
    ".balign 4096",
    ".popsection",
);

#[global_allocator]
static ALLOCATOR: allocator::Allocator = allocator::Allocator::new();

#[used]
#[unsafe(link_section = ".init_array")]
static LOAD: extern "C" fn() = setup::load;

/// Runs after the program's own exit handlers.
#[used]
#[unsafe(link_section = ".fini_array")]
static UNLOAD: extern "C" fn() = calls::process::exiting;
