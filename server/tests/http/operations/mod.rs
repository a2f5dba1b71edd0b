//! How the server behaves in production: guarded, watched, overloaded, stopped and broken.

mod access;
mod browsers;
mod faults;
mod lifecycle;
mod metrics;
mod overload;
mod slow_clients;
mod status;
mod uploads;

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;
use std::time::Duration;

use ureq::Body;
use ureq::http::{Request, Response};

use crate::scripted_model::ScriptedModel;
use crate::server::Server;

/// A connection on which `bytes` have been sent.
fn begin(server: &Server, bytes: &str) -> TcpStream {
    let mut connection = TcpStream::connect(&server.address).unwrap();
    connection.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
    connection.write_all(bytes.as_bytes()).unwrap();
    connection
}

/// What arrives up to `end`, or until the server closes the connection.
fn read_until(mut connection: &TcpStream, end: &str) -> String {
    let (mut bytes, mut buffer) = (Vec::new(), [0; 4096]);
    while !String::from_utf8_lossy(&bytes).contains(end) {
        match connection.read(&mut buffer).unwrap() {
            0 => break,
            count => bytes.extend(&buffer[..count]),
        }
    }
    String::from_utf8(bytes).unwrap()
}

fn read_all(connection: &TcpStream) -> String {
    std::io::read_to_string(connection).unwrap()
}

/// Has `wrapper` run `everyarch serve`.
fn serve_under(mut wrapper: Command, model: ScriptedModel, flags: &str) -> Server {
    wrapper.args([env!("CARGO_BIN_EXE_everyarch"), "serve", model.path()]).args(flags.split(' '));
    wrapper.env_remove("VLLM_API_KEY");
    Server::run_on_any_device(model, wrapper)
}

fn ask(server: &Server, method: &str, route: &str, headers: &[(&str, &str)]) -> Response<Body> {
    let request = Request::builder().method(method).uri(server.url(route));
    let request = headers.iter().fold(request, |request, &(name, value)| request.header(name, value));
    let sent = match method {
        "POST" => server.agent.run(request.body(r#"{"prompt": "x"}"#).unwrap()),
        _ => server.agent.run(request.body(()).unwrap()),
    };
    sent.unwrap()
}

/// A server that starts under these options of `ulimit`.
pub(crate) fn limited(options: &str, flags: &str) -> Server {
    let mut shell = Command::new("sh");
    shell.args(["-c", &format!("ulimit {options} && exec \"$@\""), "sh"]);
    serve_under(shell, ScriptedModel::new(), &format!("--device cpu {flags}"))
}
