//! `fi_getinfo`: what we offer, narrowed by the caller's hints.

use std::ffi::{c_char, c_int, c_void};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::{mem, ptr};

use xlio_fabric::{Interface, MAX_COMPLETIONS, MAX_INJECT, MAX_TRANSFER, QUEUE_DEPTH};
use xlio_fabric_abi::*;

use crate::calls::{IOV_LIMIT, RX_FLAGS, TX_FLAGS};
use crate::object::{Errno, Result, explain, status, text};
use crate::settings;

/// What the names of fabrics begin with whose domains use verbs.
pub const VERBS_PREFIX: &str = "verbs:";

const NOTHING: Errno = Errno(libc::ENODATA);
const KINDS: u64 = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC;
const MESSAGE_ROLES: u64 = FI_SEND | FI_RECV;
const RMA_ROLES: u64 = FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
const REACH: u64 = FI_LOCAL_COMM | FI_REMOTE_COMM;
const TX_CAPS: u64 = KINDS | FI_SEND | FI_READ | FI_WRITE;
const RX_CAPS: u64 = KINDS
    | FI_RECV
    | FI_REMOTE_READ
    | FI_REMOTE_WRITE
    | FI_DIRECTED_RECV
    | FI_MULTI_RECV
    | FI_RMA_EVENT
    | FI_SOURCE;
const CAPS: u64 = TX_CAPS | RX_CAPS | REACH;
const ORDER: u64 = FI_ORDER_RAR
    | FI_ORDER_RAW
    | FI_ORDER_WAR
    | FI_ORDER_WAW
    | FI_ORDER_SAW
    | FI_ORDER_SAS
    | FI_ORDER_RMA_RAR
    | FI_ORDER_RMA_RAW
    | FI_ORDER_RMA_WAR
    | FI_ORDER_RMA_WAW
    | FI_ORDER_ATOMIC_RAR
    | FI_ORDER_ATOMIC_RAW
    | FI_ORDER_ATOMIC_WAR
    | FI_ORDER_ATOMIC_WAW;
const MANY: usize = 1024;

/// The caller's hints, with zeroes for what it left out.
struct Hints {
    /// There were none at all, and so everything is on offer.
    are_absent: bool,
    info: Info,
    tx: TxAttr,
    rx: RxAttr,
    ep: EpAttr,
    domain: DomainAttr,
    fabric: FabricAttr,
}

/// # Safety
/// `T` is one of libfabric's plain structures, and `pointer` is null or points to one.
unsafe fn or_zeroes<T: Copy>(pointer: *const T) -> T {
    // SAFETY: the caller's promise.
    unsafe { pointer.as_ref().copied().unwrap_or(mem::zeroed()) }
}

impl Hints {
    fn are_met(&self) -> bool {
        let Self {
            info,
            tx,
            rx,
            ep,
            domain,
            ..
        } = self;
        let masks = [
            (info.caps | tx.caps | rx.caps, CAPS | FI_REMOTE_CQ_DATA),
            (domain.caps, REACH),
            (tx.msg_order | rx.msg_order, ORDER),
            (tx.comp_order | rx.comp_order, 0),
            (tx.op_flags, TX_FLAGS),
            (rx.op_flags, RX_FLAGS),
        ];
        let limits = [
            (tx.inject_size, MAX_INJECT),
            (tx.size.max(rx.size), MAX_COMPLETIONS),
            (tx.iov_limit.max(rx.iov_limit), IOV_LIMIT),
            (tx.rma_iov_limit.max(domain.mr_iov_limit), 1),
            (
                ep.max_msg_size
                    .max(ep.max_order_raw_size)
                    .max(ep.max_order_war_size)
                    .max(ep.max_order_waw_size),
                MAX_TRANSFER,
            ),
            (
                ep.tx_ctx_cnt
                    .max(ep.rx_ctx_cnt)
                    .max(domain.max_ep_tx_ctx)
                    .max(domain.max_ep_rx_ctx),
                1,
            ),
            (
                ep.auth_key_size
                    .max(domain.auth_key_size)
                    .max(domain.max_ep_stx_ctx)
                    .max(domain.max_ep_srx_ctx),
                0,
            ),
            (domain.mr_key_size.max(domain.cq_data_size), 8),
        ];
        masks.iter().all(|(asked, offered)| asked & !offered == 0)
            && limits.iter().all(|(asked, offered)| asked <= offered)
            && matches!(ep.kind, 0 | FI_EP_RDM)
            && matches!(ep.protocol, 0 | PROTOCOL)
            && matches!(
                info.addr_format,
                0 | FI_SOCKADDR | FI_SOCKADDR_IN | FI_SOCKADDR_IN6
            )
            && (domain.data_progress != FI_PROGRESS_AUTO
                || settings::options(None).is_ok_and(|options| options.progress_thread))
            && domain.mr_mode != FI_MR_BASIC
    }

