//! Why groups of upstream's keys change nothing here.

pub const POOLS: &str =
    "buffers come from one pool per ring, which grows on demand up to core.resources.memory_limit";
pub const PAGES: &str =
    "no pages are reserved at the start, and huge ones are transparent, in the kernel's size";
pub const REFILL: &str =
    "the receive queue is always full, since each buffer is replaced as soon as it is used up";
pub const STEERING: &str = "steering is per flow, and the stack finds sockets by their headers";
pub const NEIGHBORS: &str = "the kernel resolves neighbours, and the library mirrors its table";
pub const SHADOW: &str = "every socket is also a kernel socket, which keeps Linux's behaviour";
pub const NEGOTIATED: &str = "the kernel makes the handshake, so its sysctls decide";
pub const TIMERS: &str = "timers run at their deadlines, not on a tick";
pub const PREFETCH: &str =
    "the buffer that was freed last is used next, and the stack prefetches its connections";
pub const SIGNALS: &str = "signals reach the program as they do without the library";
pub const WORKERS: &str =
    "the kernel accepts connections, so nginx's workers need no special handling";
pub const TLS: &str = "sockets that use kernel TLS stay on the kernel";
