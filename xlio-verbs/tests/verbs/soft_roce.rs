//! Registration, reliable queue pairs, rdmacm and interface mapping, on a real kernel's Soft-RoCE.

use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use xlio_tests::{Host, guest, wait_until};
use xlio_verbs::cm::{Event, EventChannel, EventKind, Id};
use xlio_verbs::topology::{BondMode, Links, Topology, Vlan};
use xlio_verbs::*;

const LEN: usize = 1 << 16;

/// A queue pair with its memory. The fields are in the worst order for dropping.
struct End {
    domain: ProtectionDomain,
    channel: CompletionChannel,
    queue: CompletionQueue,
    region: MemoryRegion,
    pair: QueuePair,
    memory: *mut u8,
}

impl End {
    fn new(device: &Device, id: Option<&Id>, extra: Access) -> Result<Self> {
        let domain = ProtectionDomain::new(device)?;
        let channel = CompletionChannel::new(device)?;
        let queue = CompletionQueue::new(device, 64, Some(&channel))?;
        let memory = vec![0; LEN].leak().as_mut_ptr();
        let access = Access::LOCAL_WRITE | Access::REMOTE_WRITE | Access::REMOTE_READ | extra;
        // SAFETY: the memory is never freed, and is read only between completions.
        let region = unsafe { domain.register(memory, LEN, access)? };
        assert_eq!(region.access(), access);
        let pair = match id {
            Some(id) => id.queue_pair(&domain, &queue, &queue, Limits::default())?,
            None => QueuePair::new(&domain, 1, &queue, &queue, Limits::default())?,
        };
        Ok(Self {
            domain,
            channel,
            queue,
            region,
            pair,
            memory,
        })
    }

    fn connected(extra: Access) -> Result<[Self; 2]> {
        let device = Device::open(guest::DEVICE)?;
        let [a, b] = [
            Self::new(&device, None, extra)?,
            Self::new(&device, None, extra)?,
        ];
        a.pair
            .connect(1, guest::GID_INDEX, &b.pair.address(1, guest::GID_INDEX)?)?;
        b.pair
            .connect(1, guest::GID_INDEX, &a.pair.address(1, guest::GID_INDEX)?)?;
        Ok([a, b])
    }

    fn bytes(&self, offset: usize, len: usize) -> Vec<u8> {
        // SAFETY: the tests stay inside the memory, and no request is under way.
        unsafe { std::slice::from_raw_parts(self.memory.add(offset), len).to_vec() }
    }

    fn remote(&self, offset: u64) -> Remote {
        Remote {
            address: self.region.address() + offset,
            key: self.region.remote_key(),
        }
    }

    fn receive(&self, id: u64) -> Result<()> {
        // SAFETY: see `new`.
        unsafe {
            self.pair
                .post_receive(id, &[self.region.segment(0, 16_000).unwrap()])?;
        }
        Ok(())
    }

    /// Works on `data`, at the start of the memory.
    fn request(&self, operation: Operation, data: &[u8], immediate: Option<u32>) -> Result<Status> {
        let segments = [self.region.segment(0, data.len()).unwrap()];
        let mut request = SendRequest::new(7, operation, &segments);
        request.immediate = immediate;
        // SAFETY: see `new`.
        unsafe {
            self.memory.copy_from(data.as_ptr(), data.len());
            self.pair.post_send(&request)?;
        }
        let done = self.next()?;
        assert_eq!((done.id(), done.queue_pair()), (7, self.pair.number()));
        Ok(done.status())
    }

    fn next(&self) -> Result<Completion> {
        let mut one = [Completion::default()];
        wait_until("a completion", || {
            Ok(!self.queue.poll(&mut one)?.is_empty())
        })?;
        Ok(one[0])
    }
}

fn is_readable(fd: impl AsFd, millis: i32) -> bool {
    let mut set = libc::pollfd {
        fd: fd.as_fd().as_raw_fd(),
        events: libc::POLLIN,
        revents: 0,
    };
    // SAFETY: one entry.
    unsafe { libc::poll(&raw mut set, 1, millis) == 1 }
}

