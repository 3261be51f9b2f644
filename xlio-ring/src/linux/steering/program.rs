//! The eBPF program that looks a frame's flow up, as a socket filter or for XDP.

use std::io;
use std::mem::offset_of;

use super::assembler::Size::{Byte, Half, Word};
use super::assembler::Test::{Above, AnyBit, Equal, NotEqual};
use super::assembler::*;
use super::bpf::{self, PerCpuWord, ProgramType};
use super::flow_map::{Claim, FlowMap};
use super::key::{FRAGMENT, Key, TCP, UDP};
use crate::linux::sys::Fd;

/// Where a program runs, and what it does with a steered frame.
#[derive(Clone, Copy)]
pub enum Hook<'a> {
    /// Lets it into an AF_PACKET socket, and tells the [tcx program](super::ingress), if there is one.
    Socket { taken: Option<&'a PerCpuWord> },
    /// Redirects it to the AF_XDP socket of its queue, and counts it in `redirects`. That needs native
    /// mode, where a queue's frames come one at a time.
    #[cfg_attr(not(feature = "xdp"), expect(dead_code))]
    Xdp {
        sockets: &'a Fd,
        address: [u8; 6],
        redirects: Option<&'a Fd>,
    },
}

/// A queue's number shifted by this is the key of its count of redirects. So no two share a cache line.
pub const COUNT_KEY_SHIFT: i32 = 4;

// Helpers.
const SKB_LOAD_BYTES: i32 = 26;
const REDIRECT_MAP: i32 = 51;
const XDP_LOAD_BYTES: i32 = 189;

// Fields of `struct __sk_buff` and `struct xdp_md`.
const PKT_TYPE: i16 = 4;
const VLAN_PRESENT: i16 = 20;
const VLAN_TCI: i16 = 24;
const RX_QUEUE_INDEX: i16 = 16;

// Verdicts.
const XDP_PASS: i32 = 2;

// The stack.
const KEY: i16 = -(size_of::<Key>() as i16);
const LOCAL: i16 = KEY + offset_of!(Key, local) as i16;
const REMOTE: i16 = KEY + offset_of!(Key, remote) as i16;
const REMOTE_PORT: i16 = KEY + offset_of!(Key, remote_port) as i16;
const LOCAL_PORT: i16 = KEY + offset_of!(Key, local_port) as i16;
const KEY_PROTOCOL: i16 = KEY + offset_of!(Key, protocol) as i16;
const VERSION: i16 = KEY + offset_of!(Key, version) as i16;
const IP: i16 = KEY - 40;
const LINK: i16 = IP - 14;
const SCRATCH: i16 = IP - 24;
/// The queue's count of redirects before this frame.
const EARLIER: i16 = SCRATCH - 4;

const CONTEXT: Register = R6;
/// Where in the frame the next header starts.
const CURSOR: Register = R7;
/// What that header is.
const PROTOCOL: Register = R8;
/// The address of this CPU's flag for the tcx program, or of this queue's count of redirects.
const TAKEN: Register = R9;

/// The 16-bit field `value`, as a load from the frame gives it.
fn wire(value: u16) -> i32 {
    value.to_be().into()
}

struct Program<'a> {
    code: Assembler,
    hook: Hook<'a>,
    /// The addresses are in the key, and the cursor is on the transport header.
    transport: Label,
    /// The same for the packet that an ICMP error quotes.
    quoted: Label,
    /// The local address is in the key, and the frame is a fragment of `PROTOCOL`.
    fragment: Label,
    miss: Label,
}

/// Loads the program for `hook`.
pub fn load(hook: Hook<'_>, flows: &FlowMap) -> io::Result<Fd> {
    let mut code = Assembler::default();
    let [transport, quoted, fragment, miss, ipv6] = [(); 5].map(|()| code.label());
    let mut program = Program {
        code,
        hook,
        transport,
        quoted,
        fragment,
        miss,
    };
    program.start();
    program.link(ipv6);
    program.ipv4();
    program.code.place(ipv6);
    program.ipv6();
    program.look_up(flows);
    program.verdicts();
    let kind = match hook {
        Hook::Socket { .. } => ProgramType::SocketFilter,
        Hook::Xdp { .. } => ProgramType::Xdp,
    };
    bpf::load(kind, &program.code.finish())
}

