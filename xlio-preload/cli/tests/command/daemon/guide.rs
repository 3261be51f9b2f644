//! The guide to containers. Neither Docker nor Kubernetes runs here, so crun gets the mounts,
//! variables and programs that the guide gives to them.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use xlio_tests::{Command, Family, Host, Node, library, require_root, wait_until};

use super::XLIO;
use crate::guides::blocks;

const GUIDE: &str = include_str!("../../../../../docs/containers.md");
const UNIT: &str = include_str!("../../../systemd/xlio-daemon.service");

/// Shell functions that print their command lines, and run nothing.
const RECORDERS: &str = r#"docker() { echo docker "$@"; }; sudo() { echo "$@"; }; "#;

/// What the guide adds to a container.
#[derive(Default)]
struct Additions {
    mounts: Vec<(PathBuf, String)>,
    environment: Vec<String>,
}

impl Additions {
    /// Mounts the test's own copy of what an installation has at `source`.
    fn mount(&mut self, node: &Node, source: &str, destination: &str) -> Result<()> {
        let source = match source {
            "/usr/lib/libxlio.so.3" => library()?.to_owned(),
            "/tmp/xlio" => node.daemon_directory(),
            _ => bail!("an installation has no {source}"),
        };
        self.mounts.push((source, destination.into()));
        Ok(())
    }

    fn container<'a>(mut self, node: &Node, network: &'a Host, words: &str) -> Result<Command<'a>> {
        // The name that Docker's resolver, or a Service, would give the server.
        let hosts = network.dir().join("hosts");
        fs::write(&hosts, format!("{} redis\n", node.server.ip(Family::V4)))?;
        self.mounts.push((hosts, "/etc/hosts".into()));
        node.container_with(network, words, &self.mounts, &self.environment)
    }
}

/// What Docker's `redis` image runs when it is given no command.
const REDIS: &str = "redis-server --protected-mode no";

fn docker_run<'a>(node: &Node, network: &'a Host, line: &str) -> Result<Command<'a>> {
    let line = line.strip_prefix("docker run ").context("another step")?;
    let (mut words, mut additions) = (line.split_whitespace(), Additions::default());
    loop {
        let option = words.next().context("no image")?;
        let mut value = || words.next().context("no value");
        match option {
            "-d" => {}
            "--network" => ensure!(value()? == "app"),
            "--name" => ensure!(value()? == "redis"),
            "-e" => additions.environment.push(value()?.into()),
            "-v" => match Vec::from_iter(value()?.split(':'))[..] {
                [source, destination, "ro"] => additions.mount(node, source, destination)?,
                _ => bail!("a mount that is not read-only: {line}"),
            },
            "redis" => break,
            _ => bail!("an unknown option {option}"),
        }
    }
    let command = Vec::from_iter(words).join(" ");
    let command = if command.is_empty() { REDIS } else { &command };
    additions.container(node, network, command)
}

fn pod(node: &Node) -> Result<Additions> {
    let block = GUIDE.split("```yaml\n").nth(1);
    let yaml = (block.and_then(|rest| rest.split("```").next())).context("no YAML")?;
    let to_json = "import json, sys, yaml; print(json.dumps(yaml.safe_load(sys.argv[1])))";
    let python = node.host.command("/usr/bin/python3");
    let pod: Value = serde_json::from_str(&python.args(["-c", to_json, yaml]).run()?.stdout)?;
    let text = |value: &Value| value.as_str().map(str::to_owned).context("not a string");
    let list = |value: &Value| value.as_array().cloned().context("not a list");
    let (container, volumes) = (
        &pod["spec"]["containers"][0],
        list(&pod["spec"]["volumes"])?,
    );
    let mut additions = Additions::default();
    for variable in list(&container["env"])? {
        let (name, value) = (text(&variable["name"])?, text(&variable["value"])?);
        additions.environment.push(format!("{name}={value}"));
    }
    for mount in list(&container["volumeMounts"])? {
        let volume = volumes.iter().find(|it| it["name"] == mount["name"]);
        let source = &volume.context("a mount without a volume")?["hostPath"];
        ensure!(mount["readOnly"] == true);
        additions.mount(node, &text(&source["path"])?, &text(&mount["mountPath"])?)?;
        let is_file = additions.mounts.last().is_some_and(|it| it.0.is_file());
        ensure!(source["type"] == if is_file { "File" } else { "DirectoryOrCreate" });
    }
    Ok(additions)
}

/// Runs the client until the kernel carries under half of its requests. Pairing takes time, which a
/// busy machine may not give the daemon within one run.
fn assert_shared<'a>(
    node: &Node,
    server: Command<'_>,
    client: impl Fn() -> Result<Command<'a>>,
    requests: u64,
) -> Result<()> {
    let daemon = node.start_daemon(XLIO)?;
    let mut server = server.spawn()?;
    server.wait_for_port(6379)?;
    wait_until("they share memory", || {
        let before = node.server.counters()?;
        let output = client()?.run()?;
        ensure!(output.stdout.contains("requests per second"), "{output}");
        Ok((node.server.counters()? - before).tcp_out_segs < requests / 2)
    })
    .with_context(|| daemon.stderr())
}

#[test]
fn dockers_command_lines_share_memory() -> Result<()> {
    if !require_root("containers") {
        return Ok(());
    }
    let node = Node::new()?;
    let script = RECORDERS.to_owned() + &blocks(GUIDE).concat();
    let recorded = node.host.command("bash").args(["-ec", &script]).run()?;
    let [
        "systemctl enable --now xlio-daemon",
        "docker network create app",
        server,
        client,
    ] = Vec::from_iter(recorded.stdout.lines())[..]
    else {
        panic!("the guide has other steps: {recorded}");
    };
    assert!(UNIT.contains("xlio daemon\n"));
    let server = docker_run(&node, &node.server, server)?;
    let client = || docker_run(&node, &node.client, client);
    assert_shared(&node, server, client, 100_000)
}

#[test]
fn pods_share_memory() -> Result<()> {
    if !require_root("containers") {
        return Ok(());
    }
    let node = Node::new()?;
    let server = pod(&node)?.container(&node, &node.server, REDIS)?;
    let words = format!("redis-benchmark -h {} -t get -c 4 -n 50000", Node::SERVICE);
    let client = || pod(&node)?.container(&node, &node.client, &words);
    assert_shared(&node, server, client, 50_000)
}