fn exchange(a: &End, b: &End) -> Result<()> {
    let data: Vec<u8> = (0..10_000).map(|index| (index % 251) as u8).collect();
    b.receive(1)?;
    b.queue.arm()?;
    assert!(!is_readable(&b.channel, 0) && b.channel.take_event().is_none());
    assert_eq!(a.request(Operation::Send, &data, None)?, Status::SUCCESS);
    assert!(is_readable(&b.channel, 30_000));
    assert_eq!(b.channel.take_event(), Some(b.queue.id()));
    let got = b.next()?;
    assert_eq!(
        (
            got.id(),
            got.bytes(),
            got.immediate(),
            got.is_remote_write()
        ),
        (1, 10_000, None, false)
    );
    assert_eq!(b.bytes(0, data.len()), data);

    b.receive(2)?;
    assert_eq!(
        a.request(
            Operation::Write(b.remote(20_000)),
            &data[5..],
            Some(0x0102_0304)
        )?,
        Status::SUCCESS
    );
    let got = b.next()?;
    assert_eq!(
        (got.id(), got.immediate(), got.is_remote_write()),
        (2, Some(0x0102_0304), true)
    );
    assert_eq!(b.bytes(20_000, 9995), data[5..]);

    assert_eq!(
        a.request(Operation::Read(b.remote(20_001)), &[0; 9000], None)?,
        Status::SUCCESS
    );
    assert_eq!(a.bytes(0, 9000), data[6..9006]);
    Ok(())
}

fn with_and_without_relaxed_ordering() -> Result<()> {
    for extra in [Access::empty(), Access::RELAXED_ORDERING] {
        let [a, b] = End::connected(extra)?;
        exchange(&a, &b)?;
        assert_eq!(a.region.segment(LEN - 1, 2), None);
        a.receive(9)?;
        assert_eq!(
            a.request(Operation::Read(b.remote(LEN as u64 - 1)), &[0; 2], None)?,
            Status::REMOTE_ACCESS
        );
        assert_eq!(a.next()?.status(), Status::FLUSHED);
    }
    Ok(())
}

fn a_child_leaves_its_parents_objects_alone() -> Result<()> {
    let ends = End::connected(Access::empty())?;
    // SAFETY: the child only drops and exits, and the parent waits for it.
    unsafe {
        let (child, mut status) = (libc::fork(), -1);
        if child == 0 {
            drop(ends);
            libc::_exit(0);
        }
        assert_eq!(
            (libc::waitpid(child, &raw mut status, 0), status),
            (child, 0)
        );
    }
    exchange(&ends[0], &ends[1])
}

fn nothing_leaks_and_devices_do_not_mix() -> Result<()> {
    let open = || Ok::<_, std::io::Error>(std::fs::read_dir("/proc/self/fd")?.count());
    let before = open()?;
    let [a, b] = End::connected(Access::empty())?;
    let other = Device::open_above(guest::DEVICE, 500)?;
    assert!(
        other.descriptors().iter().all(|&fd| fd >= 500)
            && other.port(1)?.active
            && !other.has_failed()
    );
    let foreign = CompletionQueue::new(&other, 1, None)?;
    let mixed = QueuePair::new(&a.domain, 1, &foreign, &foreign, Limits::default());
    assert_eq!(mixed.unwrap_err().errno(), Some(libc::EINVAL));
    assert_eq!(
        mlx5::striding(&other).unwrap_err().errno(),
        Some(libc::EOPNOTSUPP)
    );
    drop((other, a, b, foreign));
    assert_eq!(open()?, before);
    Ok(())
}

fn event(channel: &EventChannel) -> Result<Event> {
    assert!(is_readable(channel, 30_000));
    channel.take_event()?.context("no event")
}

