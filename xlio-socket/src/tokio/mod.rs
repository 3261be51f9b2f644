//! Sockets with the methods of `tokio::net`, whose data bypasses the kernel where it can.
//!
//! They are [`net`](crate::net)'s sockets without blocking, so they take the same paths and settings.
//! They work on both of tokio's runtimes, whose I/O driver must be enabled.
//!
//! ```
//! use tokio::io::{AsyncReadExt, AsyncWriteExt};
//! use xlio_socket::tokio::{TcpListener, TcpStream}; // was tokio::net
//!
//! # tokio::runtime::Builder::new_current_thread().enable_io().build()?.block_on(async {
//! let listener = TcpListener::bind("127.0.0.1:0").await?;
//! let mut client = TcpStream::connect(listener.local_addr()?).await?;
//! let (mut server, _) = listener.accept().await?;
//! client.write_all(b"ping").await?;
//! server.read_exact(&mut [0; 4]).await?;
//! # std::io::Result::Ok(())
//! # })?;
//! # std::io::Result::Ok(())
//! ```
//!
//! **Cancellation.** Bytes move only in the poll that returns them, so a future that is dropped, as by
//! `select!` or `timeout`, has read, written and accepted nothing.
//!
//! **Waiting.** While a socket is outside the kernel, one task on its tokio runtime polls the rings
//! whenever a worker has nothing else to do. After the [spin](crate::net::Builder::spin) it arms them
//! and sleeps in tokio's own `epoll_wait`, so an idle program uses no processor. If another task keeps
//! its worker, a thread notices within 4 ms and has the other workers go on.

mod driver;
mod readiness;
mod split;
mod standby;
mod tcp;
mod udp;

pub use split::{OwnedReadHalf, OwnedWriteHalf, ReadHalf, ReuniteError, WriteHalf};
pub use tcp::{TcpListener, TcpStream};
pub use udp::UdpSocket;