    fn caps(&self) -> u64 {
        let mut caps = self.info.caps & CAPS;
        if self.are_absent {
            return CAPS;
        }
        if self.info.caps == 0 {
            // Directed receives change what an address means, so they must be asked for.
            return CAPS & !FI_DIRECTED_RECV;
        }
        if caps & KINDS == 0 {
            caps |= FI_MSG;
        }
        if caps & (FI_MSG | FI_TAGGED) != 0 && caps & MESSAGE_ROLES == 0 {
            caps |= MESSAGE_ROLES;
        }
        if caps & (FI_RMA | FI_ATOMIC) != 0 && caps & RMA_ROLES == 0 {
            caps |= RMA_ROLES;
        }
        caps | FI_MULTI_RECV | REACH
    }

    fn allows(&self, ip: IpAddr) -> bool {
        self.info.addr_format
            != if ip.is_ipv4() {
                FI_SOCKADDR_IN6
            } else {
                FI_SOCKADDR_IN
            }
    }

    fn describe(
        &self,
        source: SocketAddr,
        destination: Option<SocketAddr>,
        [fabric_name, device]: [&str; 2],
        api: u32,
    ) -> *mut Info {
        let caps = self.caps();
        let or = |asked: c_int, default| if asked == 0 { default } else { asked };
        let (source_bytes, destination) = (
            socket_address_bytes(source),
            destination.map(socket_address_bytes),
        );
        let tx = TxAttr {
            caps: caps & TX_CAPS,
            mode: 0,
            msg_order: ORDER,
            inject_size: MAX_INJECT,
            size: self.tx.size.max(QUEUE_DEPTH),
            iov_limit: IOV_LIMIT,
            rma_iov_limit: 1,
            ..self.tx
        };
        let rx = RxAttr {
            caps: caps & RX_CAPS,
            mode: 0,
            msg_order: ORDER,
            total_buffered_recv: 0,
            size: self.rx.size.max(QUEUE_DEPTH),
            iov_limit: IOV_LIMIT,
            ..self.rx
        };
        let ep = EpAttr {
            kind: FI_EP_RDM,
            protocol: PROTOCOL,
            protocol_version: 2,
            max_msg_size: MAX_TRANSFER,
            msg_prefix_size: 0,
            max_order_raw_size: MAX_TRANSFER,
            max_order_war_size: MAX_TRANSFER,
            max_order_waw_size: MAX_TRANSFER,
            mem_tag_format: if self.ep.mem_tag_format == 0 {
                0xaaaa_aaaa_aaaa_aaaa
            } else {
                self.ep.mem_tag_format
            },
            tx_ctx_cnt: 1,
            rx_ctx_cnt: 1,
            auth_key_size: 0,
            auth_key: ptr::null_mut(),
        };
        let domain = DomainAttr {
            name: give(device.as_bytes()).cast(),
            threading: or(self.domain.threading, FI_THREAD_SAFE),
            control_progress: or(self.domain.control_progress, FI_PROGRESS_AUTO),
            data_progress: or(self.domain.data_progress, FI_PROGRESS_MANUAL),
            resource_mgmt: FI_RM_ENABLED,
            mr_mode: if api < version(1, 5) {
                FI_MR_SCALABLE
            } else {
                0
            },
            mr_key_size: 8,
            cq_data_size: 8,
            cq_cnt: MANY,
            cntr_cnt: MANY,
            ep_cnt: MANY,
            tx_ctx_cnt: MANY,
            rx_ctx_cnt: MANY,
            max_ep_tx_ctx: 1,
            max_ep_rx_ctx: 1,
            mr_iov_limit: 1,
            caps: REACH,
            mode: 0,
            auth_key: ptr::null_mut(),
            max_err_data: 0,
            mr_cnt: 65536,
            ..self.domain
        };
        let fabric = FabricAttr {
            name: give(fabric_name.as_bytes()).cast(),
            prov_name: ptr::null_mut(),
            ..self.fabric
        };
        give_value(Info {
            next: ptr::null_mut(),
            caps,
            mode: 0,
            addr_format: if source.is_ipv4() {
                FI_SOCKADDR_IN
            } else {
                FI_SOCKADDR_IN6
            },
            src_addrlen: source_bytes.len(),
            dest_addrlen: destination.as_ref().map_or(0, Vec::len),
            src_addr: give(&source_bytes),
            dest_addr: destination.map_or(ptr::null_mut(), |bytes| give(&bytes)),
            handle: ptr::null_mut(),
            tx_attr: give_value(tx),
            rx_attr: give_value(rx),
            ep_attr: give_value(ep),
            domain_attr: give_value(domain),
            fabric_attr: give_value(fabric),
            nic: ptr::null_mut(),
        })
    }
}

