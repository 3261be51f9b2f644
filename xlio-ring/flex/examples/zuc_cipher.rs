//! LTE's 128-EEA3 cipher and 128-EIA3 integrity code, served over a reliable fabric endpoint.
//!
//! `zuc_cipher serve tcp|verbs|shm NODE` prints the server's address.
//! `zuc_cipher ask ADDRESS NODE` prints the result for each line of its input, which is
//! `eea3|eia3 KEY COUNT BEARER DIRECTION BITS DATA`, all in hexadecimal but `BITS`.
//!
//! A message has a 64-byte header, and then the data: byte 0 is the operation, 1 the status, 2-3 the
//! length in bits, 4-11 an id, 12-27 the key, 28-31 the count, 32 the bearer, 33 the direction, and in
//! a reply 44-47 the integrity code. Keys travel in the clear, so the fabric must be trusted.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use xlio_fabric::{
    Access, Address, AddressVector, CompletionQueue, Endpoint, Fabric, Options, Peer, Provider,
    Query, Receive, Region, Transmit, interfaces,
};

const CIPHER: u8 = 0;
const INTEGRITY: u8 = 1;
/// Its data is the client's address.
const HELLO: u8 = 2;
const HEADER: usize = 64;
const MAX_MESSAGE: usize = HEADER + (1 << 13);

struct Link {
    endpoint: Endpoint,
    peers: AddressVector,
    sent: CompletionQueue,
    received: CompletionQueue,
    memory: [Region; 2],
}

impl Link {
    fn open(provider: Provider, node: &str) -> Result<Self> {
        let interface = interfaces(&Query::new().provider(provider).node(node))?
            .pop()
            .context("no such interface")?;
        let domain = Fabric::open(&interface).domain(Options::from_env()?)?;
        let (peers, sent, received) = (
            domain.address_vector()?,
            domain.completion_queue(16)?,
            domain.completion_queue(16)?,
        );
        let memory = [
            domain.allocate(MAX_MESSAGE, Access::empty())?,
            domain.allocate(MAX_MESSAGE, Access::empty())?,
        ];
        Ok(Self {
            endpoint: domain.endpoint(None, &peers, &sent, &received)?,
            peers,
            sent,
            received,
            memory,
        })
    }

    fn send(&self, to: Peer, message: &[u8]) -> Result<()> {
        self.memory[0].write(0, message)?;
        self.endpoint
            .send(to, self.memory[0].slice(..message.len())?, Transmit::new(0))?;
        let done = self
            .sent
            .wait(Some(Duration::from_secs(60)))?
            .context("the peer does not answer")?;
        Ok(done.fault.map_or(Ok(()), Err)?)
    }

    /// A message that did not arrive whole is empty.
    fn receive(&self, limit: Option<Duration>) -> Result<(Option<Peer>, Vec<u8>)> {
        self.endpoint
            .receive(self.memory[1].slice(..)?, Receive::new(0))?;
        let done = self
            .received
            .wait(limit)?
            .context("the peer does not answer")?;
        Ok((
            done.peer,
            self.memory[1].to_vec(..done.fault.map_or(done.len, |_| 0))?,
        ))
    }
}

/// Turns a request into its reply, unless it is malformed.
fn execute(message: &mut Vec<u8>) -> Option<()> {
    let (header, data) = message.split_first_chunk_mut::<HEADER>()?;
    let bits = usize::from(u16::from_be_bytes([header[2], header[3]]));
    let (key, count) = (
        *header[12..].first_chunk()?,
        u32::from_be_bytes(*header[28..].first_chunk()?),
    );
    let (bearer, direction) = (header[32], header[33]);
    header[12..].fill(0);
    (bits <= 8 * data.len() && bearer < 32 && direction < 2).then_some(())?;
    match header[0] {
        CIPHER => zuc::eea3::eea3_xor_inplace(count, bearer, direction, &key, data, bits),
        INTEGRITY => {
            header[44..48].copy_from_slice(
                &zuc::eia3::Eia3Mac::compute(count, bearer, direction, &key, data, bits)
                    .to_be_bytes(),
            );
            message.truncate(HEADER);
        }
        _ => return None,
    }
    Some(())
}

fn serve(link: &Link) -> Result<()> {
    println!("{}", link.endpoint.address());
    loop {
        let (mut peer, mut message) = link.receive(None)?;
        if message.first() == Some(&HELLO) {
            let address = message
                .get(HEADER..)
                .and_then(|text| str::from_utf8(text).ok()?.parse().ok());
            peer = address.and_then(|address| link.peers.insert(&address).ok());
        } else if execute(&mut message).is_none() {
            message.resize(HEADER, 0);
            message[1] = 1;
        }
        if let Some(Err(error)) = peer.map(|peer| link.send(peer, &message)) {
            eprintln!("a reply was lost: {error:#}");
        }
    }
}

fn bytes(hex: &str) -> Result<Vec<u8>> {
    let byte = |at| {
        Ok(u8::from_str_radix(
            hex.get(at..at + 2).context("a byte has two digits")?,
            16,
        )?)
    };
    (0..hex.len()).step_by(2).map(byte).collect()
}

fn ask(link: &Link, server: &Address) -> Result<()> {
    let server = link.peers.insert(server)?;
    let call = |message: &[u8]| {
        link.send(server, message)
            .and_then(|()| Ok(link.receive(Some(Duration::from_secs(60)))?.1))
    };
    call(
        &[
            &[HELLO; HEADER],
            link.endpoint.address().to_string().as_bytes(),
        ]
        .concat(),
    )?;
    for (id, line) in (0u64..).zip(std::io::stdin().lines()) {
        let line = line?;
        let [
            name @ ("eea3" | "eia3"),
            key,
            count,
            bearer,
            direction,
            bits,
            data,
        ] = line.split_whitespace().collect::<Vec<_>>()[..]
        else {
            bail!("a line is: eea3|eia3 KEY COUNT BEARER DIRECTION BITS DATA");
        };
        ensure!(key.len() == 32, "a key has 16 bytes");
        let mut request = vec![if name == "eea3" { CIPHER } else { INTEGRITY }, 0];
        request.extend(
            bits.parse::<u16>()?
                .to_be_bytes()
                .into_iter()
                .chain(id.to_be_bytes())
                .chain(bytes(key)?),
        );
        request.extend(u32::from_str_radix(count, 16)?.to_be_bytes());
        request.extend([u8::from_str_radix(bearer, 16)?, direction.parse()?]);
        request.resize(HEADER, 0);
        request.extend(bytes(data)?);
        let reply = call(&request)?;
        ensure!(
            reply.len() >= HEADER && reply[4..12] == id.to_be_bytes(),
            "the reply is not for this request"
        );
        let result = if name == "eea3" {
            &reply[HEADER..]
        } else {
            &reply[44..48]
        };
        match reply[1] {
            0 => println!(
                "{}",
                result
                    .iter()
                    .map(|byte| format!("{byte:02x}"))
                    .collect::<String>()
            ),
            _ => println!("refused"),
        }
    }
    Ok(())
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match &arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["serve", provider, node] => serve(&Link::open(provider.parse()?, node)?),
        ["ask", server, node] => {
            let server: Address = server.parse()?;
            ask(&Link::open(server.provider(), node)?, &server)
        }
        _ => bail!("usage: zuc_cipher serve PROVIDER NODE, or zuc_cipher ask ADDRESS NODE"),
    }
}
