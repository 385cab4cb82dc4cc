//! The faults of a drill: how each is caused, and how its cost is measured.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use lockstep_dataset::Random;
use lockstep_run::checkpoint::CheckpointKind;
use lockstep_store::Store;
use rustix::process::{Signal, kill_process};

use super::cluster::{Cluster, is_running};
use super::trace::TraceEvent;
use crate::exit::INTERRUPTED;

/// A fault in a real job seldom comes before the first snapshot, but a large model's may be long in coming.
const WAIT_FOR_SNAPSHOT: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    RankKilled,
    RankFrozen,
    SupervisorKilled,
    StopSignal,
    CheckpointTruncated,
    DuringSnapshot,
    TwoAtOnce,
    NodeLost,
    LeaderLost,
    NodeReturns,
    NetworkParted,
}

pub struct Cost {
    pub what: String,
    pub detected: Duration,
    /// Until the next step was done.
    pub recovered: Duration,
    pub steps_lost: u64,
    /// The nodes that took that step, and its number.
    pub nodes: usize,
    pub step: u64,
}

/// Causes faults in a job whose nodes all take steps.
pub struct Injector {
    pub cluster: Cluster,
    /// The run's.
    store: Store,
    random: Random,
    /// When the job had got over the last one.
    last_fault: Instant,
    /// The step of the newest sound checkpoint that has been seen, behind which no restart may go.
    stored: u64,
    /// The steps of the checkpoints that it has truncated.
    truncated: Vec<u64>,
}

impl Fault {
    /// The kinds that a job can meet.
    pub fn all(nodes: usize, takes_snapshots: bool) -> Vec<Fault> {
        use Fault::*;
        let mut kinds = vec![RankKilled, RankFrozen, SupervisorKilled, StopSignal, CheckpointTruncated, TwoAtOnce];
        if takes_snapshots {
            kinds.push(DuringSnapshot);
        }
        if nodes > 1 {
            kinds.extend([NodeLost, LeaderLost, NodeReturns, NetworkParted]);
        }
        kinds
    }
}

impl Injector {
    pub fn new(cluster: Cluster, store: Store, random: Random) -> Injector {
        Injector { cluster, store, random, last_fault: Instant::now(), stored: 0, truncated: Vec::new() }
    }

    pub fn inject(&mut self, fault: Fault) -> Result<Cost> {
        self.note_checkpoint()?;
        self.prepare(fault)?;
        let began = Instant::now();
        let (what, detected) = self.cause(fault)?;

        // A job that was stopped or is growing goes on for a step, and two faults may restart it twice.
        let (mut detected, mut reached, mut resumed) = (detected, self.cluster.step, None);
        let recovered = loop {
            match self.cluster.until(Some)? {
                (time, TraceEvent::Stepped(_)) if resumed.is_some() => break time,
                (_, TraceEvent::Stepped(step)) => reached = step,
                (time, TraceEvent::Fault | TraceEvent::Round(..)) => {
                    (detected, resumed) = (detected.or(Some(time)), None)
                }
                (_, TraceEvent::Started(step)) => resumed = Some(step),
                _ => {}
            }
        };
        let resumed = resumed.unwrap_or(0);
        let stored = self.stored;
        ensure!(
            resumed >= stored,
            "after \"{what}\" the job went back to step {resumed}, and lost the checkpoint of {stored}"
        );
        if fault == Fault::NetworkParted {
            self.cluster.part(&[])?;
        }
        self.last_fault = recovered;
        Ok(Cost {
            what,
            detected: detected.unwrap_or(recovered).saturating_duration_since(began),
            recovered: recovered.saturating_duration_since(began),
            steps_lost: reached.saturating_sub(resumed),
            nodes: self.cluster.members.len(),
            step: self.cluster.step,
        })
    }

    /// Brings about what the fault needs, and waits for its moment.
    fn prepare(&mut self, fault: Fault) -> Result<()> {
        match fault {
            Fault::NodeReturns => drop(self.inject(Fault::NodeLost)?),
            // This leaves a checkpoint that is a few steps older than the one to be damaged.
            Fault::CheckpointTruncated => {
                self.stop()?;
                self.cluster.restore()?;
            }
            _ => {}
        }
        self.cluster.catch_up()?;
        let is_during = fault == Fault::DuringSnapshot;
        let is_settled = || !is_during && self.last_fault.elapsed() > WAIT_FOR_SNAPSHOT;
        self.cluster.until(|event| (matches!(event, TraceEvent::Snapshotting) || is_settled()).then_some(()))?;
        if is_during {
            return Ok(());
        }
        // Anywhere within the next two steps or so.
        let mut next_step = || self.cluster.until(|event| matches!(event, TraceEvent::Stepped(_)).then_some(()));
        let ((earlier, ()), (later, ())) = (next_step()?, next_step()?);
        std::thread::sleep((later - earlier).mul_f32(2.0 * self.random.uniform()));
        if fault == Fault::CheckpointTruncated {
            self.stop()?;
        }
        self.cluster.catch_up()
    }