/// Open MPI spreads its ranks over all interfaces whose fabrics have one name, so only those on one
/// subnet may.
fn fabric_name(interface: &Interface) -> String {
    let prefix = if interface.provider == xlio_fabric::Provider::Verbs {
        VERBS_PREFIX
    } else {
        ""
    };
    match interface.subnet() {
        Some((first, bits)) => format!("{prefix}{first}/{bits}"),
        None => format!("{prefix}{}", interface.node),
    }
}

/// `FI_PROV_SPECIFIC`, and "XLI".
const PROTOCOL: u32 = 0x8058_4c49;

/// Zeroed memory that libfabric can free. The spare bytes end strings, and stand for the fields
/// that newer versions append to a structure.
fn zeroes(len: usize) -> *mut c_void {
    // SAFETY: `calloc` takes any size.
    let memory = unsafe { libc::calloc(1, len + 256) };
    assert!(!memory.is_null(), "out of memory");
    memory
}

fn give(bytes: &[u8]) -> *mut c_void {
    let memory = zeroes(bytes.len());
    // SAFETY: it has room for them.
    unsafe {
        bytes
            .as_ptr()
            .copy_to_nonoverlapping(memory.cast(), bytes.len())
    };
    memory
}

fn give_value<T>(value: T) -> *mut T {
    let memory = zeroes(size_of::<T>()).cast::<T>();
    // SAFETY: it has room for one, and `calloc` aligns for any C structure.
    unsafe { memory.write(value) };
    memory
}

/// Resolves a host and a port, or the form `fi_sockaddr_in://HOST:PORT`.
pub fn resolve(node: &str, service: Option<&str>) -> Result<Vec<SocketAddr>> {
    let port = service.map_or(Ok(0), str::parse).map_err(|_| NOTHING)?;
    let found = match node.split_once("://") {
        Some((_, address)) => address.to_socket_addrs(),
        None => (node, port).to_socket_addrs(),
    };
    let mut found: Vec<_> = found.map_err(|_| NOTHING)?.collect();
    found.sort_by_key(SocketAddr::is_ipv6);
    Ok(found)
}

