//! A job's supervisors on this machine, each of which stands for a node, and the drill's hold on them.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use rustix::process::{Pid, Signal, kill_process};

use super::trace::TraceEvent;
use crate::exit::{BAD_INPUT, bad_input};
use crate::protocol::{self, Inbox};

/// A rank that is still there after this long has outlived its supervisor.
const ORPHANED: Duration = Duration::from_secs(30);
/// They would give the drill's nodes a place in the job that the drill itself runs in.
const INHERITED: [&str; 7] = [
    "LOCAL_WORLD_SIZE",
    "MASTER_PORT",
    "TORCHELASTIC_RUN_ID",
    "LOCKSTEP_GPUS",
    "LOCKSTEP_HEALTH_PORT",
    "LOCKSTEP_JOB",
    "LOCKSTEP_OUTCOME",
];

/// A supervisor's process, when it spoke, and what it said. `None` is its end.
type Heard = (u32, Instant, Option<TraceEvent>);

/// Dropping it kills the job.
pub struct Cluster {
    arguments: Vec<String>,
    log: PathBuf,
    pub size: usize,
    supervisors: BTreeMap<usize, Child>,
    starts: usize,
    heard: (Sender<Heard>, Receiver<Heard>),
    attempt: u64,
    /// The rest is as of the last event taken. First, who leads the newest ranks, and who runs them.
    pub leader: usize,
    pub members: Vec<usize>,
    /// Each of those ranks' supervisor, and its process.
    pub ranks: Vec<(usize, Pid)>,
    pub step: u64,
    /// Whether they have taken a step, and have not failed.
    pub is_stepping: bool,
    left_out: Vec<usize>,
    /// All ranks that have not been seen to be gone.
    spawned: Vec<Pid>,
    /// The step and the weights' digest of every checkpoint, and of a step that was saved twice, both.
    pub digests: Vec<(u64, String)>,
}

impl Cluster {
    /// Starts `size` times `lockstep train` with these arguments.
    pub fn start(arguments: Vec<String>, size: usize, log: &Path) -> Result<Cluster> {
        File::create(log)?;
        let mut cluster = Cluster {
            arguments,
            log: log.into(),
            size,
            supervisors: BTreeMap::new(),
            starts: 0,
            heard: mpsc::channel(),
            attempt: 0,
            leader: 0,
            members: Vec::new(),
            ranks: Vec::new(),
            step: 0,
            is_stepping: false,
            left_out: Vec::new(),
            spawned: Vec::new(),
            digests: Vec::new(),
        };
        cluster.replace_lost().map(|()| cluster)
    }

    /// Starts a new node in the place of each that is gone.
    pub fn replace_lost(&mut self) -> Result<()> {
        for index in Vec::from_iter((0..self.size).filter(|index| !self.supervisors.contains_key(index))) {
            self.starts += 1;
            let mut command = Command::new(std::env::current_exe()?);
            command.args(["train", "--trace"]).args(&self.arguments).stdin(Stdio::piped()).stdout(Stdio::piped());
            command.stderr(File::options().append(true).open(&self.log)?);
            INHERITED.into_iter().for_each(|name| _ = command.env_remove(name));
            let numbers = [("RANK", index), ("LOCAL_RANK", index), ("WORLD_SIZE", self.size)];
            command.envs(numbers.map(|(name, number)| (name, number.to_string())));
            command.envs([("MASTER_ADDR", "127.0.0.1"), ("WANDB_MODE", "disabled")]);
            let mut child = command.env("LOCKSTEP_NODE", format!("node-{}", self.starts)).spawn()?;
            let inbox = Inbox::new(child.stdout.take().context("the output is piped")?);
            let (forward, process) = (self.heard.0.clone(), child.id());
            std::thread::spawn(move || {
                inbox.drain(|event| drop(forward.send((process, Instant::now(), Some(event)))));
                forward.send((process, Instant::now(), None)).ok();
            });
            self.supervisors.insert(index, child);
        }
        Ok(())
    }

    /// Waits until all nodes take steps. Like an operator, it replaces those that are gone or were left out.
    pub fn restore(&mut self) -> Result<()> {
        while !self.is_stepping || self.members.len() < self.size || self.supervisors.len() < self.size {
            std::mem::take(&mut self.left_out).into_iter().try_for_each(|index| self.kill(index))?;
            self.replace_lost()?;
            self.until(Some)?;
        }
        Ok(())
    }

    /// The first event of the newest ranks' leader that `pick` takes, and when it was. The job's own watchdog bounds
    /// the wait.
    pub fn until<T>(&mut self, pick: impl Fn(TraceEvent) -> Option<T>) -> Result<(Instant, T)> {
        loop {
            let heard = self.heard.1.recv()?;
            let time = heard.1;
            if let Some(picked) = self.take(heard)?.and_then(&pick) {
                return Ok((time, picked));
            }
        }
    }

