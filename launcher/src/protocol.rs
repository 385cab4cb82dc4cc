//! A supervisor and a rank talk in JSON lines, over a socket that is the rank's standard input.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;

use lockstep_trainer::{Event, Job};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use signal_hook::consts::{SIGINT, SIGTERM, SIGUSR1};

/// Each makes the job save and stop, whichever of its processes gets it.
pub const STOP_SIGNALS: [i32; 3] = [SIGINT, SIGTERM, SIGUSR1];

#[derive(Serialize, Deserialize)]
pub enum Order {
    Train(Box<Job>),
    /// What each rank brought to the meeting.
    Met(Vec<String>),
    Stop,
}

#[derive(Serialize, Deserialize)]
pub enum Message {
    Meet(String),
    Event(Event),
}

pub fn send(mut socket: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    socket.write_all((serde_json::to_string(message)? + "\n").as_bytes())
}

/// Ends when the other side is gone, even in the middle of a line.
pub fn receive<T: DeserializeOwned>(socket: UnixStream) -> impl Iterator<Item = T> {
    BufReader::new(socket).lines().map_while(|line| serde_json::from_str(&line.ok()?).ok())
}
