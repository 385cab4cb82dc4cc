//! The answer to Kubernetes' probes. A frozen supervisor gives none; every other fault is its own to handle.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use anyhow::Result;

use super::door::every_interface;
use crate::exit::bad_input;

const VARIABLE: &str = "LOCKSTEP_HEALTH_PORT";
const MAX_REQUEST_BYTES: u64 = 8192;
const PATIENCE: Duration = Duration::from_secs(1);

pub fn answer() -> Result<()> {
    let Ok(port) = std::env::var(VARIABLE) else { return Ok(()) };
    let unusable =
        |cause: String| bad_input(format!("cannot listen at {VARIABLE}={port}: {cause}; choose a free port"));
    let addresses = every_interface(port.parse().map_err(|_| unusable("it is not a port".into()))?);
    let listener = TcpListener::bind(&addresses[..]).map_err(|error| unusable(error.to_string()))?;
    std::thread::spawn(move || listener.incoming().flatten().for_each(|stream| drop(reply(stream))));
    Ok(())
}

fn reply(mut stream: TcpStream) -> std::io::Result<()> {
    stream.set_read_timeout(Some(PATIENCE))?;
    let request = BufReader::new((&stream).take(MAX_REQUEST_BYTES)).lines().map_while(Result::ok);
    request.take_while(|line| !line.is_empty()).for_each(drop);
    stream.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")
}