impl Program<'_> {
    fn start(&mut self) {
        let code = &mut self.code;
        code.copy(CONTEXT, R1);
        match self.hook {
            Hook::Socket { taken: Some(taken) } => {
                code.store_value(Word, SCRATCH, 0);
                self.find_taken(&taken.0);
            }
            Hook::Xdp {
                redirects: Some(redirects),
                ..
            } => {
                code.load(Word, R1, CONTEXT, RX_QUEUE_INDEX);
                code.shift_left(R1, COUNT_KEY_SHIFT);
                code.store(Word, SCRATCH, R1);
                self.find_taken(redirects);
                self.code.load(Word, R1, TAKEN, 0);
                self.code.store(Word, EARLIER, R1);
            }
            _ => {}
        }
    }

    /// Points `TAKEN` at the map's value for the key in `SCRATCH`. Without one, the frame is not ours.
    fn find_taken(&mut self, map: &Fd) {
        let found = self.code.label();
        self.code.look_up(map, SCRATCH);
        self.code.jump_if(R0, NotEqual, 0, found);
        self.leave_to_kernel();
        self.code.place(found);
        self.code.copy(TAKEN, R0);
    }

    /// A frame counts as taken from before its flow is looked up, so that `unsteer` cannot overlook it.
    fn set_taken(&mut self, is_taken: bool) {
        match self.hook {
            Hook::Socket { taken: Some(_) } => self.code.set(R1, is_taken.into()),
            Hook::Xdp {
                redirects: Some(_), ..
            } => {
                self.code.load(Word, R1, FRAME, EARLIER);
                self.code.add(R1, is_taken.into());
            }
            _ => return,
        }
        match is_taken {
            true => self.code.exchange(TAKEN, R1),
            false => self.code.store_at(Word, TAKEN, 0, R1),
        }
    }

    fn leave_to_kernel(&mut self) {
        let verdict = match self.hook {
            Hook::Socket { .. } => 0,
            Hook::Xdp { .. } => XDP_PASS,
        };
        self.code.set(R0, verdict);
        self.code.exit();
    }

    /// Copies bytes at the cursor to the stack. A frame that is too short is a miss.
    fn read(&mut self, to: i16, len: i32) {
        let code = &mut self.code;
        code.copy(R1, CONTEXT);
        code.copy(R2, CURSOR);
        code.stack_address(R3, to);
        code.set(R4, len);
        code.call(match self.hook {
            Hook::Xdp { .. } => XDP_LOAD_BYTES,
            _ => SKB_LOAD_BYTES,
        });
        code.jump_if(R0, NotEqual, 0, self.miss);
    }

    fn copy_address(&mut self, to: i16, from: i16, len: i16) {
        for offset in (0..len).step_by(4) {
            self.code.load(Word, R1, FRAME, from + offset);
            self.code.store(Word, to + offset, R1);
        }
    }

    fn clear(&mut self, at: i16, len: i16) {
        for offset in (0..len).step_by(4) {
            self.code.store_value(Word, at + offset, 0);
        }
    }

    /// Refuses other hosts' and VLANs' frames. Goes on for IPv4, whose header is then on the stack.
    fn link(&mut self, ipv6: Label) {
        let (code, miss) = (&mut self.code, self.miss);
        if let Hook::Socket { .. } = self.hook {
            code.load(Word, R1, CONTEXT, PKT_TYPE);
            code.jump_if(R1, Above, libc::PACKET_MULTICAST.into(), miss);
            let untagged = code.label();
            code.load(Word, R1, CONTEXT, VLAN_PRESENT);
            code.jump_if(R1, Equal, 0, untagged);
            // VLAN 0 only carries a priority.
            code.load(Word, R1, CONTEXT, VLAN_TCI);
            code.jump_if(R1, AnyBit, 0xfff, miss);
            code.place(untagged);
        }
        code.set(CURSOR, 0);
        self.read(LINK, 14 + 20);
        self.clear(KEY, -KEY);

        let code = &mut self.code;
        if let Hook::Xdp { address, .. } = self.hook {
            for (offset, pair) in (0..).step_by(2).zip(address.as_chunks().0) {
                code.load(Half, R1, FRAME, LINK + offset);
                code.jump_if(R1, NotEqual, u16::from_ne_bytes(*pair).into(), miss);
            }
        }
        code.set(CURSOR, 14);
        code.load(Half, R1, FRAME, LINK + 12);
        code.jump_if(R1, Equal, wire(0x86dd), ipv6);
        code.jump_if(R1, NotEqual, wire(0x0800), miss);
    }

    fn pass_ipv4_header(&mut self) {
        let code = &mut self.code;
        code.load(Byte, PROTOCOL, FRAME, IP + 9);
        code.load(Byte, R1, FRAME, IP);
        code.and(R1, 0xf);
        code.shift_left(R1, 2);
        code.add_register(CURSOR, R1);
    }

    fn ipv4(&mut self) {
        self.code.store_value(Half, VERSION, 4);
        self.copy_address(LOCAL, IP + 16, 4);
        self.copy_address(REMOTE, IP + 12, 4);
        self.pass_ipv4_header();
        self.code.load(Half, R1, FRAME, IP + 6);
        self.code.jump_if(R1, AnyBit, wire(0x3fff), self.fragment);
        self.code
            .jump_if(PROTOCOL, NotEqual, libc::IPPROTO_ICMP, self.transport);

        // RFC 792: destination unreachable, time exceeded, parameter problem.
        self.read_quote(&[3, 11, 12], 20);
        self.copy_address(LOCAL, IP + 12, 4);
        self.copy_address(REMOTE, IP + 16, 4);
        self.pass_ipv4_header();
        self.code.jump(self.quoted);
    }

    fn pass_ipv6_header(&mut self) {
        self.code.load(Byte, PROTOCOL, FRAME, IP + 6);
        self.code.add(CURSOR, 40);
    }

    fn ipv6(&mut self) {
        self.read(IP, 40);
        self.code.store_value(Half, VERSION, 6);
        self.copy_address(LOCAL, IP + 24, 16);
        self.copy_address(REMOTE, IP + 8, 16);
        self.pass_ipv6_header();

        // RFC 8200 section 4.1: hop-by-hop and destination options. Routed packets are the kernel's.
        let [options_done, whole] = [(); 2].map(|()| self.code.label());
        for _ in 0..2 {
            let options = self.code.label();
            self.code
                .jump_if(PROTOCOL, Equal, libc::IPPROTO_HOPOPTS, options);
            self.code
                .jump_if(PROTOCOL, NotEqual, libc::IPPROTO_DSTOPTS, options_done);
            self.code.place(options);
            self.read(SCRATCH, 2);
            self.code.load(Byte, PROTOCOL, FRAME, SCRATCH);
            self.code.load(Byte, R1, FRAME, SCRATCH + 1);
            self.code.add(R1, 1);
            self.code.shift_left(R1, 3);
            self.code.add_register(CURSOR, R1);
        }
        self.code.place(options_done);
        self.code
            .jump_if(PROTOCOL, NotEqual, FRAGMENT.into(), whole);
        self.read(SCRATCH, 1);
        self.code.load(Byte, PROTOCOL, FRAME, SCRATCH);
        self.code.jump(self.fragment);
        self.code.place(whole);
        self.code
            .jump_if(PROTOCOL, NotEqual, libc::IPPROTO_ICMPV6, self.transport);

        // RFC 4443 section 3.
        self.read_quote(&[1, 2, 3, 4], 40);
        self.copy_address(LOCAL, IP + 8, 16);
        self.copy_address(REMOTE, IP + 24, 16);
        self.pass_ipv6_header();
        self.code.jump(self.quoted);
    }

    /// Reads the IP header that an ICMP message quotes, if the message is one of `errors`.
    fn read_quote(&mut self, errors: &[i32], len: i32) {
        let error = self.code.label();
        self.read(SCRATCH, 1);
        self.code.load(Byte, R1, FRAME, SCRATCH);
        for &kind in errors {
            self.code.jump_if(R1, Equal, kind, error);
        }
        self.code.jump(self.miss);
        self.code.place(error);
        self.code.add(CURSOR, 8);
        self.read(IP, len);
    }

    /// Jumps to `target` if a flow has the port hash that is in the cursor's register.
    fn test_port_hash(&mut self, flows: &FlowMap, target: Label) {
        let (code, hash) = (&mut self.code, CURSOR);
        code.copy(R1, hash);
        code.shift_right(R1, 5);
        code.store(Word, SCRATCH, R1);
        code.look_up(&flows.ports.0, SCRATCH);
        code.jump_if(R0, Equal, 0, self.miss);
        code.load(Word, R1, R0, 0);
        code.and(hash, 31);
        code.shift_right_by_register(R1, hash);
        code.jump_if(R1, AnyBit, 1, target);
    }

    /// Goes on with the flow's claim in R1, unless it is excluded.
    fn look_up(&mut self, flows: &FlowMap) {
        let [ports, exact, any_remote, hit] = [(); 4].map(|()| self.code.label());
        let miss = self.miss;
        let find = |code: &mut Assembler| {
            code.store(Half, KEY_PROTOCOL, PROTOCOL);
            code.look_up(&flows.claims.0, KEY);
        };

        self.code.place(self.fragment);
        self.code.jump_if(PROTOCOL, NotEqual, UDP.into(), miss);
        self.code.set(PROTOCOL, FRAGMENT.into());
        self.code.jump(any_remote);

        // The quoted packet is one that we sent, so its source port is the local one.
        self.code.place(self.quoted);
        self.code.jump_if(PROTOCOL, NotEqual, TCP.into(), miss);
        self.read(SCRATCH, 4);
        for (to, from) in [(LOCAL_PORT, SCRATCH), (REMOTE_PORT, SCRATCH + 2)] {
            self.code.load(Half, R1, FRAME, from);
            self.code.store(Half, to, R1);
        }
        self.code.jump(exact);

        self.code.place(self.transport);
        self.code.jump_if(PROTOCOL, Equal, TCP.into(), ports);
        self.code.jump_if(PROTOCOL, NotEqual, UDP.into(), miss);
        self.code.place(ports);
        self.read(REMOTE_PORT, 4);
        self.code.load(Half, CURSOR, FRAME, LOCAL_PORT);
        self.code.load(Half, R1, FRAME, REMOTE_PORT);
        self.code.xor_register(CURSOR, R1);
        self.test_port_hash(flows, exact);
        self.code.load(Half, CURSOR, FRAME, LOCAL_PORT);
        self.test_port_hash(flows, exact);
        self.code.jump(miss);

        self.code.place(exact);
        self.set_taken(true);
        find(&mut self.code);
        self.code.jump_if(R0, NotEqual, 0, hit);
        self.code.place(any_remote);
        self.clear(REMOTE, 16);
        self.code.store_value(Half, REMOTE_PORT, 0);
        find(&mut self.code);
        self.code.jump_if(R0, Equal, 0, miss);
        self.code.place(hit);
        self.code.load(Word, R1, R0, 0);
        self.code.jump_if(R1, Equal, Claim::Exclude as i32, miss);
    }

    fn verdicts(&mut self) {
        match self.hook {
            Hook::Socket { .. } => {
                let accept = self.code.label();
                self.code.jump_if(R1, NotEqual, Claim::Copy as i32, accept);
                self.set_taken(false);
                self.code.place(accept);
                self.code.set(R0, i32::MAX);
            }
            Hook::Xdp { sockets, .. } => {
                let code = &mut self.code;
                code.jump_if(R1, NotEqual, Claim::Redirect as i32, self.miss);
                code.map(R1, sockets);
                code.load(Word, R2, CONTEXT, RX_QUEUE_INDEX);
                code.set(R3, XDP_PASS);
                code.call(REDIRECT_MAP);
            }
        }
        self.code.exit();
        self.code.place(self.miss);
        self.set_taken(false);
        self.leave_to_kernel();
    }
}
