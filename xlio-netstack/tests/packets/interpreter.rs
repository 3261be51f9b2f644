//! Runs the packet scripts in `scripts/`, each over IPv4 and over IPv6.
//!
//! `== title` starts a case, and `;` separates commands on a line. A line that starts with `4` or `6`
//! runs in that family only.
//!
//! | Command | Meaning |
//! |---|---|
//! | `< SEGMENT`, `<< SEGMENT` | It arrives; with `<<`, in one batch with the next |
//! | `> SEGMENT` | The stack has sent it. Fields left out may be anything, except SACK blocks and `df=0`. `!name` forbids one |
//! | `>> FROM:TO` | The stack has sent these bytes, in any segments |
//! | `+N` | N milliseconds pass |
//! | `import`, `connect`, `listen N`, `accept` | Opens. An import has an MSS of 1000 and a round trip of 100 ms |
//! | `write N`, `read N`, ... `-> RESULT` | A socket call. Without `->` it must move all N bytes |
//! | `info`, `count`, `snapshot` with `name=value` | Checks `TcpInfo`, `Counters` or an export |
//! | `ready`, `events` with names | Checks the readiness, or the events since the last check |
//!
//! A segment that no `>` expects fails the case, and so does a buffer that is held at its end.

use std::collections::VecDeque;
use std::fmt::Debug;
use std::io::{IoSlice, IoSliceMut};
use std::net::Shutdown;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use xlio_netstack::*;
use xlio_ring::memory::MemoryOptions;

use crate::frames::{Host, PATH, pattern};
use crate::segment::{Fields, Wire, fields};

pub fn run(script: &str) {
    let lines: Vec<_> = (1..).zip(script.lines()).collect();
    let mut failures = Vec::new();
    for case in lines.chunk_by(|_, (_, line)| !line.starts_with("==")) {
        for family in ["4 ", "6 "] {
            let (mut script, mut at) = (Script::new(family == "6 "), 0);
            let passed = catch_unwind(AssertUnwindSafe(|| {
                for &(number, line) in &case[1..] {
                    at = number;
                    let line = line
                        .strip_prefix(family)
                        .unwrap_or(line)
                        .split('#')
                        .next()
                        .unwrap();
                    if !line.starts_with(['4', '6']) {
                        line.split(';')
                            .for_each(|command| script.execute(command.trim()));
                    }
                }
                script.finish();
            }));
            if passed.is_err() {
                eprintln!("  at line {at}, IPv{family}{}", case[0].1);
                failures.push(at);
                break;
            }
        }
    }
    assert!(failures.is_empty(), "failed at lines {failures:?}");
}

struct Script {
    host: Host,
    wire: Wire,
    path: Path,
    options: TcpOptions,
    id: Option<TcpId>,
    listener: Option<ListenerId>,
    sent: VecDeque<String>,
    written: i64,
    read: i64,
}

fn number(fields: &Fields<'_>, name: &str) -> Option<u32> {
    fields.get(name).map(|text| text.parse().unwrap())
}

/// Checks fields by their debug output.
fn check(value: impl Debug, expected: &Fields<'_>) {
    let text = format!("{value:?}").replace(" }", ",");
    // A script's lists have no spaces.
    let text = (0..10)
        .fold(text, |text, digit| {
            text.replace(&format!(", {digit}"), &format!(",{digit}"))
        })
        .replace(", [", ",[");
    for (name, value) in expected {
        assert!(
            text.contains(&format!(" {name}: {value},")),
            "no {name}={value} in {text:.900}"
        );
    }
}

fn readiness(names: &[&str]) -> Readiness {
    names
        .iter()
        .map(|name| Readiness::from_name(name).unwrap())
        .collect()
}

impl Script {
    fn new(v6: bool) -> Self {
        Self {
            host: Host::default(),
            wire: Wire::new(v6),
            path: PATH,
            options: TcpOptions::default(),
            id: None,
            listener: None,
            sent: VecDeque::new(),
            written: 0,
            read: 0,
        }
    }

    fn execute(&mut self, command: &str) {
        let (command, expected) = command
            .split_once(" -> ")
            .map_or((command, None), |(a, b)| (a, Some(b.trim())));
        let words: Vec<_> = command.split_whitespace().collect();
        let Some((&verb, words)) = words.split_first() else {
            return;
        };
        if verb.starts_with('>') {
            return self.expect(verb, words);
        }
        assert!(self.sent.is_empty(), "unexpected {:#?}", self.sent);
        let result = self.perform(verb, words);
        match (result, expected) {
            (Some((result, usual)), expected) => assert_eq!(result, expected.unwrap_or(&usual)),
            (None, expected) => assert_eq!(expected, None),
        }
        if !matches!(verb, "queue" | "<<") {
            let frames = self.host.sent();
            self.sent
                .extend(frames.iter().map(|frame| self.wire.read(frame)));
        }
    }

