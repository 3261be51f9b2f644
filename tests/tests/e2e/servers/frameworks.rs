//! gRPC, uvicorn, gunicorn and Erlang, as Debian packages them.

use std::io::{BufRead, BufReader, Read, Write};

use anyhow::{Result, ensure};

use super::{close, echo, ping};
use crate::PORT;
use crate::matrix::Case;

on_packet! { grpc uvicorn_with_uvloop gunicorn erlang }

/// Its core sets `TCP_INQ` on each connection, and `SO_ZEROCOPY` on the listener.
fn grpc(case: &Case) -> Result<()> {
    let server = format!(
        "import concurrent.futures, grpc
server = grpc.server(concurrent.futures.ThreadPoolExecutor(2))
echo = grpc.unary_unary_rpc_method_handler(lambda request, _: request)
server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler('s', dict(echo=echo))])
server.add_insecure_port('0.0.0.0:{PORT}'), server.start(), server.wait_for_termination()"
    );
    case.write("server.py", server)?;
    let _server = case.serve("/usr/bin/python3", "server.py")?;
    let client = format!(
        "import grpc
echo = grpc.insecure_channel('{}').unary_unary('/s/echo')
for n in range(1500):
    request = bytes([n % 256]) * (300000 if n % 500 == 499 else n)
    assert echo(request, timeout=60) == request",
        case.address()
    );
    let python = case.net.client.command("/usr/bin/python3");
    python.args(["-c", &client]).path(case.server).run()?;
    for host in [&case.net.server, &case.net.client] {
        let sent = host.counters()?;
        ensure!(sent.kernel_had_under(4), "{sent:?}\n{}", case.server_log());
    }
    Ok(())
}

/// A thousand requests on one connection, each answered with "hello".
fn gets(case: &Case) -> Result<()> {
    let mut stream = BufReader::new(case.connect()?);
    (0..1000).try_for_each(|_| {
        stream
            .get_mut()
            .write_all(b"GET / HTTP/1.1\r\nHost: h\r\n\r\n")?;
        let (mut head, mut body) = (String::new(), [0; 5]);
        while !head.ends_with("\r\n\r\n") {
            ensure!(stream.read_line(&mut head)? > 0, "it closed after {head:?}");
        }
        stream.read_exact(&mut body)?;
        ensure!(
            head.starts_with("HTTP/1.1 200") && body == *b"hello",
            "{head}"
        );
        Ok(())
    })
}

fn uvicorn_with_uvloop(case: &Case) -> Result<()> {
    let application = "
async def app(scope, receive, send):
    await send(dict(type='http.response.start', status=200, headers=[(b'content-length', b'5')]))
    await send(dict(type='http.response.body', body=b'hello'))
";
    case.write("hello.py", application)?;
    let options = "--loop uvloop --lifespan off --no-access-log --timeout-keep-alive 60";
    let _server = case.serve(
        "/usr/bin/python3",
        &format!("-m uvicorn hello:app {options} --host 0.0.0.0 --port {PORT}"),
    )?;
    case.accelerated(|| gets(case))
}

/// Its threaded worker keeps connections alive, and passes each between a poller and a pool.
fn gunicorn(case: &Case) -> Result<()> {
    let application = "
def app(environment, start):
    start('200 OK', [('Content-Length', '5')])
    return [b'hello']
";
    case.write("hello.py", application)?;
    let _server = case.serve(
        "gunicorn",
        &format!("hello:app --threads 2 --keep-alive 60 --bind :{PORT}"),
    )?;
    case.accelerated(|| gets(case))
}

/// A busy socket moves from a set with one-shot entries to the schedulers' own, and leaves a fired entry in the first.
fn erlang(case: &Case) -> Result<()> {
    let source = format!(
        "{{ok, L}} = gen_tcp:listen({PORT}, [binary, {{nodelay, true}}]),
         {{ok, U}} = gen_udp:open({PORT}, [binary]),
         {{ok, _}} = gen_tcp:accept(L),
         Echo = fun Echo() ->
             receive
                 {{tcp, S, Data}} -> gen_tcp:send(S, Data);
                 {{udp, U, Host, Port, Data}} -> gen_udp:send(U, Host, Port, Data)
             end,
             Echo()
         end,
         Echo()."
    );
    let erlang = case.net.server.command("erl").env("HOME", ".");
    let mut erlang = case
        .server(erlang.words("+sbwt none -noshell -eval").arg(source))
        .spawn()?;
    erlang.wait_for_port(PORT)?;
    let mut stream = case.connect()?;
    case.becomes_accelerated(|| echo(&mut stream))?;
    let socket = case.pinger()?;
    case.becomes_accelerated(|| ping(&socket))?;
    close(stream)
}
