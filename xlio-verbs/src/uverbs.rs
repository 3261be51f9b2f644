//! Steering rules on a device that another process has opened.
//!
//! Each rule needs CAP_NET_RAW at the moment that it is made, but belongs to the open device. So a
//! privileged process can make rules for one that has dropped its privileges, given the device's
//! [descriptor](crate::Device::descriptors). libibverbs cannot name another process's queue pair, so
//! these are the kernel's own commands, from `<rdma/ib_user_verbs.h>`. No library is loaded.

use std::net::IpAddr;
use std::os::fd::{AsRawFd, BorrowedFd};

use crate::error::check;
use crate::raw::{Match, Packets};
use crate::{Error, Result};

/// `IB_USER_VERBS_EX_CMD_*`, with `IB_USER_VERBS_CMD_FLAG_EXTENDED`.
const CREATE_FLOW: u64 = 1 << 31 | 50;
const DESTROY_FLOW: u64 = 1 << 31 | 51;

/// `enum ib_flow_spec_type`.
const SPEC_ETH: u32 = 0x20;
const SPEC_IPV4: u32 = 0x30;
const SPEC_IPV6: u32 = 0x31;
const SPEC_TCP: u32 = 0x40;
const SPEC_UDP: u32 = 0x41;
const SPEC_ACTION_TAG: u32 = 0x1000;
const DONT_TRAP: u32 = 1 << 1;

/// Steers frames to the [queue pair](crate::raw::Receiver::handle) of an mlx5 `device`, and gives
/// the rule's handle. The rule lasts until it is destroyed, or the device's last descriptor closes.
pub fn create_flow(device: BorrowedFd<'_>, queue_pair: u32, port: u8, what: &Match) -> Result<u32> {
    const ACTION: &str = "make a steering rule";
    let specifications = specifications(what).ok_or(Error::os(ACTION, libc::EAFNOSUPPORT))?;
    let (count, specifications) = (specifications.len() as u8, specifications.concat());
    // `struct ib_uverbs_create_flow`, for a normal rule.
    let request = [
        &[0, queue_pair, 0].map(u32::to_ne_bytes).concat()[..],
        &(specifications.len() as u16).to_ne_bytes(),
        &what.priority.to_ne_bytes(),
        &[count, 0, 0, port],
        &(if what.shared { DONT_TRAP } else { 0 }).to_ne_bytes(),
        &specifications,
    ];
    invoke(device, ACTION, CREATE_FLOW, &request.concat()).map(|[_, handle]| handle)
}

/// Removes a rule that [`create_flow`] made. Needs no privilege.
pub fn destroy_flow(device: BorrowedFd<'_>, handle: u32) -> Result<()> {
    let request = [0, handle].map(u32::to_ne_bytes).concat();
    invoke(device, "remove a steering rule", DESTROY_FLOW, &request).map(drop)
}

/// A filter that is being put together, field by field.
#[derive(Default)]
struct Filter {
    value: Vec<u8>,
    mask: Vec<u8>,
}

impl Filter {
    /// The next field must have this value, or with `None` may have any.
    fn field<const N: usize>(mut self, value: Option<[u8; N]>) -> Self {
        self.value.extend(value.unwrap_or([0; N]));
        self.mask.extend(value.map_or([0; N], |_| [0xff; N]));
        self
    }

    fn any<const N: usize>(self) -> Self {
        self.field::<N>(None)
    }

    /// Behind a `struct ib_uverbs_flow_spec_hdr`.
    fn finish(self, kind: u32) -> Vec<u8> {
        let size = (8 + self.value.len() + self.mask.len()) as u16;
        let header = [&kind.to_ne_bytes()[..], &size.to_ne_bytes(), &[0; 2]].concat();
        [header, self.value, self.mask].concat()
    }
}