/// The local address that the route to `destination` uses. Nothing is sent.
fn source_for(destination: SocketAddr) -> Option<SocketAddr> {
    let any: IpAddr = if destination.is_ipv4() {
        Ipv4Addr::UNSPECIFIED.into()
    } else {
        Ipv6Addr::UNSPECIFIED.into()
    };
    let socket = UdpSocket::bind((any, 0)).ok()?;
    socket.connect((destination.ip(), 9)).ok()?;
    Some((socket.local_addr().ok()?.ip(), 0).into())
}

pub unsafe extern "C" fn getinfo(
    api: u32,
    node: *const c_char,
    service: *const c_char,
    flags: u64,
    hints: *const Info,
    out: *mut *mut Info,
) -> c_int {
    // SAFETY: the caller's promise covers the hints and all that they point to.
    let (hints, [node, service, domain, fabric], mut source, destination) = unsafe {
        let info = or_zeroes(hints);
        let (domain, fabric) = (or_zeroes(info.domain_attr), or_zeroes(info.fabric_attr));
        let hints = Hints {
            are_absent: hints.is_null(),
            info,
            tx: or_zeroes(info.tx_attr),
            rx: or_zeroes(info.rx_attr),
            ep: or_zeroes(info.ep_attr),
            domain,
            fabric,
        };
        let texts = [node, service, domain.name, fabric.name].map(|name| text(name));
        (
            hints,
            texts,
            read_socket_address(info.src_addr),
            read_socket_address(info.dest_addr),
        )
    };
    status(|| {
        let mut found = Vec::new();
        if flags & FI_PROV_ATTR_ONLY != 0 {
            found.push(hints.describe((Ipv4Addr::LOCALHOST, 0).into(), None, ["xlio", "lo"], api));
        } else if hints.are_met() {
            let mut destination = destination;
            if node.is_some() || service.is_some() {
                let is_source = flags & FI_SOURCE != 0;
                let default = match (is_source, hints.info.addr_format == FI_SOCKADDR_IN6) {
                    (true, false) => "0.0.0.0",
                    (true, true) => "::",
                    (false, false) => "127.0.0.1",
                    (false, true) => "::1",
                };
                let named = resolve(node.unwrap_or(default), service)?
                    .into_iter()
                    .find(|address| hints.allows(address.ip()));
                *if is_source {
                    &mut source
                } else {
                    &mut destination
                } = Some(named.ok_or(NOTHING)?);
            }
            if let (None, Some(destination)) = (source, destination) {
                source = Some(source_for(destination).ok_or(NOTHING)?);
            }
            // With a domain's name, "every address" means those of that interface.
            let is_any = domain == Some("any");
            let node = (source.map(|source| source.ip()))
                .filter(|ip| domain.is_none() || is_any || !ip.is_unspecified())
                .or(is_any.then_some(Ipv4Addr::UNSPECIFIED.into()))
                .map(|ip| ip.to_string());
            let offered = settings::offered_interfaces(node.as_deref());
            for interface in offered.map_err(explain).map_err(|_| NOTHING)? {
                let fabric_name = fabric_name(&interface);
                let (ip, device) = (
                    interface.node.parse().map_err(|_| NOTHING)?,
                    interface.device.as_deref().unwrap_or("any"),
                );
                if hints.allows(ip)
                    && domain.is_none_or(|name| name == device)
                    && fabric.is_none_or(|name| name == fabric_name)
                {
                    found.push(hints.describe(
                        (ip, source.map_or(0, |source| source.port())).into(),
                        destination,
                        [&fabric_name, device],
                        api,
                    ));
                }
            }
        }
        // SAFETY: the entries were just made, and `out` is a place for the first.
        unsafe {
            found.windows(2).for_each(|pair| (*pair[0]).next = pair[1]);
            out.write(*found.first().ok_or(NOTHING)?);
        }
        Ok(())
    })
}
