//! The rank processes of this machine.

use std::collections::VecDeque;
use std::io::{BufRead, BufReader, PipeReader};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command};
use std::sync::mpsc::Sender;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use lockstep_trainer::Job;
use signal_hook::consts::SIGKILL;

use super::{Notice, cores};
use crate::protocol::{self, Order};

/// A line that another rank printed within this time is not shown again.
const ECHO: Duration = Duration::from_secs(10);
const ECHO_LINES: usize = 256;

/// Dropping it kills the ranks.
pub struct Ranks(Vec<Rank>);

struct Rank {
    process: Child,
    socket: UnixStream,
    output: JoinHandle<()>,
    /// Whether it has said why it fails.
    explained: bool,
}

type RecentLines = Arc<Mutex<VecDeque<(Instant, String)>>>;

impl Ranks {
    pub fn start(job: &Job, notify: &Sender<Notice>) -> Result<Ranks> {
        let (mut ranks, recent) = (Ranks(Vec::new()), RecentLines::default());
        for rank in 0..job.ranks {
            let started = Rank::start(job, rank, notify.clone(), recent.clone());
            ranks.0.push(started.with_context(|| format!("cannot start rank {rank}"))?);
        }
        ranks.order(&Order::Train(Box::new(job.clone())));
        Ok(ranks)
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn order(&self, order: &Order) {
        // A rank that cannot be reached is about to be reported gone.
        self.0.iter().for_each(|rank| drop(protocol::send(&rank.socket, order)));
    }

    pub fn explained(&mut self, rank: usize) {
        self.0[rank].explained = true;
    }

    /// Waits for a rank that has hung up, and describes its end if that was a failure which it has not explained.
    pub fn reap(&mut self, rank: usize) -> Result<Option<String>> {
        let status = self.0[rank].process.wait()?;
        let hint = if status.signal() == Some(SIGKILL) { ", which is what a lack of memory does" } else { "" };
        let message = format!("rank {rank} ended with {status}{hint}; the same command resumes the run");
        Ok((!status.success() && !self.0[rank].explained).then_some(message))
    }
}

impl Drop for Ranks {
    fn drop(&mut self) {
        self.0.iter_mut().for_each(|rank| drop(rank.process.kill()));
        for mut rank in self.0.drain(..) {
            rank.process.wait().ok();
            rank.output.join().ok();
        }
    }
}

impl Rank {
    fn start(job: &Job, rank: usize, notify: Sender<Notice>, recent: RecentLines) -> Result<Rank> {
        let ((socket, theirs), (output, printed)) = (UnixStream::pair()?, std::io::pipe()?);
        let (messages, mut command) = (protocol::receive(socket.try_clone()?), Command::new(std::env::current_exe()?));
        command.args(["rank", &rank.to_string()]).stdin(OwnedFd::from(theirs));
        // In a group of its own a rank misses the terminal's Ctrl-C, which could reach it before it is ready for one.
        command.stdout(printed.try_clone()?).stderr(printed).process_group(0);
        command.envs(environment(job, rank).into_iter().filter(|(name, _)| std::env::var_os(name).is_none()));
        let process = command.spawn()?;
        std::thread::spawn(move || {
            let notices = messages.map(|message| Notice::From(rank, message)).chain([Notice::Gone(rank)]);
            notices.for_each(|notice| drop(notify.send(notice)));
        });
        let output = std::thread::spawn(move || show_output(rank, output, &recent));
        Ok(Rank { process, socket, output, explained: false })
    }
}

/// Defaults, which the user's own variables override.
fn environment(job: &Job, rank: usize) -> Vec<(&'static str, String)> {
    let threads = (cores() / job.ranks).max(1);
    let mut variables = vec![("RAYON_NUM_THREADS", threads.to_string()), ("NCCL_SOCKET_IFNAME", "lo".into())];
    if (1..job.ranks).contains(&job.hardware.gpus) {
        // NCCL refuses two ranks on one GPU unless they seem to be on different hosts.
        variables.push(("NCCL_HOSTID", format!("lockstep-rank-{rank}")));
    }
    variables
}

fn show_output(rank: usize, output: PipeReader, recent: &RecentLines) {
    for line in BufReader::new(output).split(b'\n').map_while(Result::ok) {
        let line = String::from_utf8_lossy(&line).trim_end().to_owned();
        let mut recent = recent.lock().expect("logging does not panic");
        recent.retain(|(time, _)| time.elapsed() < ECHO);
        if !line.is_empty() && recent.iter().all(|(_, earlier)| *earlier != line) {
            tracing::warn!("rank {rank}: {line}");
            recent.push_front((Instant::now(), line));
            recent.truncate(ECHO_LINES);
        }
    }
}
