//! Echo servers in Python, Node and Java, each in its runtime's usual style.

use std::io::{Read, Write};

use anyhow::Result;
use xlio_tests::Process;

use super::{ask, close, echo};
use crate::matrix::Case;

servers! { python_asyncio python_forking python_subprocess python_restart node_cluster node_cluster_round_robin node_with_io_uring java_nio }

fn serves_echoes(case: &Case, runtime: &str, file: &str, source: &str) -> Result<()> {
    serving_echoes(case, runtime, file, source).map(drop)
}

fn serving_echoes(case: &Case, runtime: &str, file: &str, source: &str) -> Result<Process> {
    case.write(file, source)?;
    let mut server = case.serve(runtime, file)?;
    server.wait_for_stdout("ready")?;
    case.accelerated(|| case.echoes()).map(|()| server)
}

fn python_asyncio(case: &Case) -> Result<()> {
    let source = "
import asyncio
async def echo(reader, writer):
    while data := await reader.read(65536):
        writer.write(data)
        await writer.drain()
    writer.close()
async def main():
    server = await asyncio.start_server(echo, port=5201)
    print('ready', flush=True)
    await server.serve_forever()
asyncio.run(main())
";
    serves_echoes(case, "python3", "echo.py", source)
}

fn python_forking(case: &Case) -> Result<()> {
    let source = "
import socketserver
class Echo(socketserver.BaseRequestHandler):
    def handle(self):
        while data := self.request.recv(65536):
            self.request.sendall(data)
server = socketserver.ForkingTCPServer(('', 5201), Echo)
print('ready', flush=True)
server.serve_forever()
";
    serves_echoes(case, "python3", "echo.py", source)
}

/// One child leaves the connection alone, one takes it over, and then the parent carries on.
fn python_subprocess(case: &Case) -> Result<()> {
    let source = "
import socket, subprocess
connection, _ = socket.create_server(('', 5201)).accept()
while data := connection.recv(65536):
    if data == b'bystander':
        subprocess.run('true', check=True)
    connection.sendall(data)
    if data == b'take over':
        subprocess.run(['sed', '-u', 's/a/A/;q'], stdin=connection, stdout=connection, check=True)
";
    case.write("echo.py", source)?;
    let server = case.serve("python3", "echo.py")?;
    let mut stream = case.connect()?;
    case.accelerated(|| echo(&mut stream))?;
    case.accelerated(|| {
        ask(&mut stream, "bystander", "bystander").and_then(|()| echo(&mut stream))
    })?;
    ask(&mut stream, "take over", "take over")?;
    ask(&mut stream, "a line\n", "A line\n")?;
    echo(&mut stream)?;
    close(stream)?;
    server.wait()?.success().map(drop)
}

/// The server closes first and exits with the descriptor open, which leaves a TIME-WAIT on its port.
fn python_restart(case: &Case) -> Result<()> {
    let source = "
import os, socket
connection, _ = socket.create_server(('', 5201)).accept()
while (data := connection.recv(65536)) != b'end':
    connection.sendall(data)
connection.shutdown(socket.SHUT_WR)
connection.recv(1)
os._exit(0)
";
    case.write("echo.py", source)?;
    // The closed peer's reset, which many firewalls drop, would end TIME-WAIT early.
    let no_resets = "add table ip t; add chain ip t c { type filter hook output priority 0; }; add rule ip t c tcp flags rst drop";
    case.net.client.command("nft").arg(no_resets).run()?;
    for _ in 0..2 {
        let server = case.serve("python3", "echo.py")?;
        let mut stream = case.connect()?;
        case.accelerated(|| echo(&mut stream))?;
        stream.write_all(b"end")?;
        assert_eq!(stream.read(&mut [0])?, 0);
        drop(stream);
        server.wait()?.success()?;
    }
    Ok(())
}

const CLUSTER: &str = "
if (cluster.isPrimary) {
    let listening = 0;
    for (const _ of [1, 2]) cluster.fork().on('listening', () => ++listening == 2 && console.log('ready'));
} else {
    require('net').createServer(socket => socket.pipe(socket)).listen(5201);
}";

/// The workers accept for themselves, on a dual-stack listener that the primary passed to them.
fn node_cluster(case: &Case) -> Result<()> {
    let source = format!(
        "const cluster = require('cluster'); cluster.schedulingPolicy = cluster.SCHED_NONE; {CLUSTER}"
    );
    serves_echoes(case, "node", "echo.cjs", &source)
}

/// By default the primary accepts each connection, passes it to a worker and closes it.
fn node_cluster_round_robin(case: &Case) -> Result<()> {
    let source = format!("const cluster = require('cluster'); {CLUSTER}");
    serves_echoes(case, "node", "echo.cjs", &source)
}

/// Newer versions of libuv ask for an io_uring without being told to.
fn node_with_io_uring(case: &Case) -> Result<()> {
    let source = "require('net').createServer(socket => socket.pipe(socket)).listen(5201)";
    let node = case.server(case.net.server.command("node").args(["-e", source]));
    let mut node = node.env("UV_USE_IO_URING", "1").spawn()?;
    node.wait_for_port(crate::PORT)?;
    case.accelerated(|| case.echoes())
}

fn java_nio(case: &Case) -> Result<()> {
    let source = r#"
import java.net.InetSocketAddress;
import java.nio.ByteBuffer;
import java.nio.channels.*;

class Echo {
    public static void main(String[] arguments) throws Exception {
        var selector = Selector.open();
        var listener = ServerSocketChannel.open().bind(new InetSocketAddress(5201));
        listener.configureBlocking(false).register(selector, SelectionKey.OP_ACCEPT);
        System.out.println("ready");
        var buffer = ByteBuffer.allocateDirect(65536);
        while (selector.select() >= 0) {
            for (var key : selector.selectedKeys()) {
                if (!(key.channel() instanceof SocketChannel channel)) {
                    listener.accept().configureBlocking(false).register(selector, SelectionKey.OP_READ);
                } else if (channel.read(buffer.clear()) < 0) {
                    channel.close();
                } else {
                    if (buffer.position() == 1 && buffer.get(0) == '!') new ProcessBuilder("true").start().waitFor();
                    for (buffer.flip(); buffer.hasRemaining(); ) channel.write(buffer);
                }
            }
            selector.selectedKeys().clear();
        }
    }
}"#;
    let _java = serving_echoes(case, "java", "Echo.java", source)?;
    // Its sockets are not close-on-exec, so the helper that starts a command inherits them.
    let mut stream = case.connect()?;
    echo(&mut stream).and_then(|()| ask(&mut stream, "!", "!"))?;
    case.becomes_accelerated(|| echo(&mut stream))
}
