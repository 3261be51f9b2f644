//! The few things that `ip` would do, for machines without it. All act on the caller's namespace.

use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use anyhow::{Result, bail};
use netlink_packet_core::{NLM_F_ACK, NLM_F_CREATE, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
use netlink_packet_route::address::{AddressAttribute, AddressFlags, AddressMessage};
use netlink_packet_route::link::{
    InfoData, InfoKind, InfoVeth, LinkAttribute, LinkFlags, LinkInfo, LinkMessage,
};
use netlink_packet_route::route::{
    RouteAttribute, RouteHeader, RouteMessage, RouteMetric, RouteProtocol, RouteScope, RouteType,
};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage};
use rustix::net::{self, RecvFlags, SendFlags, SocketFlags, SocketType};

pub(crate) struct Netlink(OwnedFd);

/// One end of a veth pair.
pub(crate) struct End<'a> {
    pub name: &'a str,
    pub namespace: BorrowedFd<'a>,
}

impl Netlink {
    pub fn open() -> Result<Self> {
        Ok(Self(net::socket_with(
            net::AddressFamily::NETLINK,
            SocketType::RAW,
            SocketFlags::CLOEXEC,
            None,
        )?))
    }

    fn request(&self, message: RouteNetlinkMessage) -> Result<()> {
        let mut message = NetlinkMessage::from(message);
        message.header.flags = NLM_F_REQUEST | NLM_F_ACK | NLM_F_CREATE;
        message.finalize();
        let mut bytes = vec![0; message.buffer_len()];
        message.serialize(&mut bytes);
        net::send(&self.0, &bytes, SendFlags::empty())?;
        let mut reply = [0; 4096];
        let (length, _) = net::recv(&self.0, &mut reply, RecvFlags::empty())?;
        match NetlinkMessage::<RouteNetlinkMessage>::deserialize(&reply[..length])?.payload {
            NetlinkPayload::Error(ack) if ack.code.is_none() => Ok(()),
            NetlinkPayload::Error(error) => Err(error.to_io().into()),
            other => bail!("unexpected netlink reply {other:?}"),
        }
    }

    pub fn add_veth(&self, ends: [End<'_>; 2], queues: u32, mtu: u32) -> Result<()> {
        let [mut link, peer] = ends.map(|end| {
            let mut link = LinkMessage::default();
            link.attributes = vec![
                LinkAttribute::IfName(end.name.to_owned()),
                LinkAttribute::NetNsFd(end.namespace.as_raw_fd()),
                LinkAttribute::NumRxQueues(queues),
                LinkAttribute::NumTxQueues(queues),
                LinkAttribute::Mtu(mtu),
            ];
            link
        });
        link.attributes.push(LinkAttribute::LinkInfo(vec![
            LinkInfo::Kind(InfoKind::Veth),
            LinkInfo::Data(InfoData::Veth(InfoVeth::Peer(peer))),
        ]));
        self.request(RouteNetlinkMessage::NewLink(link))
    }

    /// Moves an interface to another namespace, where it has this name and MTU.
    pub fn move_link(&self, index: u32, to: End<'_>, mtu: u32) -> Result<()> {
        let mut link = LinkMessage::default();
        link.header.index = index;
        link.attributes = vec![
            LinkAttribute::IfName(to.name.to_owned()),
            LinkAttribute::NetNsFd(to.namespace.as_raw_fd()),
            LinkAttribute::Mtu(mtu),
        ];
        self.request(RouteNetlinkMessage::SetLink(link))
    }

    pub fn index(&self, name: &str) -> Result<u32> {
        Ok(net::netdevice::name_to_index(&self.0, name)?)
    }

    pub fn set_up(&self, name: &str) -> Result<()> {
        let mut link = LinkMessage::default();
        link.header.index = self.index(name)?;
        link.header.flags = LinkFlags::Up;
        link.header.change_mask = LinkFlags::Up;
        self.request(RouteNetlinkMessage::SetLink(link))
    }

    /// Adds an address, and a CUBIC route to its subnet: a namespace inherits the machine's
    /// congestion control, and baselines should not depend on that.
    pub fn add_address(&self, name: &str, address: IpAddr, subnet: IpAddr) -> Result<()> {
        let index = self.index(name)?;
        let (family, prefix) = if address.is_ipv4() {
            (AddressFamily::Inet, 24)
        } else {
            (AddressFamily::Inet6, 64)
        };

        let mut message = AddressMessage::default();
        message.header.family = family;
        message.header.prefix_len = prefix;
        message.header.index = index;
        message.attributes = vec![
            AddressAttribute::Local(address),
            AddressAttribute::Address(address),
            AddressAttribute::Flags(AddressFlags::Nodad | AddressFlags::Noprefixroute),
        ];
        self.request(RouteNetlinkMessage::NewAddress(message))?;

        let mut route = RouteMessage::default();
        route.header.address_family = family;
        route.header.destination_prefix_length = prefix;
        route.header.table = RouteHeader::RT_TABLE_MAIN;
        route.header.protocol = RouteProtocol::Static;
        route.header.scope = RouteScope::Link;
        route.header.kind = RouteType::Unicast;
        route.attributes = vec![
            RouteAttribute::Destination(subnet.into()),
            RouteAttribute::Oif(index),
            RouteAttribute::Metrics(vec![RouteMetric::CcAlgo("cubic".into())]),
        ];
        self.request(RouteNetlinkMessage::NewRoute(route))
    }

    /// Puts a route with CUBIC before the kernel's own to 127.0.0.1.
    pub fn use_cubic_on_loopback(&self) -> Result<()> {
        let mut route = RouteMessage::default();
        route.header.address_family = AddressFamily::Inet;
        route.header.destination_prefix_length = 32;
        route.header.table = libc::RT_TABLE_LOCAL;
        route.header.protocol = RouteProtocol::Static;
        route.header.scope = RouteScope::Host;
        route.header.kind = RouteType::Local;
        route.attributes = vec![
            RouteAttribute::Destination(Ipv4Addr::LOCALHOST.into()),
            RouteAttribute::Oif(self.index("lo")?),
            RouteAttribute::Metrics(vec![RouteMetric::CcAlgo("cubic".into())]),
        ];
        self.request(RouteNetlinkMessage::NewRoute(route))
    }
}