    /// Returns what it has done, and when that was noticed, unless the job is yet to tell.
    fn cause(&mut self, fault: Fault) -> Result<(String, Option<Instant>)> {
        let (leader, size) = (self.cluster.leader, self.cluster.size);
        let what = match fault {
            Fault::RankKilled => format!("rank {} killed", self.signal_a_rank(Signal::KILL)?),
            Fault::RankFrozen => format!("rank {} frozen", self.signal_a_rank(Signal::STOP)?),
            Fault::SupervisorKilled => return Ok(("supervisor killed".into(), Some(self.replace_a_supervisor()?))),
            Fault::StopSignal => {
                let stopped = self.stop()?;
                self.cluster.replace_lost()?;
                return Ok(("stop signal".into(), Some(stopped)));
            }
            Fault::CheckpointTruncated => {
                self.truncate_newest_checkpoint()?;
                self.cluster.replace_lost()?;
                "checkpoint truncated".into()
            }
            Fault::DuringSnapshot => self.kill_anything().map(|()| "kill during a snapshot".into())?,
            Fault::TwoAtOnce => {
                self.kill_anything()?;
                // The second comes with the first, or while the job gets over it.
                if self.below(2) == 0 {
                    self.cluster.until(|event| matches!(event, TraceEvent::Spawned(..)).then_some(()))?;
                }
                self.kill_anything().map(|()| "two kills at once".into())?
            }
            Fault::NodeLost => {
                let node = (leader + 1 + self.below(size - 1)) % size;
                self.cluster.kill(node).map(|()| format!("node {node} lost"))?
            }
            Fault::LeaderLost => self.cluster.kill(leader).map(|()| "leader lost".into())?,
            Fault::NodeReturns => self.cluster.replace_lost().map(|()| "node returns".into())?,
            Fault::NetworkParted => {
                // One side or the other always has half of the nodes.
                let (first, count) = (self.below(size), 1 + self.below(size - 1));
                self.cluster.part(&Vec::from_iter((first..first + count).map(|node| node % size)))?;
                format!("network parted {count} to {}", size - count)
            }
        };
        Ok((what, None))
    }

    pub fn below(&mut self, count: usize) -> usize {
        self.random.below(count as u64) as usize
    }

    /// Returns its number. One that has ended already is left alone.
    fn signal_a_rank(&mut self, signal: Signal) -> Result<usize> {
        self.cluster.ranks.sort_by_key(|&(node, _)| node);
        let rank = self.below(self.cluster.ranks.len());
        let (_, pid) = self.cluster.ranks[rank];
        if is_running(pid) {
            kill_process(pid, signal).ok();
        }
        Ok(rank)
    }

    /// Returns when its ranks were gone.
    fn replace_a_supervisor(&mut self) -> Result<Instant> {
        let node = self.below(self.cluster.size);
        self.cluster.kill(node)?;
        let ranks = self.cluster.ranks.iter().filter(|(own, _)| *own == node).map(|&(_, pid)| pid);
        let gone = self.cluster.outlive(ranks.collect())?;
        self.cluster.replace_lost().map(|()| gone)
    }

    fn kill_anything(&mut self) -> Result<()> {
        if self.below(2) == 0 {
            self.signal_a_rank(Signal::KILL).map(drop)
        } else {
            self.replace_a_supervisor().map(drop)
        }
    }

    /// Signals one supervisor, and returns when the last of the job's processes was gone.
    pub fn stop(&mut self) -> Result<Instant> {
        let node = self.below(self.cluster.size);
        self.cluster.signal(node, Signal::TERM)?;
        let ended = self.cluster.ends_with(INTERRUPTED)?;
        self.note_checkpoint().map(|()| ended)
    }

    fn note_checkpoint(&mut self) -> Result<()> {
        let steps = CheckpointKind::Recent.committed(&self.store)?;
        self.stored = steps.into_iter().rfind(|step| !self.truncated.contains(step)).unwrap_or(0);
        Ok(())
    }

    fn truncate_newest_checkpoint(&mut self) -> Result<()> {
        let step = CheckpointKind::Recent.committed(&self.store)?.pop().context("nothing was saved")?;
        let files = CheckpointKind::Recent.files(&self.store)?;
        let file = files[&step].last().context("nothing was saved")?;
        self.store.put(&file.key, self.store.get_range(&file.key, 0..file.size / 2)?.unwrap_or_default())?;
        self.truncated.push(step);
        self.note_checkpoint()
    }
}
