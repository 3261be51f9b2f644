//! Rules that come after two processes without capabilities have begun to share memory.

use std::thread;
use std::time::Duration;

use anyhow::Result;
use xlio_tests::{Host, Node, wait_until};

use super::{PORT, Talk, XLIO};

fn add_rule(host: &Host, hook: &str, rule: &str) -> Result<()> {
    let rules = format!(
        "add table inet late; add chain inet late c {{ type filter hook {hook} priority 0; }};
         add rule inet late c {rule}"
    );
    host.command("nft").arg(rules).run().map(drop)
}

/// The exchanges stop, and after the rule has gone they go on with no byte lost.
fn obeys_a_drop(talk: &mut Talk<'_>, host: &Host, hook: &str) -> Result<()> {
    talk.wait_until_shared()?;
    add_rule(host, hook, &format!("tcp dport {PORT} drop"))?;
    wait_until("the kernel retransmits in vain", || {
        let before = talk.exchanges();
        thread::sleep(Duration::from_millis(200));
        let sockets = talk.from.command("ss").arg("-ti").run()?.stdout;
        Ok(sockets.contains("backoff:") && talk.exchanges() == before)
    })?;
    host.command("nft").arg("delete table inet late").run()?;
    talk.wait_until_shared()
}

#[test]
fn a_drop_in_the_servers_container() -> Result<()> {
    let node = Node::new()?;
    let _daemon = node.start_daemon(XLIO)?;
    obeys_a_drop(&mut Talk::across(&node)?, &node.server, "input")
}

#[test]
fn a_drop_in_the_clients_container() -> Result<()> {
    let node = Node::new()?;
    let _daemon = node.start_daemon(XLIO)?;
    obeys_a_drop(&mut Talk::across(&node)?, &node.client, "output")
}

#[test]
fn a_drop_on_the_host_between_them() -> Result<()> {
    let node = Node::new()?;
    let _daemon = node.start_daemon(XLIO)?;
    obeys_a_drop(&mut Talk::across(&node)?, &node.host, "forward")
}

#[test]
fn a_drop_on_loopback() -> Result<()> {
    let node = Node::new()?;
    let _daemon = node.start_daemon(XLIO)?;
    let mut talk = Talk::start(&node, &node.client, (&node.client, PORT), "127.0.0.1")?;
    obeys_a_drop(&mut talk, &node.client, "input")
}

#[test]
fn a_quota_at_one_end_and_a_shaper_on_the_host_keep_it_on_the_kernel() -> Result<()> {
    let node = Node::new()?;
    let _daemon = node.start_daemon(XLIO)?;
    let mut talk = Talk::across(&node)?;
    talk.wait_until_shared()?;
    add_rule(&node.server, "input", "quota over 1000 mbytes drop")?;
    talk.wait_for_reason("quota")?;
    wait_until("it is on the kernel", || Ok(!talk.is_shared()?))?;
    let shaper = "qdisc add dev server root tbf rate 1gbit burst 1m latency 1ms";
    node.host.command("tc").words(shaper).run()?;
    talk.wait_for_reason("the queueing discipline tbf on server")?;
    assert!(!talk.is_shared()?);
    Ok(())
}
