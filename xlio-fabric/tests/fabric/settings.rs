//! The effect of each setting, the limits of queues, and what is not supported.

use anyhow::{Context, Result};
use xlio_fabric::*;

use crate::memory::private;
use crate::side::{TIMEOUT, at};

/// An endpoint with all that it needs.
pub struct Node {
    pub endpoint: Endpoint,
    pub queue: CompletionQueue,
    pub peers: AddressVector,
    pub domain: Domain,
}

impl Node {
    pub fn open(query: &Query, options: Options, queue_size: usize) -> Result<Self> {
        let domain =
            Fabric::open(interfaces(query)?.first().context("no interface")?).domain(options)?;
        let (peers, queue) = (
            domain.address_vector()?,
            domain.completion_queue(queue_size)?,
        );
        Ok(Self {
            endpoint: domain.endpoint(None, &peers, &queue, &queue)?,
            queue,
            peers,
            domain,
        })
    }

    pub fn shm(options: Options) -> Result<Self> {
        Self::open(&Query::new().provider(Provider::Shm), options, 16)
    }

    pub fn next(&self) -> Result<Completion> {
        self.queue.wait(Some(TIMEOUT))?.context("no completion")
    }
}

pub fn with(change: impl FnOnce(&mut Options)) -> Result<Node> {
    let mut options = Options::default();
    change(&mut options);
    Node::shm(options)
}

/// The mapped, uncached, bulk and framed bytes of a write and a read of each size.
fn traffic(node: Node, is_mappable: bool, sizes: &[usize]) -> Result<[u64; 4]> {
    let myself = node.peers.insert(node.endpoint.address())?;
    let local = node.domain.allocate(4 << 20, Access::empty())?;
    let target = if is_mappable {
        node.domain.allocate(4 << 20, Access::all())?
    } else {
        private(&node.domain, 4096, Access::all())?
    };
    for &size in sizes {
        node.endpoint.write(
            myself,
            local.slice(..size)?,
            at(target.key(), 0),
            Transmit::new(0),
        )?;
        assert_eq!(node.next()?.fault, None);
        node.endpoint.read(
            myself,
            local.slice(..size)?,
            at(target.key(), 0),
            Transmit::new(0),
        )?;
        assert_eq!(node.next()?.fault, None);
    }
    let Counters {
        mapped_bytes,
        uncached_bytes,
        bulk_bytes,
        framed_bytes,
        ..
    } = node.domain.counters();
    Ok([mapped_bytes, uncached_bytes, bulk_bytes, framed_bytes])
}

#[test]
fn the_bypass_settings_choose_the_mechanism() -> Result<()> {
    let sizes = [128, 256, 257];
    let lpp = || {
        with(|options| {
            (options.max_wr_osbypass_size, options.max_rd_osbypass_size) = (Some(256), Some(128))
        })
    };
    assert_eq!(traffic(with(|_| ())?, true, &sizes)?, [1282, 0, 0, 0]);
    assert_eq!(traffic(with(|_| ())?, false, &sizes)?, [0, 0, 1282, 0]);
    assert_eq!(traffic(lpp()?, true, &sizes)?, [512, 0, 770, 0]);
    assert_eq!(traffic(lpp()?, false, &sizes)?, [0, 0, 770, 512]);
    assert_eq!(
        traffic(
            with(|options| options.disable_osbypass = true)?,
            true,
            &sizes
        )?,
        [0, 0, 1282, 0]
    );
    Ok(())
}

#[test]
fn system_memcpy_keeps_large_writes_in_the_cache() -> Result<()> {
    assert_eq!(
        traffic(with(|_| ())?, true, &[4 << 20])?,
        [8 << 20, 4 << 20, 0, 0]
    );
    assert_eq!(
        traffic(
            with(|options| options.system_memcpy = true)?,
            true,
            &[4 << 20]
        )?,
        [8 << 20, 0, 0, 0]
    );
    Ok(())
}

#[test]
fn an_operation_that_could_overrun_its_queue_is_refused() -> Result<()> {
    let node = with(|_| ())?;
    let post = |context| {
        node.endpoint
            .receive(Buffer::empty(), Receive::new(context))
    };
    (0..16).try_for_each(post)?;
    assert!(matches!(post(16), Err(Error::Again)));
    assert!(node.endpoint.cancel(0)?);
    assert!(post(16).is_err(), "an unread completion takes room");
    assert_eq!(node.next()?.fault, Some(Fault::Cancelled));
    Ok(post(16)?)
}

#[test]
fn closing_a_domain_cleans_up_or_is_refused() -> Result<()> {
    let (closed, other) = (with(|_| ())?, with(|_| ())?);
    closed.domain.close()?;
    assert!(matches!(closed.queue.read(), Err(Error::Closed)));
    other.endpoint.inject(
        other.peers.insert(closed.endpoint.address())?,
        &[],
        Transmit::silent(),
    )?;
    assert_eq!(other.next()?.fault, Some(Fault::Unreachable));

    let Node {
        endpoint,
        queue,
        peers,
        domain,
    } = with(|options| options.domain_cleanup = false)?;
    drop((queue, peers));
    assert!(matches!(domain.close(), Err(Error::Busy)));
    drop(endpoint);
    Ok(domain.close()?)
}

#[test]
fn removing_a_peer_cancels_what_waits_for_it() -> Result<()> {
    let (node, idle) = (with(|_| ())?, with(|_| ())?);
    let peer = node.peers.insert(idle.endpoint.address())?;
    node.endpoint
        .inject(peer, &[], Transmit::new(1).level(Level::Delivery))?;
    node.endpoint
        .receive(Buffer::empty(), Receive::new(2).from(peer))?;
    node.peers.remove(peer)?;
    assert_eq!(
        [node.next()?.fault, node.next()?.fault],
        [Some(Fault::Cancelled); 2]
    );
    assert!(node.endpoint.inject(peer, &[], Transmit::silent()).is_err());
    Ok(())
}

#[test]
fn what_is_missing_is_not_supported() -> Result<()> {
    let interface = interfaces(&Query::new().provider(Provider::Shm))?.remove(0);
    interface.require(Feature::Atomics)?;
    for feature in [
        Feature::ConnectionManagement,
        Feature::ScalableEndpoints,
        Feature::PassiveEndpoints,
        Feature::SharedReceiveContexts,
    ] {
        assert!(matches!(
            interface.require(feature),
            Err(Error::NotSupported(_))
        ));
    }
    Ok(())
}
