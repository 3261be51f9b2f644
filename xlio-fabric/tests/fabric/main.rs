//! One conformance suite, run between two processes on every provider, and what is particular to
//! each provider.

mod atomics;
mod bulk;
mod failures;
mod growth;
mod memory;
mod messages;
mod settings;
mod side;
mod traffic_class;

use anyhow::{Result, ensure};
use xlio_fabric::{Provider, Query};
use xlio_tests::{Family, Host, Network, guest};

use crate::side::{Case, Setup, Side, in_two_processes};

const SUITE: &[(&str, Case)] = &[
    ("sizes", messages::sizes),
    ("tags", messages::tags),
    ("peek, claim and cancel", messages::peek_claim_cancel),
    ("directed receives", messages::directed),
    ("multi-receive", messages::multi_receive),
    ("inject", messages::inject),
    ("connecting at the same time", messages::crossing),
    ("delivery of messages", messages::delivery),
    ("push-back", messages::push_back),
    ("sleeping", messages::sleeping),
    ("reads and writes", memory::reads_and_writes),
    ("order", memory::order),
    ("a message after a read", memory::message_after_read),
    ("mechanisms", memory::mechanisms),
    ("refusals", memory::refusals),
    ("withdrawal", memory::withdrawal),
    ("atomics", atomics::atomics),
    ("counters", atomics::counters),
    ("vectors", atomics::vectors),
];

fn on_one_host(query: Query) -> Result<()> {
    in_two_processes(
        || Ok(Setup::OneHost(Host::alone()?)),
        |_| (query.clone(), false),
        |_| Ok(()),
    )
}

/// `accelerated` is for the client, then the server.
fn on_two_hosts(family: Family, accelerated: [bool; 2]) -> Result<()> {
    let query = |rank: usize| {
        let node = match family {
            Family::V4 => format!("198.18.0.{}", side::host_number(rank)),
            Family::V6 => format!("fd00::{}", side::host_number(rank)),
        };
        (
            Query::new().provider(Provider::Tcp).node(&node),
            accelerated[rank],
        )
    };
    let check = |hosts: [&Host; 2]| {
        for (host, is_accelerated) in hosts.iter().zip(accelerated) {
            let counters = host.counters()?;
            ensure!(
                counters.bypassed() == is_accelerated,
                "wrong path: {counters:?}"
            );
        }
        Ok(())
    };
    in_two_processes(|| Ok(Setup::TwoHosts(Network::new()?)), query, check)
}

#[test]
fn shm() -> Result<()> {
    on_one_host(Query::new().provider(Provider::Shm))
}

#[test]
fn shm_where_process_vm_calls_are_forbidden() -> Result<()> {
    if Side::rank().is_some() {
        side::forbid_process_vm_calls();
    }
    shm()
}

#[test]
fn tcp_v4() -> Result<()> {
    on_two_hosts(Family::V4, [false, false])
}

#[test]
fn tcp_v6() -> Result<()> {
    on_two_hosts(Family::V6, [false, false])
}

#[test]
fn tcp_v4_accelerated() -> Result<()> {
    on_two_hosts(Family::V4, [true, true])
}

#[test]
fn tcp_v6_accelerated_with_a_kernel_peer() -> Result<()> {
    on_two_hosts(Family::V6, [true, false])
}

#[test]
fn tcp_accelerated_obeys_each_hosts_firewall() -> Result<()> {
    let setup = || {
        let net = Network::new()?;
        for (host, rule) in [
            (&net.client, "ct state invalid drop"),
            (&net.server, "quota over 1000000 mbytes drop"),
        ] {
            let chain = format!("chain i {{ type filter hook input priority 0; {rule}; }}");
            host.command("nft")
                .arg(format!("table ip f {{ {chain}; }}"))
                .run()?;
        }
        Ok(Setup::TwoHosts(net))
    };
    let query = |rank| {
        let node = format!("198.18.0.{}", side::host_number(rank));
        (Query::new().provider(Provider::Tcp).node(&node), true)
    };
    in_two_processes(setup, query, |hosts| {
        let [client, server] = [hosts[0].counters()?, hosts[1].counters()?];
        ensure!(
            client.bypassed() && !server.kernel_had_under(2),
            "{client:?} {server:?}"
        );
        Ok(())
    })
}

#[test]
fn ofi_tcp() -> Result<()> {
    on_one_host(Query::new().ofi_provider("tcp").node("127.0.0.1"))
}

#[test]
fn ofi_shm() -> Result<()> {
    on_one_host(Query::new().ofi_provider("shm"))
}

#[test]
fn verbs() -> Result<()> {
    let query = |_| {
        (
            Query::new()
                .provider(Provider::Verbs)
                .node(&guest::ADDRESS.to_string()),
            false,
        )
    };
    guest::test(|| in_two_processes(|| Ok(Setup::Here), query, |_| Ok(())))
}