    fn expect(&mut self, verb: &str, words: &[&str]) {
        if verb == ">>" {
            let (mut at, end) = words[0]
                .split_once(':')
                .map(|(at, end)| (at.to_owned(), end))
                .unwrap();
            while at != end {
                let sent = self
                    .sent
                    .pop_front()
                    .unwrap_or_else(|| panic!("nothing was sent at {at}"));
                let range = sent.split(' ').nth(1).unwrap().split_once(':');
                at = range
                    .filter(|range| range.0 == at)
                    .unwrap_or_else(|| panic!("sent {sent}"))
                    .1
                    .to_owned();
            }
            return;
        }
        let sent = self.sent.pop_front().expect("nothing was sent");
        let actual: Vec<_> = sent.split(' ').collect();
        let (wanted, found) = (fields(&words[2..]), fields(&actual[2..]));
        let agrees = |(name, value): (&&str, &&str)| match name.strip_prefix('!') {
            Some(name) => !found.contains_key(name),
            None => found
                .get(name)
                .is_some_and(|found| value.is_empty() || found == value),
        };
        assert!(
            actual[..2] == words[..2]
                && ["sack", "df"]
                    .iter()
                    .all(|name| wanted.get(name) == found.get(name))
                && wanted.iter().all(agrees),
            "sent {sent}"
        );
    }

    /// Returns a call's result, and the one that goes without saying.
    fn perform(&mut self, verb: &str, words: &[&str]) -> Option<(String, String)> {
        let (now, named) = (self.host.now, fields(words));
        let (stack, Wire { ends, .. }) = (&mut self.host.stack, self.wire);
        match verb {
            "<" => self.host.receive(&self.wire.build(&words.join(" "))),
            "<<" => stack.ring_mut().inject(&self.wire.build(&words.join(" "))),
            "icmp" => {
                let kinds = match words[0] {
                    "too-big" => [[3, 4], [2, 0]],
                    "port" => [[3, 3], [1, 4]],
                    _ => [[3, 1], [1, 3]],
                };
                let (mtu, offset) = (
                    number(&named, "mtu").unwrap_or(0),
                    words[1].parse().unwrap(),
                );
                self.host.receive(&self.wire.icmp(
                    kinds[usize::from(ends.ours.is_ipv6())],
                    mtu,
                    offset,
                ));
            }
            "ring" => {
                let mut ring = MemoryOptions::default();
                (ring.max_tso, ring.coalesce) = (number(&named, "tso").unwrap_or(0) as usize, true);
                ring.queue_depth = number(&named, "depth").unwrap_or(1024) as usize;
                ring.pool_limit = number(&named, "pool").unwrap_or(64 << 20) as usize;
                self.host = Host::new(&ring);
            }
            "set" => self.set(&named),
            "path" => {
                self.path.mtu = number(&named, "mtu").unwrap_or(self.path.mtu);
                self.path.vlan = number(&named, "vlan").map(|tag| tag as u16);
                self.path.destination[5] = number(&named, "mac").unwrap_or(2) as u8;
                self.path.traffic_class = number(&named, "class").unwrap_or(0) as u8;
                self.path.hop_limit = number(&named, "hops").unwrap_or(64) as u8;
                self.id
                    .inspect(|&id| stack.tcp(id).set_path(now, self.path));
            }
            "port" => self.wire.ends.peer.set_port(words[0].parse().unwrap()),
            "import" => self.import(&named),
            "connect" => {
                self.id = Some(
                    stack
                        .tcp_connect(now, ends.ours, ends.peer, self.path, &self.options, 1)
                        .unwrap(),
                )
            }
            "listen" => {
                // The stack must learn the peer's Ethernet address from the SYN.
                let path = Path::new(PATH.source, [0; 6], self.path.mtu);
                self.listener = Some(
                    stack
                        .tcp_listen(ends.ours, words[0].parse().unwrap(), path, &self.options, 2)
                        .unwrap(),
                );
            }
            "unlisten" => stack.tcp_unlisten(now, self.listener.unwrap()),
            "accept" => {
                let accepted = stack.tcp_accept(self.listener.unwrap(), 1);
                if let Some((id, _)) = accepted {
                    self.id.replace(id).inspect(|&old| stack.tcp(old).remove());
                }
                return Some((
                    format!("{:?}", accepted.map(|(_, peer)| peer.port())),
                    format!("Some({})", ends.peer.port()),
                ));
            }
            "count" => check(stack.counters(), &named),
            "connections" => assert_eq!(stack.connections().to_string(), words[0]),
            "events" => assert_eq!(
                self.host
                    .events()
                    .into_iter()
                    .map(|event| event.1)
                    .collect::<Readiness>(),
                readiness(words)
            ),
            _ if verb.starts_with('+') => self.host.wait(Duration::from_micros(
                (verb.parse::<f64>().unwrap() * 1e3) as u64,
            )),
            _ => return self.call(verb, words),
        }
        None
    }

