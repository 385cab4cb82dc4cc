//! A job's processes talk in JSON lines. A rank's standard input is a socket to its supervisor, and each supervisor
//! has a TCP connection to the one that leads.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::IpAddr;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Duration;

use lockstep_trainer::job::{Activity, Event, Job, RankInfo};
use lockstep_trainer::snapshot::{CacheAddress, Inventory, Keep, SnapshotId};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGUSR1};

/// The signals that make the job save and stop, whichever of its processes gets one.
pub fn stop_signals() -> Vec<i32> {
    // Under `nohup` a hangup is ignored, and stays so. proc_pid_status(5) has a bit for each signal, from 1.
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored = status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    let hangup = ignored.is_none_or(|ignored| ignored >> (SIGHUP - 1) & 1 == 0).then_some(SIGHUP);
    [SIGINT, SIGTERM, SIGUSR1].into_iter().chain(hangup).collect()
}

/// No connection of a healthy job is silent for longer.
pub const HEARTBEAT: Duration = Duration::from_millis(500);

/// From a supervisor to a rank.
#[derive(Clone, Serialize, Deserialize)]
pub enum Order {
    Train(Box<Job>, RankInfo),
    /// All ranks have reached the barrier, with these values.
    Release(Vec<String>),
    /// Take a snapshot after the first step that ends this long from now.
    Snapshot(Duration),
    Stop,
}

/// From a rank to its supervisor.
#[derive(Serialize, Deserialize)]
pub enum Message {
    Barrier(String),
    Event(Event),
    Heartbeat(Heartbeat),
    /// It has finished this step. The supervisor keeps that for a leader that has lost the last one's reports.
    Reached(u64),
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Heartbeat {
    pub activity: Activity,
    /// Grows whenever the rank moves on.
    pub moves: u64,
    /// The passes since the first step, and the time that went into them and into waiting for their data.
    pub passes: u64,
    pub work_seconds: f64,
}

/// A supervisor's first message to the leader.
#[derive(Clone, Serialize, Deserialize)]
pub struct Hello {
    pub version: String,
    pub id: NodeId,
    pub ranks: usize,
    pub has_gpus: bool,
    /// The memory that its machine has for the job.
    pub memory: usize,
    /// The port and the secret of its cache of snapshots.
    pub cache: (u16, String),
}

/// A supervisor's number, and its machine's name. One that replaces it on the same machine is the same node.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct NodeId {
    pub index: usize,
    pub name: String,
}

/// From the leader to a supervisor, itself included.
#[derive(Clone, Serialize, Deserialize)]
pub enum Directive {
    Start(Box<Job>, Assignment),
    Ranks(Order),
    /// Kill the ranks.
    Halt,
    Keep(Keep),
    /// The whole job is stopping, so nobody is to take over from this leader.
    Stopping,
    /// Answered with [`Report::Holds`].
    Survey,
    /// Another connection holds this supervisor's place.
    Taken,
    /// Leave with this exit code, and the cause if it is a failure.
    End(u8, Option<String>),
}

/// A supervisor's part in one start of the ranks.
#[derive(Clone, Serialize, Deserialize)]
pub struct Assignment {
    pub first_rank: usize,
    pub ranks_on_node: usize,
    pub address: IpAddr,
    pub caches: Vec<CacheAddress>,
}

/// From a supervisor to the leader.
#[derive(Serialize, Deserialize)]
pub enum Report {
    /// The attempt's number tells it from a late report of earlier ranks.
    Rank {
        attempt: u64,
        rank: usize,
        event: RankEvent,
    },
    /// With the last step that its ranks have finished.
    Holds(Inventory, SnapshotId),
    Signalled,
}

#[derive(Serialize, Deserialize)]
pub enum RankEvent {
    Spawned(u32),
    Message(Message),
    Printed(String),
    /// The rank is over. If it failed, this says how, as the end of a sentence about it.
    Ended(Option<String>),
}

pub fn line(message: &impl Serialize) -> String {
    serde_json::to_string(message).expect("a message is plain data") + "\n"
}

/// Writes on a thread of its own, so that a frozen reader holds nobody up, and fills pauses with empty lines.
#[derive(Clone)]
pub struct Outbox(Sender<String>);

impl Outbox {
    pub fn new(mut stream: impl Write + Send + 'static) -> Outbox {
        let (lines, queue) = mpsc::channel::<String>();
        std::thread::spawn(move || -> io::Result<()> {
            loop {
                match queue.recv_timeout(HEARTBEAT) {
                    Ok(line) => stream.write_all(line.as_bytes())?,
                    Err(RecvTimeoutError::Timeout) => stream.write_all(b"\n")?,
                    Err(RecvTimeoutError::Disconnected) => return Ok(()),
                }
            }
        });
        Outbox(lines)
    }

    /// A broken connection is noticed by whoever reads it.
    pub fn send(&self, message: &impl Serialize) {
        self.0.send(line(message)).ok();
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Loss {
    Closed,
    /// For as long as the stream's read time-out.
    Silent,
}

/// How to say that a peer is lost, as the end of a sentence about it.
pub fn silent_for(time: Duration) -> String {
    format!("has been silent for {} s (`recovery.silence_seconds`)", time.as_secs())
}

/// Reads what an [`Outbox`] writes.
pub struct Inbox<R>(BufReader<R>);

impl<R: Read> Inbox<R> {
    pub fn new(stream: R) -> Self {
        Inbox(BufReader::new(stream))
    }

    pub fn next<T: DeserializeOwned>(&mut self) -> Result<T, Loss> {
        loop {
            let mut line = String::new();
            match self.0.read_line(&mut line) {
                Ok(1) => {}
                Ok(_) => return serde_json::from_str(&line).map_err(|_| Loss::Closed),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Err(Loss::Silent),
                Err(_) => return Err(Loss::Closed),
            }
        }
    }

    pub fn drain<T: DeserializeOwned>(mut self, mut each: impl FnMut(T)) -> Loss {
        loop {
            match self.next() {
                Ok(message) => each(message),
                Err(loss) => return loss,
            }
        }
    }
}
