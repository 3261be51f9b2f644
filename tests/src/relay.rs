//! A slow, long and reordering link, made of packet sockets because not every kernel has netem.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

/// 200 Mb/s.
const BYTE_TIME: Duration = Duration::from_nanos(40);
const QUEUE: Duration = Duration::from_millis(10);
const DELAY: Duration = Duration::from_millis(5);
const LATE_ONE_IN: u32 = 20;
const MAX_LATE_MICROS: u64 = 3000;
/// A `virtio_net_hdr` comes first, and carries an unfinished checksum across.
const MAX_FRAME: usize = 10 + 14 + 1500;

/// What became of the frames in one direction.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    /// All that came.
    pub frames: u64,
    /// Those dropped or overtaken on purpose.
    pub harmed: u64,
    /// Those that came uncut, larger than the MTU.
    pub oversized: u64,
}

/// Forwards in both directions on a thread, which ends soon after this is dropped.
#[derive(Debug)]
pub(crate) struct Relay(Arc<Mutex<[Tally; 2]>>);

impl Relay {
    /// Takes each direction's input and output interface, in the caller's namespace.
    pub fn start(ends: [[&str; 2]; 2]) -> Result<Self> {
        let [up, down] = ends.map(Direction::open);
        let mut directions = [up?, down?];
        let tallies = Arc::new(Mutex::default());
        let owner = Arc::downgrade(&tallies);
        thread::spawn(move || {
            while let Some(tallies) = owner.upgrade() {
                let due = directions.iter_mut().filter_map(Direction::forward).min();
                *tallies.lock().unwrap() = directions.each_ref().map(|direction| direction.tally);
                let wait = due.map_or(QUEUE, |due| due.saturating_duration_since(Instant::now()));
                let mut inputs = directions
                    .each_ref()
                    .map(|direction| PollFd::new(&direction.input, PollFlags::IN));
                let _ = poll(&mut inputs, wait.try_into().ok().as_ref());
            }
        });
        Ok(Self(tallies))
    }

    pub fn tallies(&self) -> [Tally; 2] {
        *self.0.lock().unwrap()
    }
}

struct Direction {
    input: OwnedFd,
    output: OwnedFd,
    /// When the link will have sent all that is queued.
    idle_at: Instant,
    /// By time of arrival and serial number.
    travelling: BTreeMap<(Instant, u64), Vec<u8>>,
    highest_arrived: u64,
    random: fastrand::Rng,
    tally: Tally,
}

impl Direction {
    fn open([input, output]: [&str; 2]) -> Result<Self> {
        Ok(Self {
            input: packet_socket(input, libc::ETH_P_ALL as u16)?,
            output: packet_socket(output, 0)?,
            idle_at: Instant::now(),
            travelling: BTreeMap::new(),
            highest_arrived: 0,
            random: fastrand::Rng::with_seed(1),
            tally: Tally::default(),
        })
    }

    /// Takes in what has come, sends what is due, and says when the next frame is.
    fn forward(&mut self) -> Option<Instant> {
        let mut buffer = [0; MAX_FRAME];
        let flags = RecvFlags::DONTWAIT | RecvFlags::TRUNC;
        while let Ok((_, len)) = net::recv(&self.input, &mut buffer, flags) {
            self.tally.frames += 1;
            match buffer.get(..len) {
                Some(frame) => self.enqueue(frame),
                None => self.tally.oversized += 1,
            }
        }
        let now = Instant::now();
        loop {
            let next = self.travelling.first_entry()?;
            let (due, serial) = *next.key();
            if due > now {
                return Some(due);
            }
            self.tally.harmed += u64::from(serial < self.highest_arrived);
            self.highest_arrived = self.highest_arrived.max(serial);
            let _ = net::send(&self.output, &next.remove(), SendFlags::DONTWAIT);
        }
    }

    fn enqueue(&mut self, frame: &[u8]) {
        let now = Instant::now();
        if self.idle_at > now + QUEUE {
            return;
        }
        self.idle_at = self.idle_at.max(now) + BYTE_TIME * frame.len() as u32;
        let mut due = self.idle_at + DELAY;
        if self.random.u32(..LATE_ONE_IN) == 0 {
            due += Duration::from_micros(self.random.u64(..MAX_LATE_MICROS));
        }
        self.travelling
            .insert((due, self.tally.frames), frame.to_vec());
    }
}

/// With a `protocol` of 0 it receives nothing.
fn packet_socket(interface: &str, protocol: u16) -> Result<OwnedFd> {
    let socket = net::socket_with(
        AddressFamily::PACKET,
        SocketType::RAW,
        SocketFlags::CLOEXEC,
        None,
    )?;
    let check = |status| match status {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    };
    for option in [libc::PACKET_VNET_HDR, libc::PACKET_IGNORE_OUTGOING] {
        let on: *const libc::c_int = &1;
        // SAFETY: the value is an `int`, of four bytes.
        check(unsafe {
            libc::setsockopt(socket.as_raw_fd(), libc::SOL_PACKET, option, on.cast(), 4)
        })?;
    }
    // A user namespace may not force it, and loses more of a burst.
    net::sockopt::set_socket_recv_buffer_size_force(&socket, 8 << 20)
        .or_else(|_| net::sockopt::set_socket_recv_buffer_size(&socket, 8 << 20))?;
    let address = libc::sockaddr_ll {
        sll_family: libc::AF_PACKET as u16,
        sll_protocol: protocol.to_be(),
        sll_ifindex: net::netdevice::name_to_index(&socket, interface)?.try_into()?,
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 0,
        sll_addr: [0; 8],
    };
    let len = size_of_val(&address) as libc::socklen_t;
    // SAFETY: the pointer and the length are those of `address`.
    check(unsafe { libc::bind(socket.as_raw_fd(), (&raw const address).cast(), len) })?;
    Ok(socket)
}
