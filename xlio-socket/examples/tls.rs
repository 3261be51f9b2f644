//! A TLS echo server on rustls. Only the `use` line of `TcpListener` differs from one on `std::net`.
//!
//! `cargo run --example tls 127.0.0.1:8443 certificate.pem key.pem`

use std::error::Error;
use std::io::{self, Read, Write};
use std::sync::Arc;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ServerConfig, ServerConnection, StreamOwned};
use xlio_socket::net::TcpListener;

fn echo(mut stream: impl Read + Write) -> io::Result<()> {
    let mut buffer = [0; 16 << 10];
    while let len @ 1.. = stream.read(&mut buffer)? {
        stream.write_all(&buffer[..len])?;
        stream.flush()?;
    }
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    let [_, address, certificate, key] = &Vec::from_iter(std::env::args())[..] else {
        return Err("usage: tls ADDRESS:PORT CERTIFICATE KEY".into());
    };
    let chain = CertificateDer::pem_file_iter(certificate)?.collect::<Result<_, _>>()?;
    #[expect(
        deprecated,
        reason = "ring builds far sooner than rustls's default provider"
    )]
    let provider = rustls::crypto::ring::default_provider();
    let config = ServerConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth();
    let config = Arc::new(config.with_single_cert(chain, PrivateKeyDer::from_pem_file(key)?)?);
    for stream in TcpListener::bind(address)?.incoming() {
        let stream = StreamOwned::new(ServerConnection::new(config.clone())?, stream?);
        std::thread::spawn(|| echo(stream).inspect_err(|error| eprintln!("{error}")));
    }
    Ok(())
}
