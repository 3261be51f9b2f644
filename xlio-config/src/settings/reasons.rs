//! Why groups of upstream's keys change nothing here.

pub const ADAPTER: &str = "the mlx5 back end has no such adjustment";
pub const POOLS: &str =
    "buffers come from one pool per ring, which grows on demand up to core.resources.memory_limit";
pub const PAGES: &str = "packet memory is ordinary pages, touched only when used";
pub const RING_SIZE: &str = "each back end sizes its own queues and batches";
pub const STEERING: &str = "steering is per flow, and the stack finds sockets by their headers";
pub const NEIGHBORS: &str = "the kernel resolves neighbours, and the library mirrors its table";
pub const SHADOW: &str = "every socket is also a kernel socket, which keeps Linux's behaviour";
pub const NEGOTIATED: &str = "the kernel makes the handshake, so its sysctls decide";
pub const TIMERS: &str = "timers run at their deadlines, not on a tick";
pub const POLLING: &str = "the polling loop has no such adjustment";
pub const SIGNALS: &str = "signals reach the program as they do without the library";
pub const WORKERS: &str =
    "the kernel accepts connections, so nginx's workers need no special handling";
pub const TLS: &str = "sockets that use kernel TLS stay on the kernel";
pub const OFFLOAD: &str = "each back end uses the offloads that it has";
