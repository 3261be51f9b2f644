//! A connection is accelerated once one process holds it, and not before. Each test is a function of `holders.py`.

use anyhow::Result;
use xlio_tests::{Host, require_root};

fn run(scenario: &str) -> Result<()> {
    if !require_root("other users, and a /proc of their own") {
        return Ok(());
    }
    let host = Host::alone()?;
    std::fs::write(host.dir().join("holders.py"), include_str!("holders.py"))?;
    let unshare = host
        .command("unshare")
        .words("-pf --kill-child --mount-proc /usr/bin/python3 -I -S holders.py");
    unshare.arg(scenario).preload().run().map(drop)
}

macro_rules! scenarios {
    ($($name:ident)+) => {$(
        #[test]
        fn $name() -> Result<()> {
            run(stringify!($name))
        }
    )+};
}

scenarios! {
    inherited_into_a_pid_namespace
    under_way_to_systemd
    returned_by_a_helper_that_keeps_it
    kept_only_by_an_io_uring
    kept_only_by_a_pending_request
    kept_only_by_a_thread
    sent_on_to_systemd_by_a_helper
    sent_on_to_another_network_by_a_helper
    passed_between_siblings
    passed_before_the_channel_is_accepted
}