    /// Takes all events that have come.
    pub fn catch_up(&mut self) -> Result<()> {
        while let Ok(heard) = self.heard.1.try_recv() {
            self.take(heard)?;
        }
        Ok(())
    }

    fn take(&mut self, (process, _, event): Heard) -> Result<Option<TraceEvent>> {
        let speaker = self.supervisors.iter().find(|(_, child)| child.id() == process).map(|(&index, _)| index);
        let Some(event) = event else { return speaker.map_or(Ok(None), |index| Err(self.complaint(index))) };
        if let TraceEvent::Spawned(_, pid) = event {
            self.spawned.retain(|&pid| is_running(pid));
            self.spawned.extend(Pid::from_raw(pid as i32));
        }
        let Some(speaker) = speaker else { return Ok(None) };
        match &event {
            TraceEvent::Round(attempt, members) if *attempt > self.attempt => {
                (self.attempt, self.leader, self.members) = (*attempt, speaker, members.clone());
                (self.ranks, self.is_stepping) = (Vec::new(), false);
            }
            TraceEvent::Round(..) => return Ok(None),
            _ if speaker != self.leader => return Ok(None),
            TraceEvent::Spawned(node, pid) => self.ranks.extend(Pid::from_raw(*pid as i32).map(|pid| (*node, pid))),
            TraceEvent::Started(step) => self.step = *step,
            TraceEvent::Stepped(step) => (self.step, self.is_stepping) = (*step, true),
            TraceEvent::Saved(step, digest) => self.digests.push((*step, digest.clone())),
            TraceEvent::Fault => self.is_stepping = false,
            TraceEvent::LeftOut(index) => self.left_out.push(*index),
            TraceEvent::Snapshotting => {}
        }
        Ok(Some(event))
    }

    /// Kills a supervisor, if it is there.
    pub fn kill(&mut self, index: usize) -> Result<()> {
        if let Some(mut child) = self.supervisors.remove(&index) {
            child.kill().and_then(|()| child.wait())?;
            self.is_stepping &= !self.members.contains(&index);
        }
        Ok(())
    }

    /// Cuts these supervisors off from the others, and freezes their ranks as if no packet came. None heals it.
    pub fn part(&mut self, side: &[usize]) -> Result<()> {
        for (index, child) in &mut self.supervisors {
            let others = Vec::from_iter((0..self.size).filter(|other| side.contains(other) != side.contains(index)));
            child.stdin.as_mut().context("the input is piped")?.write_all(protocol::line(&others).as_bytes())?;
        }
        let mut far = self.ranks.iter().filter(|(node, _)| side.contains(node));
        Ok(far.try_for_each(|&(_, pid)| kill_process(pid, Signal::STOP))?)
    }

    pub fn signal(&self, index: usize, signal: Signal) -> Result<()> {
        Ok(kill_process(Pid::from_child(&self.supervisors[&index]), signal)?)
    }

    /// Waits for every supervisor to end with this exit code, and returns when the last of all ranks was gone.
    pub fn ends_with(&mut self, code: u8) -> Result<Instant> {
        while !self.supervisors.is_empty() {
            let heard = self.heard.1.recv()?;
            let ended = self.supervisors.iter_mut().find(|(_, child)| child.id() == heard.0 && heard.2.is_none());
            if let Some((&index, child)) = ended
                && child.wait()?.code() == Some(code.into())
            {
                self.supervisors.remove(&index);
            }
            self.take(heard)?;
        }
        self.is_stepping = false;
        self.left_out.clear();
        self.outlive(self.spawned.clone())
    }

    /// Returns when these ranks were gone.
    pub fn outlive(&self, ranks: Vec<Pid>) -> Result<Instant> {
        let since = Instant::now();
        while ranks.iter().any(|&rank| is_running(rank)) {
            ensure!(since.elapsed() < ORPHANED, "a rank has outlived its supervisor");
            std::thread::sleep(Duration::from_millis(2));
        }
        Ok(Instant::now())
    }

    fn complaint(&mut self, index: usize) -> anyhow::Error {
        let code = self.supervisors.get_mut(&index).and_then(|child| child.wait().ok()?.code());
        let log = std::fs::read_to_string(&self.log).unwrap_or_default();
        let cause =
            log.rsplit_once("error: ").map_or(log.lines().last().unwrap_or_default(), |(_, cause)| cause).trim();
        match code == Some(BAD_INPUT.into()) {
            true => bad_input!("{cause}"),
            false => anyhow!("the drill's job ended unasked: {cause}"),
        }
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        (0..self.size).for_each(|index| drop(self.kill(index)));
    }
}

/// An orphan that nobody has reaped yet has no program any more, and a number may have passed to another program.
pub fn is_running(pid: Pid) -> bool {
    let program = |process: &str| std::fs::read_link(format!("/proc/{process}/exe")).ok();
    program(&pid.as_raw_nonzero().to_string()).is_some_and(|theirs| Some(theirs) == program("self"))
}
