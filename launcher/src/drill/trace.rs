//! What a `lockstep train` that a drill has started tells it, and how the drill parts its network.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::sync::Mutex;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::protocol::{self, Inbox};

/// The numbers of the supervisors that this one cannot reach. Only a drill sets any.
static CUT_OFF: Mutex<Vec<usize>> = Mutex::new(Vec::new());

#[derive(Clone, Serialize, Deserialize)]
pub enum TraceEvent {
    /// An attempt's ranks start on the supervisors with these numbers.
    Round(u64, Vec<usize>),
    /// A rank's supervisor, and its process.
    Spawned(usize, u32),
    Started(u64),
    Stepped(u64),
    Snapshotting,
    /// A checkpoint's step, and the digest of its weights.
    Saved(u64, String),
    Fault,
    LeftOut(usize),
}

/// Whether to print each [`TraceEvent`].
#[derive(Clone, Copy, Default)]
pub struct Trace(bool);

impl Trace {
    /// Each line of standard input lists the supervisors that are cut off from now on.
    pub fn for_drill() -> Result<Trace> {
        crate::rank::die_with_parent()?;
        let obey = |others| *CUT_OFF.lock().expect("nothing panics while it holds the lock") = others;
        std::thread::spawn(move || Inbox::new(io::stdin()).drain(obey));
        Ok(Trace(true))
    }

    pub fn tell(self, event: TraceEvent) {
        if self.0 {
            io::stdout().write_all(protocol::line(&event).as_bytes()).ok();
        }
    }
}

pub fn is_cut_off(index: usize) -> bool {
    CUT_OFF.lock().is_ok_and(|others| others.contains(&index))
}

/// A connection to another supervisor. While a drill has cut that off, it carries nothing either way.
pub struct PartitionableStream {
    stream: TcpStream,
    to: usize,
}

impl PartitionableStream {
    pub fn new(stream: TcpStream, to: usize) -> PartitionableStream {
        PartitionableStream { stream, to }
    }
}

impl Read for PartitionableStream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.stream.read(buffer)?;
        if is_cut_off(self.to) {
            std::thread::sleep(self.stream.read_timeout()?.unwrap_or_default());
            return Err(io::ErrorKind::WouldBlock.into());
        }
        Ok(read)
    }
}

impl Write for PartitionableStream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if is_cut_off(self.to) { Ok(bytes.len()) } else { self.stream.write(bytes) }
    }

    fn flush(&mut self) -> io::Result<()> {
        self.stream.flush()
    }
}
