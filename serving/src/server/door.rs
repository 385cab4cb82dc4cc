//! The HTTP request with which each connection begins: a health check, or the opening of a websocket.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use sha2::{Digest, Sha256};
use tungstenite::handshake::derive_accept_key;

use super::request::Layout;
use super::{Errand, Settings, connection};

const MAX_HEAD_BYTES: usize = 16 << 10;
const MAX_HEADERS: usize = 64;
/// For the whole request.
const PATIENCE: Duration = Duration::from_secs(5);
/// Connections that have yet to send their request. Further ones are closed at once.
const MAX_KNOCKING: usize = 256;

/// What all connections share.
pub struct House {
    pub settings: Settings,
    pub layout: Layout,
    pub greeting: Vec<u8>,
    pub errands: Sender<Errand>,
}

/// One of a limited number of places, which is free again when this is dropped.
struct Place(Arc<AtomicUsize>);

/// A status line and a text.
type Answer = (&'static str, String);

impl Place {
    fn take(taken: &Arc<AtomicUsize>, most: usize) -> Option<Place> {
        let (before, place) = (taken.fetch_add(1, Relaxed), Place(taken.clone()));
        (before < most).then_some(place)
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

pub fn open(listener: TcpListener, house: House) {
    let (house, knocking, inside) = (Arc::new(house), Arc::default(), Arc::<AtomicUsize>::default());
    std::thread::spawn(move || {
        for (number, stream) in (1..).zip(listener.incoming()) {
            let (Ok(stream), Some(place)) = (stream, Place::take(&knocking, MAX_KNOCKING)) else { continue };
            let (house, inside) = (house.clone(), inside.clone());
            std::thread::Builder::new().spawn(move || receive(stream, number, place, &house, &inside)).ok();
        }
    });
}

fn receive(mut stream: TcpStream, number: u64, knocking: Place, house: &House, inside: &Arc<AtomicUsize>) {
    let Ok(head) = read_head(&mut stream) else { return };
    let most = house.settings.max_connections;
    let full = || ("503 Service Unavailable", format!("all {most} connections are taken; see --max-connections"));
    match admit(&head, &house.settings).and_then(|key| Ok((key, Place::take(inside, most).ok_or_else(full)?))) {
        Ok((key, _place)) => {
            drop(knocking);
            let headers = format!("Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Accept: {key}");
            if stream.write_all(format!("HTTP/1.1 101 Switching Protocols\r\n{headers}\r\n\r\n").as_bytes()).is_ok() {
                connection::serve(stream, number, house);
            }
        }
        Err((status, text)) => {
            let headers =
                format!("Content-Type: text/plain\r\nContent-Length: {}\r\nConnection: close", text.len() + 1);
            stream.write_all(format!("HTTP/1.1 {status}\r\n{headers}\r\n\r\n{text}\n").as_bytes()).ok();
        }
    }
}

/// A client sends nothing after it until it has our answer.
fn read_head(stream: &mut TcpStream) -> io::Result<Vec<u8>> {
    let (deadline, mut head, mut piece) = (Instant::now() + PATIENCE, Vec::new(), [0; 1024]);
    while head.len() < MAX_HEAD_BYTES && is_partial(&head) {
        stream.set_read_timeout(Some(deadline.saturating_duration_since(Instant::now())))?;
        match stream.read(&mut piece)? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            length => head.extend_from_slice(&piece[..length]),
        }
    }
    Ok(head)
}

fn is_partial(head: &[u8]) -> bool {
    httparse::Request::new(&mut [httparse::EMPTY_HEADER; MAX_HEADERS]).parse(head).is_ok_and(|read| read.is_partial())
}

/// The key with which to accept a websocket, or else the answer.
fn admit(head: &[u8], settings: &Settings) -> Result<String, Answer> {
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut request = httparse::Request::new(&mut headers);
    if !request.parse(head).is_ok_and(|read| read.is_complete()) {
        return Err(("400 Bad Request", "this is not HTTP; connect with ws://, as there is no TLS".into()));
    }
    let header = |name| request.headers.iter().find(|one| one.name.eq_ignore_ascii_case(name)).map(|one| one.value);
    if request.path.is_some_and(|path| path.split('?').next() == Some("/healthz")) {
        return Err(("200 OK", "OK".into()));
    }
    let given = header("Authorization").and_then(|value| value.rsplit(|&byte| byte == b' ').next());
    match &settings.token {
        // How long it takes to compare hashes tells nothing of the token.
        Some(token) if given.map(Sha256::digest) != Some(Sha256::digest(token)) => {
            return Err(("401 Unauthorized", "give the server's token as api_key".into()));
        }
        // Any page in a browser can reach loopback. Other clients send no origin, or a local one.
        None if header("Origin").is_some_and(|origin| !is_loopback(origin)) => {
            return Err(("403 Forbidden", "a web page needs a server with a token".into()));
        }
        _ => {}
    }
    let absent = || ("426 Upgrade Required", "connect with openpi-client's websocket, or ask /healthz".into());
    header("Sec-WebSocket-Key").map(derive_accept_key).ok_or_else(absent)
}

fn is_loopback(origin: &[u8]) -> bool {
    let uri = tungstenite::http::Uri::try_from(origin);
    uri.is_ok_and(|uri| matches!(uri.host(), Some("localhost" | "127.0.0.1" | "[::1]")))
}
