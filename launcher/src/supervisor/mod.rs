//! `lockstep train`. Each process that a user or a scheduler starts is a supervisor, with ranks as its children. One of
//! them, the leader, holds the run and takes every decision. The others, the followers, carry them out.

mod budget;
mod display;
mod election;
mod follower;
mod health;
mod leader;
mod listener;
mod memory;
mod network;
mod nodes;
mod outcome;
mod output;
mod probation;
mod prometheus;
mod recorder;
mod roles;
mod roster;
mod round;
mod signals;
mod situation;
mod snapshots;
mod watchdog;
mod workers;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lockstep_collective::Secret;
use lockstep_run::config::{Config, RecoveryConfig};
use lockstep_run::sweep::Member;
use lockstep_trainer::hardware::Hardware;
use lockstep_trainer::plan::Request;
use lockstep_trainer::snapshot::{Cache, SnapshotId};

use crate::check::WITHOUT_CUDA;
use crate::cli::Train;
use crate::console::Console;
use crate::drill::Trace;
use crate::exit::require;
use crate::placement::{Launcher, Placement};
use crate::protocol::{Hello, NodeId};
use outcome::{MissingGpus, Outcome};
use roles::Supervisor;
use signals::Signals;

/// A follower leaves the leader this long to report bad input that both have found.
const LEADERS_TURN: Duration = Duration::from_secs(3);
/// Slurm and mpirun do not replace a process, so only a network that heals is worth waiting for.
const REJOIN_UNREPLACED_SECONDS: u64 = 60;
/// A job that begins waits this long for all its nodes, and then makes do with `recovery.min_nodes`.
const START_WAIT: Duration = Duration::from_secs(20);

/// What a supervisor knows of itself.
#[derive(Clone)]
struct NodeInfo {
    placement: Placement,
    hardware: Hardware,
    ranks: usize,
    /// The most that the whole job can have.
    most_ranks: usize,
    recovery: RecoveryConfig,
    memory: usize,
    cache: Cache,
    /// The cache's port and secret.
    cache_at: (u16, String),
    /// The last step that its ranks have finished.
    reached: Arc<Mutex<SnapshotId>>,
}

pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, Into::into)
}

pub fn train(arguments: &Train, trace: bool, swept: Option<Member>, console: &Console) -> Result<u8> {
    let trace = if trace { Trace::for_drill()? } else { Trace::default() };
    let placement = Placement::of_this_process()?;
    // Where the machine that submitted a sweep cannot reach its store, nothing else lists the run.
    let swept = swept.filter(|_| placement.index == 0).zip(arguments.run.rsplit_once('/'));
    let request = || {
        swept.into_iter().try_for_each(|(member, (sweep, _))| member.record(sweep))?;
        arguments.request()
    };
    supervise(request, arguments.recipe.ranks(), placement, trace, console)
}

/// Runs this process's part of a job, and returns its exit code.
pub fn supervise(
    request: impl FnOnce() -> lockstep_run::Result<Request>,
    ranks: Option<usize>,
    placement: Placement,
    trace: Trace,
    console: &Console,
) -> Result<u8> {
    let signals = Signals::catch(placement.shares_log())?;
    let mut outcome = Outcome::new(&placement);
    let ended = health::answer().and_then(|()| {
        let refuse = |error: lockstep_run::Error| {
            std::thread::sleep(if placement.shares_log() { LEADERS_TURN } else { Duration::ZERO });
            anyhow::Error::from(error)
        };
        let request = request().map_err(refuse)?;
        let config = request.config.resolve().map_err(refuse)?;
        check_gpus(&placement, &config)?;
        let hardware = Hardware::choose(&config).map_err(refuse)?;
        let ranks = ranks.unwrap_or(placement.default_ranks(hardware));
        let info = NodeInfo::new(placement.clone(), hardware, ranks, &config)?;
        let (plan, rendezvous_store) = if placement.index == 0 {
            let plan = request.plan(Some(hardware), info.least_ranks())?;
            let rendezvous_store = plan.rendezvous_store();
            (Some(plan), rendezvous_store)
        } else {
            (None, request.rendezvous_store(hardware, info.least_ranks()).map_err(refuse)?)
        };
        Supervisor::new(info, &request, rendezvous_store, &signals, trace, console, &mut outcome).run(plan)
    });
    outcome.record(&ended);
    ended
}

/// Without this, a node whose driver has failed would train on its CPUs, or put two ranks on one GPU.
fn check_gpus(placement: &Placement, config: &Config) -> Result<()> {
    if !config.may_use_gpu() {
        return Ok(());
    }
    let Some(expected) = placement.promised_gpus else {
        if !cfg!(feature = "cuda") && placement.allocated_gpus.is_some() && placement.index == 0 {
            tracing::warn!("{WITHOUT_CUDA}");
        }
        return Ok(());
    };
    require!(cfg!(feature = "cuda"), "{WITHOUT_CUDA}");
    let visible = Hardware::best().gpus;
    ensure!(visible >= expected, MissingGpus { node: placement.node.clone(), visible, expected });
    Ok(())
}

impl NodeInfo {
    fn new(placement: Placement, hardware: Hardware, ranks: usize, config: &Config) -> Result<NodeInfo> {
        let (recovery, most_ranks) = (config.recovery, config.batch.micro_batches());
        let (listener, _) = listener::bind(&placement, 0).context("cannot open a port for snapshots")?;
        let cache_at = (listener.local_addr()?.port(), Secret::generate());
        let cache = Cache::serve(listener, &cache_at.1, Duration::from_secs(recovery.silence_seconds))?;
        Ok(NodeInfo {
            placement,
            hardware,
            ranks,
            most_ranks,
            recovery,
            memory: memory::available(),
            cache,
            cache_at,
            reached: Arc::default(),
        })
    }

    fn hello(&self) -> Hello {
        Hello {
            version: env!("CARGO_PKG_VERSION").into(),
            id: NodeId { index: self.placement.index, name: self.placement.node.clone() },
            ranks: self.ranks,
            has_gpus: self.hardware.gpus > 0,
            memory: self.memory,
            cache: self.cache_at.clone(),
        }
    }

    /// The whole job's ranks, if the others have one each. The leader checks the real total once they have met.
    fn least_ranks(&self) -> usize {
        self.ranks + self.placement.count - 1
    }

    /// The fewest supervisors with which the job goes on.
    fn fewest(&self) -> usize {
        let Placement { count, per_node, .. } = self.placement;
        count.min(per_node * self.recovery.fewest_of(count.div_ceil(per_node)))
    }

    /// A shorter `recovery.join_seconds` fails a job that lacks nodes at its start, unless it has said how few will do.
    fn start_wait(&self) -> Duration {
        if self.recovery.min_nodes > 0 { START_WAIT.min(self.join_timeout(false) / 2) } else { START_WAIT }
    }

    /// Logs a follower's line, unless the leader's are in the same place.
    fn say(&self, line: &str) {
        if !self.placement.shares_log() {
            tracing::info!("{line}");
        }
    }

    fn silence(&self) -> Duration {
        Duration::from_secs(self.recovery.silence_seconds)
    }

    /// How long to wait for the job's other supervisors.
    fn join_timeout(&self, has_joined: bool) -> Duration {
        let is_final = has_joined && matches!(self.placement.launcher, Launcher::Slurm | Launcher::Mpirun);
        Duration::from_secs(self.recovery.join_seconds.min(if is_final { REJOIN_UNREPLACED_SECONDS } else { u64::MAX }))
    }
}
