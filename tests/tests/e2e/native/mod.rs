//! `xlio_socket::net` and `xlio_socket::tokio`, in this process and in the examples.

mod asynchronous;
mod blocking;
mod polling;
mod programs;

use std::net::SocketAddr;

use anyhow::Result;
use xlio_socket::Backend;
use xlio_socket::net::{self, Builder, Runtime};
use xlio_tests::{Family, Host, Network, Path};

use crate::PORT;

const PATHS: [Path; 3] = [Path::Kernel, Path::Local, Path::Packet];
/// Round trips after which both ends have left the kernel.
const WARM_UP: usize = 300;

fn builder(path: Path) -> Builder {
    let builder = Runtime::builder().shared_memory(path == Path::Local);
    let builder =
        builder.options(|options| (options.always_adopt, options.max_engines) = (true, 1));
    match path {
        Path::Packet => builder.interface(&Host::interface(0), Some(Backend::Packet)),
        Path::Xdp => builder.interface(&Host::interface(0), Some(Backend::Xdp)),
        Path::Kernel | Path::Local => builder,
    }
}

/// Two runtimes in this process, whose sockets are to take one path.
struct Ends {
    net: Network,
    path: Path,
    server: Runtime,
    client: Runtime,
}

impl Ends {
    fn new(path: Path) -> Result<Self> {
        Ok(Self {
            net: Network::new()?,
            path,
            server: builder(path).build(),
            client: builder(path).build(),
        })
    }

    fn address(&self) -> SocketAddr {
        self.net.server.address(Family::V4, PORT)
    }

    fn client_host(&self) -> &Host {
        match self.path {
            Path::Local => &self.net.server,
            _ => &self.net.client,
        }
    }

    /// Runs both at once, each on its host.
    fn run(
        &self,
        server: impl FnOnce() -> Result<()> + Send,
        client: impl FnOnce() -> Result<()> + Send,
    ) -> Result<()> {
        std::thread::scope(|scope| {
            let server = scope.spawn(|| self.net.server.enter(server));
            self.client_host().enter(client)?;
            server.join().expect("the server has panicked")
        })
    }

    /// A connection, as its server and its client have it.
    fn connect(&self) -> Result<(net::TcpStream, net::TcpStream)> {
        let (address, host) = (self.address(), self.client_host());
        let listener =
            (self.net.server).enter(|| net::TcpListener::bind_in(address, self.server))?;
        let client = host.enter(|| net::TcpStream::connect_in(address, self.client))?;
        let (server, peer) = self.net.server.enter(|| listener.accept())?;
        assert_eq!((peer, client.peer_addr()?), (client.local_addr()?, address));
        Ok((server, client))
    }

    #[track_caller]
    fn assert_path(&self, taken: net::Path) {
        let name = taken.to_string();
        assert!(
            name.starts_with(&self.path.to_string()),
            "{name}, not {}",
            self.path
        );
    }

    /// What the sockets say of themselves, the kernel's counters confirm.
    #[track_caller]
    fn assert_counters(&self, round_trips: usize) {
        let by_kernel = self.net.server.counters().unwrap().by_kernel() as usize;
        match self.path {
            Path::Kernel => assert!(by_kernel >= round_trips, "{by_kernel}"),
            path => assert!(by_kernel < round_trips / 4, "{by_kernel} on {path}"),
        }
    }
}

impl Drop for Ends {
    fn drop(&mut self) {
        self.net.server.enter(|| self.server.shutdown());
        self.client_host().enter(|| self.client.shutdown());
    }
}