/// `None` if the addresses are of two families.
fn specifications(what: &Match) -> Option<Vec<Vec<u8>>> {
    let ether_type: u16 = if what.local.is_ipv4() { 0x0800 } else { 0x86dd };
    let mut link = (Filter::default().field(Some(what.mac)).any::<6>())
        .field(Some(ether_type.to_be_bytes()))
        .field(what.vlan.map(u16::to_be_bytes));
    // The tag's priority and drop-eligible bits do not count.
    link.mask[14] &= 0x0f;

    let icmp = |protocol| (what.packets == Packets::Icmp).then_some([protocol as u8]);
    let ipv4 = |remote: Option<[u8; 4]>, local| {
        let addresses = Filter::default().field(remote).field(Some(local));
        (addresses.field(icmp(libc::IPPROTO_ICMP)).any::<3>()).finish(SPEC_IPV4)
    };
    let ipv6 = |remote: Option<[u8; 16]>, local| {
        let addresses = Filter::default()
            .field(remote)
            .field(Some(local))
            .any::<4>();
        (addresses.field(icmp(libc::IPPROTO_ICMPV6)).any::<3>()).finish(SPEC_IPV6)
    };
    let network = match (what.remote.map(|remote| remote.ip()), what.local) {
        (None, IpAddr::V4(local)) => ipv4(None, local.octets()),
        (Some(IpAddr::V4(from)), IpAddr::V4(local)) => ipv4(Some(from.octets()), local.octets()),
        (None, IpAddr::V6(local)) => ipv6(None, local.octets()),
        (Some(IpAddr::V6(from)), IpAddr::V6(local)) => ipv6(Some(from.octets()), local.octets()),
        _ => return None,
    };

    let ports = |local: u16| {
        let remote = what.remote.map(|remote| remote.port().to_be_bytes());
        Filter::default()
            .field(Some(local.to_be_bytes()))
            .field(remote)
    };
    let transport = match what.packets {
        Packets::Tcp(port) => Some(ports(port).finish(SPEC_TCP)),
        Packets::Udp(port) => Some(ports(port).finish(SPEC_UDP)),
        Packets::Icmp | Packets::All => None,
    };
    let tag = (what.tag != 0).then(|| {
        let (value, reserved) = (what.tag.to_ne_bytes().into(), vec![0; 4]);
        Filter {
            value,
            mask: reserved,
        }
        .finish(SPEC_ACTION_TAG)
    });
    let all = [Some(link.finish(SPEC_ETH)), Some(network), transport, tag];
    Some(all.into_iter().flatten().collect())
}

/// `struct ib_uverbs_attr`.
#[repr(C)]
struct Attribute {
    id: u16,
    len: u16,
    flags: u16,
    reserved: u16,
    /// An address, or up to eight bytes of input themselves.
    data: u64,
}

/// `struct ib_uverbs_ioctl_hdr` and its attributes.
#[repr(C)]
struct Call {
    length: u16,
    object: u16,
    method: u16,
    count: u16,
    reserved: u64,
    driver: u32,
    more_reserved: u32,
    attributes: [Attribute; 3],
}

/// Runs a command through `UVERBS_METHOD_INVOKE_WRITE`. The kernel refuses a plain `write` from
/// anyone whose credentials are not those that opened the device.
fn invoke(
    device: BorrowedFd<'_>,
    action: &'static str,
    command: u64,
    request: &[u8],
) -> Result<[u32; 2]> {
    const RDMA_VERBS_IOCTL: libc::Ioctl = 0xc018_1b01_u32 as _;
    const RDMA_DRIVER_MLX5: u32 = 1;
    const MANDATORY: u16 = 1;
    const CORE_IN: u16 = 0;
    const CORE_OUT: u16 = 1;
    const WRITE_CMD: u16 = 2;
    let attribute = |id, len: usize, data| Attribute {
        id,
        len: len as u16,
        flags: MANDATORY,
        reserved: 0,
        data,
    };
    let input = <[u8; 8]>::try_from(request).map_or(request.as_ptr() as u64, u64::from_ne_bytes);
    let mut response = [0; 2];
    let mut call = Call {
        length: size_of::<Call>() as u16,
        object: 0,
        method: 0,
        count: 3,
        reserved: 0,
        driver: RDMA_DRIVER_MLX5,
        more_reserved: 0,
        attributes: [
            attribute(WRITE_CMD, 8, command),
            attribute(CORE_IN, request.len(), input),
            attribute(
                CORE_OUT,
                size_of_val(&response),
                response.as_mut_ptr() as u64,
            ),
        ],
    };
    // SAFETY: the kernel reads the request, and writes only the call and the response.
    let status = unsafe { libc::ioctl(device.as_raw_fd(), RDMA_VERBS_IOCTL, &raw mut call) };
    check(action, status).map(|()| response)
}
