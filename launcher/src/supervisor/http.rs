//! Answers every request on a port with one text.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

const MAX_REQUEST_BYTES: u64 = 8192;
const PATIENCE: Duration = Duration::from_secs(1);

pub fn answer(listener: TcpListener, text: impl Fn() -> String + Send + 'static) {
    std::thread::spawn(move || listener.incoming().flatten().for_each(|stream| drop(reply(stream, &text))));
}

fn reply(mut stream: TcpStream, text: &impl Fn() -> String) -> std::io::Result<()> {
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.set_write_timeout(Some(PATIENCE))?;
    let request = BufReader::new((&stream).take(MAX_REQUEST_BYTES)).lines().map_while(Result::ok);
    request.take_while(|line| !line.is_empty()).for_each(drop);
    // Prometheus wants the version of its format.
    let (text, headers) = (text(), "Content-Type: text/plain; version=0.0.4; charset=utf-8\r\nConnection: close");
    stream.write_all(format!("HTTP/1.1 200 OK\r\n{headers}\r\nContent-Length: {}\r\n\r\n{text}", text.len()).as_bytes())
}