    fn call(&mut self, verb: &str, words: &[&str]) -> Option<(String, String)> {
        let (stack, now, id) = (&mut self.host.stack, self.host.now, self.id.unwrap());
        let len = words
            .first()
            .and_then(|word| word.parse().ok())
            .unwrap_or(0);
        let moved = match verb {
            // `queue` is a write that no flush follows.
            "write" | "queue" => {
                let result = stack.tcp_send(
                    now,
                    id,
                    &[IoSlice::new(&pattern(self.written, len))],
                    words.contains(&"more"),
                );
                if words.contains(&"eor") {
                    stack.tcp(id).end_record();
                }
                result.inspect(|&len| self.written += len as i64)
            }
            "read" | "peek" => {
                let (mut bytes, mode) = (
                    vec![0; len],
                    if verb == "read" {
                        RecvMode::Consume
                    } else {
                        RecvMode::Peek
                    },
                );
                stack
                    .tcp_recv(now, id, &mut [IoSliceMut::new(&mut bytes)], mode)
                    .inspect(|&len| {
                        assert!(bytes[..len] == pattern(self.read, len), "wrong bytes");
                        self.read += if verb == "read" { len as i64 } else { 0 };
                    })
            }
            "shutdown" => {
                let how = if words[0] == "read" {
                    Shutdown::Read
                } else {
                    Shutdown::Write
                };
                stack.tcp(id).shutdown(now, how).map(|()| 0)
            }
            "error" => return Some((format!("{:?}", stack.tcp(id).take_error()), "None".into())),
            _ => {
                match verb {
                    "close" | "abort" => stack.tcp(id).close(now, verb == "abort"),
                    "release" => stack.tcp(id).release(now, false),
                    "ready" => assert_eq!(stack.tcp_readiness(id), readiness(words)),
                    "info" => check(stack.tcp_info(now, id).unwrap(), &fields(words)),
                    "snapshot" => check(stack.tcp_export(now, id).unwrap(), &fields(words)),
                    _ => panic!("unknown command {verb}"),
                }
                return None;
            }
        };
        Some((
            moved.map_or_else(|error| format!("{error:?}"), |len| len.to_string()),
            len.to_string(),
        ))
    }

    fn set(&mut self, named: &Fields<'_>) {
        let options = &mut self.options;
        for (&name, &text) in named {
            let value = text.parse::<u32>().unwrap_or(1);
            let millis = Duration::from_millis(value.into());
            match name {
                "nodelay" => options.nodelay = value != 0,
                "cork" => options.cork = value != 0,
                "quickack" => options.quickack = value != 0,
                "ecn" => options.ecn = value != 0,
                "restart" => options.slow_start_after_idle = value != 0,
                "tso" => options.min_tso_segments = value,
                "sndbuf" => options.send_buffer = value,
                "rcvbuf" => options.recv_buffer = value,
                "rcvlowat" => options.recv_lowat = value,
                "notsent" => options.notsent_lowat = value,
                "rate" => options.max_pacing_rate = Some(value.into()),
                "timeout" => options.user_timeout = Some(millis),
                "keepalive" => {
                    options.keepalive = Some(Keepalive {
                        idle: millis,
                        interval: Duration::from_secs(1),
                        probes: 2,
                    })
                }
                "reno" => options.congestion = Congestion::NewReno,
                "none" => options.congestion = Congestion::None,
                _ => panic!("unknown option {name}"),
            }
        }
        self.id
            .inspect(|&id| self.host.stack.tcp(id).set_options(self.host.now, options));
    }

    fn import(&mut self, named: &Fields<'_>) {
        let (wire, number) = (&self.wire, |name| number(named, name));
        let mut snapshot = TcpSnapshot::new(wire.ends.ours, wire.ends.peer, wire.ours, wire.theirs);
        (snapshot.sack, snapshot.ecn) = (named.contains_key("sack"), named.contains_key("ecn"));
        snapshot.timestamp = named.contains_key("ts").then_some(1000);
        snapshot.mss =
            number("mss").unwrap_or(if named.contains_key("ts") { 1012 } else { 1000 }) as u16;
        snapshot.window_scale = number("scale").map(|shift| (shift as u8, shift as u8));
        snapshot.rtt = Some((
            Duration::from_millis(number("rtt").unwrap_or(100).into()),
            Duration::ZERO,
        ));
        snapshot.data_segments_in = number("heard").unwrap_or(16);
        snapshot.cwnd = number("cwnd").unwrap_or(0);
        snapshot.snd_wnd = number("win").unwrap_or(65_535);
        snapshot.rcv_wnd = number("offered").unwrap_or(self.options.recv_buffer.min(65_535));
        self.written = number("queued").unwrap_or(0).into();
        snapshot.send_queue = pattern(0, self.written as usize);
        snapshot.sent = number("sent").unwrap_or(0) as usize;
        snapshot.recv_queue = pattern(0, number("unread").unwrap_or(0) as usize);
        snapshot.rcv_wup = wire
            .theirs
            .wrapping_add(number("acked").or(number("unread")).unwrap_or(0));
        self.id = Some(
            self.host
                .stack
                .tcp_import(self.host.now, &snapshot, self.path, &self.options, 1)
                .unwrap(),
        );
    }

    fn finish(&mut self) {
        assert!(self.sent.is_empty(), "unexpected {:#?}", self.sent);
        self.id.inspect(|&id| self.host.stack.tcp(id).remove());
        self.listener
            .inspect(|&id| self.host.stack.tcp_unlisten(self.host.now, id));
        assert_eq!(self.host.in_use(), 0, "a buffer is held");
    }
}
