//! An HTTP server on hyper. Only the `use` line of `TcpListener` differs from one on `tokio::net`.
//!
//! `cargo run --features tokio --example http 127.0.0.1:8080`

use std::convert::Infallible;
use std::error::Error;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response, body::Incoming};
use hyper_util::rt::TokioIo;
use xlio_socket::tokio::TcpListener;

async fn hello(request: Request<Incoming>) -> Result<Response<String>, Infallible> {
    Ok(Response::new(format!("Hello, {}\n", request.uri().path())))
}

fn main() -> Result<(), Box<dyn Error>> {
    let address = std::env::args().nth(1).ok_or("usage: http ADDRESS:PORT")?;
    tokio::runtime::Runtime::new()?.block_on(async {
        let listener = TcpListener::bind(address).await?;
        loop {
            let (stream, peer) = listener.accept().await?;
            let http =
                http1::Builder::new().serve_connection(TokioIo::new(stream), service_fn(hello));
            tokio::spawn(
                async move { http.await.inspect_err(|error| eprintln!("{peer}: {error}")) },
            );
        }
    })
}
