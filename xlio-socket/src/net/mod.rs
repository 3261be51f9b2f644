//! Sockets with the methods of [`std::net`], whose data bypasses the kernel where it can.
//!
//! They take the same paths as a preloaded program's, and talk to preloaded peers: shared memory within
//! a host, a ring on an accelerated interface, and the kernel for everything else.
//!
//! ```
//! use std::io::{Read, Write};
//! use xlio_socket::net::{TcpListener, TcpStream}; // was std::net
//!
//! let listener = TcpListener::bind("127.0.0.1:0")?;
//! let mut client = TcpStream::connect(listener.local_addr()?)?;
//! let (mut server, _) = listener.accept()?;
//! for _ in 0..100 {
//!     client.write_all(b"ping")?;
//!     server.read_exact(&mut [0; 4])?;
//! }
//! println!("{}", client.path()); // local
//! # std::io::Result::Ok(())
//! ```
//!
//! A socket belongs to [the process's runtime](Runtime::global), which is set up from the environment,
//! unless a constructor whose name ends in `_in` names another.

mod keeper;
pub(crate) mod options;
mod path;
mod runtime;
pub(crate) mod socket;
mod tcp;
mod udp;

pub use std::net::{
    AddrParseError, IpAddr, Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, SocketAddrV4, SocketAddrV6,
    ToSocketAddrs,
};

pub use path::Path;
pub use runtime::{Builder, Runtime};
pub use tcp::{Incoming, TcpListener, TcpStream};
pub use udp::UdpSocket;
