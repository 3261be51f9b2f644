//! Plays arbitrary bytes to an endpoint as if a peer had sent them.

use std::collections::VecDeque;
use std::io;

use crate::provider::{Link, Listening, Port, Transport};
use crate::span::{Span, SpanMut, total};
use crate::state::State;
use crate::wire::{Frame, Header, MAGIC, VERSION};
use crate::{
    Access, Address, Atomic, Datatype, Domain, Interface, Kind, Operator, Options, Provider,
    Receive, Remote, Result, Transmit,
};

const GUARD: u8 = 0xa5;
const PART: usize = 256;

/// A provider whose only peer says what it was given, a few bytes at a time, and then dies.
#[derive(Default)]
struct Script(VecDeque<u8>);

impl Transport for Script {
    fn listen(&mut self, _: Option<&str>) -> Result<Listening> {
        Ok((Address::shm("fuzz")?, vec![Box::new(std::mem::take(self))]))
    }
}

impl Port for Script {
    fn connect(&mut self, _: &Address) -> io::Result<Box<dyn Link>> {
        Ok(Box::new(Playing(std::mem::take(&mut self.0), 0)))
    }

    fn accept(&mut self) -> Option<Box<dyn Link>> {
        None
    }
}

struct Playing(VecDeque<u8>, usize);

impl Link for Playing {
    fn send(&mut self, parts: &[Span<'_>]) -> io::Result<usize> {
        Ok(total(parts).min(1 << 16))
    }

    fn receive(&mut self, mut into: SpanMut<'_>) -> io::Result<usize> {
        self.1 += 1;
        if self.1 < 8 || self.1.is_multiple_of(5) {
            return Ok(0);
        }
        match into.fill(Span::from(self.0.as_slices().0).take(37)) {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            len => Ok(self.0.drain(..len).len()),
        }
    }

    /// Like `shm`, so that the fast path is fuzzed too.
    fn peek(&mut self) -> Option<*const [u8]> {
        let next = self.0.as_slices().0;
        (self.1 >= 8 && !next.is_empty()).then(|| &raw const next[..next.len().min(150)])
    }

    fn consume(&mut self, len: usize) {
        self.0.drain(..len);
    }
}

/// Panics unless every operation completes exactly once and no byte changes outside the writable
/// region and the posted buffers. A valid `Hello` comes first, unless the input has its own.
pub fn frames(input: &[u8]) {
    play(input).expect("the set-up is valid");
}

fn play(input: &[u8]) -> Result<()> {
    let mut script = VecDeque::new();
    if input.first() != Some(&(Frame::Hello as u8)) {
        let hello = Header {
            len: 7.into(),
            key: MAGIC.into(),
            offset: VERSION.into(),
            ..Header::new(Frame::Hello, 0)
        };
        script.extend([zerocopy::IntoBytes::as_bytes(&hello), b"shm://a"].concat());
    }
    script.extend(input);
    // The odd parts are regions with keys 0 to 2, and the even ones guard them.
    let mut memory = vec![GUARD; 7 * PART];
    {
        let state = State::new(Box::new(Script(script)), Options::default());
        let domain = Domain::new(Interface::new(Provider::Shm, "", None), state);
        let start = memory.as_mut_ptr();
        // SAFETY: the parts are inside `memory`, which is not looked at until they are gone.
        let region = |key: usize, access| unsafe {
            domain.register(
                start.add((2 * key + 1) * PART),
                PART,
                access,
                Some(key as u64),
            )
        };
        let (_writable, readable) = (region(0, Access::all())?, region(1, Access::REMOTE_READ)?);
        let local = region(2, Access::empty())?;
        let (peers, queue) = (domain.address_vector()?, domain.completion_queue(16)?);
        let endpoint = domain.endpoint(None, &peers, &queue, &queue)?;
        let peer = peers.insert(&Address::shm("a")?)?;
        let at = Remote { key: 0, offset: 0 };
        let large = domain.allocate(100_000, Access::empty())?;
        endpoint.send(peer, large.slice(..)?, Transmit::new(0))?;
        endpoint.write(peer, readable.slice(..)?, at, Transmit::new(1).data(1))?;
        endpoint.read(peer, local.slice(..64)?, at, Transmit::new(2))?;
        endpoint.receive(local.slice(64..128)?, Receive::new(3).tag(0, 1).from(peer))?;
        endpoint.receive(local.slice(128..)?, Receive::new(4).multi(16).from(peer))?;
        let read = Atomic {
            operator: Operator::Read,
            datatype: Datatype::U8,
            operands: &[],
            compare: &[],
        };
        endpoint.atomic(peer, read, Some(large.slice(..64)?), at, Transmit::new(5))?;
        let mut ends = [0; 6];
        for round in 0..input.len() + 64 {
            if round == input.len() + 32 {
                peers.remove(peer)?;
            }
            while let Some(done) = queue.read()? {
                if !matches!(done.kind, Kind::RemoteWrite | Kind::RemoteAtomic)
                    && (done.context != 4 || done.released)
                {
                    ends[done.context as usize] += 1;
                }
            }
        }
        assert_eq!(ends, [1; 6]);
    }
    for part in [0, 2, 3, 4, 6] {
        assert!(
            memory[part * PART..][..PART]
                .iter()
                .all(|&byte| byte == GUARD)
        );
    }
    Ok(())
}

#[test]
fn generated_frames_do_no_harm() {
    use crate::atomic::Descriptor;
    let mut random = fastrand::Rng::with_seed(9);
    for _ in 0..20_000 {
        let mut input = Vec::new();
        for _ in 0..random.usize(1..8) {
            let mut number = || match random.u8(..8) {
                0..=2 => random.u64(..3),
                3 => 64,
                4 | 5 => random.u64(..300),
                6 => u64::MAX - random.u64(..300),
                _ => 100_000,
            };
            let [mut len, key, offset, data, mut address] = [(); 5].map(|()| number().into());
            let (kind, flags, status, id) = (
                random.u8(1..23),
                random.u8(..),
                random.u16(..3).into(),
                random.u32(..4).into(),
            );
            let (operator, datatype) = (random.u64(..20), random.u64(..15));
            let packed = operator | datatype << 8 | random.u64(..5) << 20 | random.u64(..2) << 32;
            if let Some(atomic) = Descriptor::unpack(packed).filter(|_| kind == Frame::Atomic as u8)
            {
                (address, len) = (packed.into(), (atomic.values_len() as u64).into());
            }
            input.extend(zerocopy::IntoBytes::as_bytes(&Header {
                kind,
                flags,
                status,
                id,
                len,
                key,
                offset,
                data,
                address,
            }));
            if [
                Frame::Message,
                Frame::Data,
                Frame::Write,
                Frame::Reply,
                Frame::Atomic,
            ]
            .iter()
            .any(|&frame| frame as u8 == kind)
            {
                input.resize(input.len() + len.get().min(300) as usize, 1);
            }
        }
        frames(&input);
    }
}
