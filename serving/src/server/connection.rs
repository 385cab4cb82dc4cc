//! One robot's websocket. A binary reply has actions, and a text reply is an error, after which the robot may go on.

use std::io::{ErrorKind, Read};
use std::net::{Shutdown, TcpStream};
use std::sync::mpsc::channel;
use std::time::{Duration, Instant};

use tungstenite::protocol::frame::coding::CloseCode;
use tungstenite::protocol::{CloseFrame, Role, WebSocketConfig};
use tungstenite::{Message, WebSocket};

use super::Errand;
use super::door::House;
use super::message::Fields;
use super::request::Request;
use crate::{Error, Result};

/// After this much silence the client is pinged, and after as much again it has gone.
const SILENCE: Duration = Duration::from_secs(30);
/// How long a client may go on sending a message that is too large before it is cut off.
const DRAINING: Duration = Duration::from_secs(10);
/// A robot that repeats a mistake at 20 Hz must not fill the log.
const LOGGED_PROBLEMS: usize = 5;

struct Connection<'a> {
    number: u64,
    house: &'a House,
    plans: u64,
    problems: usize,
}

pub fn serve(stream: TcpStream, number: u64, house: &House) {
    let peer = stream.peer_addr().map_or(String::new(), |address| format!(" from {address}"));
    tracing::info!("connection {number}{peer}");
    let mut connection = Connection { number, house, plans: 0, problems: 0 };
    let cause = connection.converse(stream).err().map_or(String::new(), |error| format!(": {error}"));
    connection.forget();
    tracing::info!("connection {number} has ended after {} observations{cause}", connection.plans);
}

impl Connection<'_> {
    fn converse(&mut self, stream: TcpStream) -> tungstenite::Result<()> {
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(SILENCE))?;
        stream.set_write_timeout(Some(SILENCE))?;
        let (limit, mut was_pinged) = (Some(self.house.settings.max_message_bytes), false);
        let config = WebSocketConfig::default().max_message_size(limit).max_frame_size(limit);
        let mut socket = WebSocket::from_raw_socket(stream, Role::Server, Some(config));
        socket.send(Message::binary(self.house.greeting.clone()))?;
        loop {
            let (message, is_overdue) = (socket.read(), std::mem::take(&mut was_pinged));
            let answer = match message {
                Ok(Message::Binary(bytes)) => self.answer(&bytes),
                Ok(Message::Text(_)) => Err(Error::Invalid("this is text; send msgpack as a binary message".into())),
                Ok(_) => continue,
                Err(tungstenite::Error::Io(error)) if error.kind() == ErrorKind::WouldBlock && !is_overdue => {
                    was_pinged = true;
                    socket.send(Message::Ping(Default::default()))?;
                    continue;
                }
                Err(tungstenite::Error::ConnectionClosed) => return Ok(()),
                Err(error @ tungstenite::Error::Capacity(_)) => return self.refuse(socket).and(Err(error)),
                Err(error) => return Err(error),
            };
            answer.as_ref().err().into_iter().for_each(|error| self.log(error));
            socket.send(answer.map_or_else(|error| Message::text(error.to_string()), Message::binary))?;
        }
    }

    fn answer(&mut self, message: &[u8]) -> Result<Vec<u8>> {
        let (layout, fields) = (&self.house.layout, Fields::read(message));
        let is_refinement = fields.as_ref().is_ok_and(Request::is_refinement);
        let request = fields.and_then(|fields| layout.request(&fields, [0, self.plans]));
        match &request {
            Ok(Request::Plan(observation)) => {
                self.plans += 1;
                layout.unfamiliar(observation).iter().for_each(|warning| self.log(warning));
            }
            Err(_) if !is_refinement => self.forget(),
            _ => {}
        }
        let (to, answer) = channel();
        self.house.errands.send(Errand::Answer { connection: self.number, request: request?, to }).ok();
        answer.recv().map_err(|_| Error::System("the server is stopping".into()))?
    }

    fn forget(&self) {
        self.house.errands.send(Errand::Forget { connection: self.number }).ok();
    }

    fn log(&mut self, problem: &impl std::fmt::Display) {
        self.problems += 1;
        if self.problems <= LOGGED_PROBLEMS {
            tracing::warn!("connection {}: {problem}", self.number);
        }
    }

    /// The rest of the message is still coming. Closing before it has would take our reply along.
    fn refuse(&self, mut socket: WebSocket<TcpStream>) -> tungstenite::Result<()> {
        let megabytes = self.house.settings.max_message_bytes >> 20;
        let reason = format!("the message has over {megabytes} MiB; send smaller frames, or raise --max-message-mib");
        socket.send(Message::text(reason.clone()))?;
        socket.close(Some(CloseFrame { code: CloseCode::Size, reason: reason.into() }))?;
        let (stream, deadline, mut unread) = (socket.get_mut(), Instant::now() + DRAINING, vec![0; 1 << 16]);
        stream.shutdown(Shutdown::Write)?;
        stream.set_read_timeout(Some(DRAINING))?;
        while Instant::now() < deadline && stream.read(&mut unread)? > 0 {}
        Ok(())
    }
}
