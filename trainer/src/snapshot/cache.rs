//! The shares of snapshots that one supervisor holds, and the port at which ranks give and fetch them.
//!
//! A caller proves the cache's secret, and makes one request: a line of JSON, which a share's files follow.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use bytes::Bytes;
use lockstep_collective::Secret;
use lockstep_run::checkpoint::File;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Share, SnapshotId, thread_time};

/// One supervisor's shares. Clones hold the same ones.
#[derive(Clone, Default)]
pub struct Cache(Arc<Mutex<Held>>);

#[derive(Default)]
struct Held {
    /// The leader's last word, with the rows of its earlier ones.
    keep: Keep,
    /// Each share with its files' bytes.
    shares: Vec<(Share, Vec<Bytes>)>,
    /// The files that were dropped last. The next ones take their memory, whose pages need not be mapped again.
    spare: Vec<Bytes>,
}

/// The leader's word on which snapshot counts.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Keep {
    /// All snapshots up to this one are dropped, but for the one that is kept.
    pub through: SnapshotId,
    /// The snapshot that a restart may use.
    pub kept: Option<Kept>,
    /// Each step's metrics up to it as a line of JSON, as far as they are new. A new leader may have to store them.
    pub rows: BTreeMap<u64, String>,
    /// The last step whose metrics are stored already.
    pub stored: u64,
}

/// A snapshot of which all shares have been delivered.
#[derive(Clone, Serialize, Deserialize)]
pub struct Kept {
    /// Which one it is.
    pub id: SnapshotId,
    /// [`Job::recipe`](crate::job::Job::recipe) of the job that took it.
    pub recipe: String,
}

/// What a cache holds, without the files' bytes.
#[derive(Clone, Serialize, Deserialize)]
pub struct Inventory {
    pub(super) keep: Keep,
    pub(super) shares: Vec<Share>,
}

/// How a rank reaches a cache.
#[derive(Clone, Serialize, Deserialize)]
pub struct CacheAddress {
    /// Where it listens.
    pub address: SocketAddr,
    /// What a caller must prove.
    pub secret: String,
}

#[derive(Serialize, Deserialize)]
enum Request {
    /// Answered with the processor time that it took the cache.
    Put(Box<Share>),
    /// Answered with the file that has this hash, or with nothing.
    Get(String),
}

impl Cache {
    /// Answers those who know `secret`, for as long as the process lives. A caller may pause for `patience`.
    pub fn serve(listener: TcpListener, secret: &str, patience: Duration) -> io::Result<Cache> {
        let cache = Cache::default();
        let shared = cache.clone();
        Secret::new(secret).guard(listener, move |stream| drop(shared.answer(stream, patience)))?;
        Ok(cache)
    }

    fn answer(&self, stream: TcpStream, patience: Duration) -> io::Result<()> {
        let began = thread_time();
        let mut stream = limited(stream, patience)?;
        match read_line(&mut stream)? {
            Request::Put(share) => {
                let files = share.files.iter().map(|file| match read_up_to(&mut stream, file.size, self.room(file))? {
                    bytes if bytes.len() as u64 == file.size => Ok(bytes),
                    _ => Err(io::Error::from(ErrorKind::UnexpectedEof)),
                });
                let files = files.collect::<io::Result<_>>()?;
                self.held().shares.push((*share, files));
                write_line(&mut stream, &(thread_time() - began))
            }
            Request::Get(sha256) => {
                let held = self.held();
                let mut files = held.shares.iter().flat_map(|(share, bytes)| share.files.iter().zip(bytes));
                let bytes = files.find(|(file, _)| file.sha256 == sha256).map(|(_, bytes)| bytes.clone());
                drop(held);
                stream.get_mut().write_all(&bytes.unwrap_or_default())
            }
        }
    }

    /// Drops all that the leader has no more use for.
    pub fn keep(&self, mut keep: Keep) {
        let held = &mut *self.held();
        let kept = keep.kept.as_ref().map(|kept| kept.id);
        let dropped = held.shares.extract_if(.., |(share, _)| share.id <= keep.through && Some(share.id) != kept);
        held.spare = dropped.flat_map(|(_, files)| files).collect();
        if held.keep.through.attempt == keep.through.attempt && kept.is_some() {
            keep.rows.append(&mut held.keep.rows);
        }
        keep.rows.retain(|&step, _| step > keep.stored);
        held.keep = keep;
    }

    /// What it holds now.
    pub fn inventory(&self) -> Inventory {
        let held = self.held();
        Inventory { keep: held.keep.clone(), shares: held.shares.iter().map(|(share, _)| share.clone()).collect() }
    }

    fn room(&self, file: &File) -> Vec<u8> {
        let spare = &mut self.held().spare;
        let fitting = spare.iter().position(|bytes| bytes.len() as u64 == file.size);
        fitting.map(|at| spare.swap_remove(at).into()).unwrap_or_default()
    }

    fn held(&self) -> MutexGuard<'_, Held> {
        self.0.lock().expect("nothing panics while it holds the lock")
    }
}

impl CacheAddress {
    /// Returns the processor time that it took the cache.
    pub(crate) fn put(&self, share: &Share, files: &[&[u8]], patience: Duration) -> io::Result<Duration> {
        let mut stream = self.ask(&Request::Put(share.clone().into()), patience)?;
        files.iter().try_for_each(|bytes| stream.get_mut().write_all(bytes))?;
        read_line(&mut stream)
    }

    pub(super) fn get(&self, file: &File, patience: Duration) -> io::Result<Bytes> {
        match read_up_to(&mut self.ask(&Request::Get(file.sha256.clone()), patience)?, file.size, Vec::new())? {
            // The supervisor has died on the way, and the leader is about to notice.
            bytes if (1..file.size).contains(&(bytes.len() as u64)) => Err(ErrorKind::UnexpectedEof.into()),
            bytes => Ok(bytes),
        }
    }

    fn ask(&self, request: &Request, patience: Duration) -> io::Result<BufReader<TcpStream>> {
        let mut stream = limited(Secret::new(&self.secret).connect(self.address)?, patience)?;
        write_line(&mut stream, request).map(|()| stream)
    }
}

fn limited(stream: TcpStream, patience: Duration) -> io::Result<BufReader<TcpStream>> {
    stream.set_read_timeout(Some(patience))?;
    stream.set_write_timeout(Some(patience))?;
    Ok(BufReader::new(stream))
}

fn write_line(stream: &mut BufReader<TcpStream>, message: &impl Serialize) -> io::Result<()> {
    stream.get_mut().write_all((serde_json::to_string(message)? + "\n").as_bytes())
}

fn read_line<T: DeserializeOwned>(stream: &mut impl BufRead) -> io::Result<T> {
    let mut line = String::new();
    stream.read_line(&mut line)?;
    Ok(serde_json::from_str(&line)?)
}

fn read_up_to(stream: &mut impl Read, size: u64, mut bytes: Vec<u8>) -> io::Result<Bytes> {
    bytes.clear();
    bytes.reserve_exact(size as usize);
    stream.take(size).read_to_end(&mut bytes)?;
    Ok(bytes.into())
}
