//! Prints an address as the bytes that `fi_av_insert` takes, and reads them back.

use xlio_fabric_abi::{read_socket_address, socket_address_bytes};

fn main() -> Result<(), std::net::AddrParseError> {
    let bytes = socket_address_bytes(
        std::env::args()
            .nth(1)
            .unwrap_or("[::1]:9".into())
            .parse()?,
    );
    // SAFETY: the bytes are a whole socket address.
    let again = unsafe { read_socket_address(bytes.as_ptr().cast()) };
    println!("{bytes:02x?} is {again:?}");
    Ok(())
}