fn the_connection_manager() -> Result<()> {
    let (server, client) = (EventChannel::new()?, EventChannel::new()?);
    let listener = Id::new(&server)?;
    listener.bind((guest::ADDRESS, 0).into())?;
    listener.listen(4)?;
    assert!(server.take_event()?.is_none());
    let address = listener.local_address().context("not bound")?;
    for accept in [false, true] {
        let id = Id::new(&client)?;
        assert!(id.device().is_err() && id.disconnect().is_err());
        id.resolve_address(address, Duration::from_secs(20))?;
        assert!(matches!(event(&client)?.kind, EventKind::AddressResolved));
        id.resolve_route(Duration::from_secs(20))?;
        assert!(matches!(event(&client)?.kind, EventKind::RouteResolved));
        let a = End::new(&id.device()?, Some(&id), Access::empty())?;
        assert!(
            id.queue_pair(&a.domain, &a.queue, &a.queue, Limits::default())
                .is_err()
        );
        id.connect(b"hello")?;

        let request = event(&server)?;
        assert!(request.token == listener.token() && request.private_data.starts_with(b"hello"));
        let EventKind::ConnectRequest(peer) = request.kind else {
            bail!("{:?}", request.kind)
        };
        assert_eq!(peer.peer_address(), id.local_address());
        if !accept {
            peer.reject(b"no")?;
            let answer = event(&client)?;
            assert!(
                matches!(answer.kind, EventKind::Rejected)
                    && answer.private_data.starts_with(b"no")
            );
            continue;
        }
        let b = End::new(&peer.device()?, Some(&peer), Access::empty())?;
        peer.accept(b"welcome")?;
        let answer = event(&client)?;
        assert!(
            matches!(answer.kind, EventKind::Established)
                && answer.private_data.starts_with(b"welcome")
        );
        assert_eq!(
            (answer.token, event(&server)?.token),
            (id.token(), peer.token())
        );
        exchange(&a, &b)?;
        id.disconnect()?;
        assert!(matches!(event(&server)?.kind, EventKind::Disconnected));
    }
    Ok(())
}

fn interfaces_map_to_ports() -> Result<()> {
    let port = Topology::of(guest::INTERFACE)?
        .members
        .remove(0)
        .port
        .context("no port")?;
    assert_eq!(
        (&*port.device, port.number, port.mlx5),
        (guest::DEVICE, 1, false)
    );

    let host = Host::alone()?;
    let script = "link add m0 type dummy\nlink add m1 type dummy\nlink add name bond type bond mode active-backup\n\
                  link set m0 master bond\nlink set m1 master bond\nlink set bond up\n\
                  link add link bond name tagged type vlan id 77\n";
    std::fs::write(host.dir().join("links"), script)?;
    host.command("ip").words("-batch links").run()?;
    host.enter(|| {
        let found = Topology::of("tagged")?;
        let bond = found.bond.context("no bond")?;
        assert_eq!(
            (found.vlan, &*bond.name, bond.mode),
            (
                Some(Vlan {
                    protocol: Vlan::CUSTOMER,
                    id: 77
                }),
                "bond",
                BondMode::ActiveBackup
            )
        );
        assert_eq!(
            found
                .members
                .iter()
                .map(|member| &*member.name)
                .collect::<Vec<_>>(),
            ["m0", "m1"]
        );
        assert_eq!(
            Links::open(0)?.bond("bond")?.1,
            [("m0".into(), true), ("m1".into(), false)]
        );
        Ok(())
    })
}

/// One job, since each costs the guest a second or so.
#[test]
fn everything() -> Result<()> {
    guest::test(|| {
        assert_eq!(Device::names()?, [guest::DEVICE]);
        with_and_without_relaxed_ordering()?;
        a_child_leaves_its_parents_objects_alone()?;
        nothing_leaks_and_devices_do_not_mix()?;
        the_connection_manager()?;
        interfaces_map_to_ports()
    })
}
