//! The supervisor that holds the run: it gathers the others, and restarts all ranks together after a fault or whenever
//! the job's nodes change.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use lockstep_run::Error;
use lockstep_run::attempt::State;
use lockstep_run::writer::Opening;
use lockstep_trainer::job::{Fault, Job};
use lockstep_trainer::snapshot::Found;

use super::budget::RestartBudget;
use super::display::Display;
use super::nodes::{NodeEvent, NodeGroup, RecorderFailed};
use super::outcome::Outcome;
use super::recorder::{Entry, Recorder};
use super::roster::Roster;
use super::round::{Failure, Round, RoundEnd};
use super::situation::{Action, Situation};
use super::snapshots::{Rows, cover};
use crate::console::{Console, UNSHOWN};
use crate::drill::Trace;
use crate::exit::{DONE, INTERRUPTED};
use crate::placement::Launcher;
use crate::protocol::NodeId;

pub struct Leader<'a> {
    job: Job,
    group: &'a mut NodeGroup,
    recorder: Recorder,
    trace: Trace,
    console: &'a Console,
    outcome: &'a mut Outcome,
    budget: RestartBudget,
    /// The last step whose metrics were stored when this attempt began, and those that came with the job's snapshot.
    recorded: u64,
    rows: Rows,
    /// Whether the caches may hold a later step than the store.
    may_be_ahead: bool,
    /// When the job made its last checkpoint, or began. `None` if only an earlier leader knew.
    saved_at: Option<Instant>,
    /// The supervisors of the last ranks that this leader started.
    members: Vec<NodeId>,
    /// Those of the last ranks that took a step.
    proven: Vec<NodeId>,
    /// The cause of the last restart, if that was a fault.
    setback: Option<String>,
}

enum Rescue {
    NotNeeded,
    Saved(Option<u64>),
    Failed(Fault),
}

enum Gathered {
    Enough,
    /// By a signal, with this step saved on the way out.
    Stopped(Option<u64>),
}

impl<'a> Leader<'a> {
    pub fn new(
        mut job: Job,
        Opening { attempt, recorded, .. }: Opening,
        group: &'a mut NodeGroup,
        recorder: Recorder,
        trace: Trace,
        console: &'a Console,
        outcome: &'a mut Outcome,
    ) -> Self {
        job.attempt = attempt;
        Leader {
            budget: RestartBudget::new(job.config.recovery.max_restarts),
            job,
            group,
            recorder,
            trace,
            console,
            outcome,
            recorded,
            rows: Rows::new(),
            may_be_ahead: true,
            saved_at: None,
            members: Vec::new(),
            proven: Vec::new(),
            setback: None,
        }
    }

    /// Returns the exit code, once the job's end is in the store.
    pub fn lead(mut self) -> Result<u8> {
        let reached = self.train();
        close(&self.job, self.recorder, reached)
    }

    /// Returns the step that was reached and saved, or `None` if the job was stopped as it started.
    fn train(&mut self) -> Result<Option<u64>> {
        loop {
            if let Gathered::Stopped(saved) = self.gather()? {
                return Ok(saved);
            }
            let roster = self.group.roster();
            let RoundEnd { reached, interruption, failure, .. } = self.round(&roster, self.job.last_step)?;
            let is_pod = self.group.info.placement.is_replaced();
            let is_done = self.group.stopping && !self.may_be_ahead;
            let (state, cause) = match (failure, interruption) {
                (None, _) if reached >= Some(self.job.last_step) || is_done => return Ok(reached),
                // A rank was signalled.
                (None, None) => return Ok(reached),
                (None, Some(cause)) => (State::Stopped, cause),
                // Slurm's SIGTERM can reach a rank before the rank is ready for one.
                (Some(_), _) if is_done && reached.is_none() => return Ok(None),
                // A pod that is evicted must not take the others along, whatever else goes wrong.
                (Some(Failure { fault, .. }), _)
                    if self.group.stopping && !fault.lasting && (reached.is_none() || is_pod) =>
                {
                    (State::Stopped, fault.message)
                }
                (Some(failure), _) => (State::Failed, self.get_over(failure, &roster)?),
            };
            self.setback = (state == State::Failed).then(|| cause.clone());
            self.reopen(state, cause)?;
        }
    }

    /// Returns the cause if the ranks are to restart.
    fn get_over(&mut self, Failure { fault, node }: Failure, roster: &Roster) -> Result<String> {
        let mut is_rid_of_it = false;
        if let Some(node) = &node {
            self.outcome.blame(node.name.clone());
            let slowdown = roster.slowdown_without(node, 1.0, self.job.config.batch.micro_batches());
            is_rid_of_it = self.group.probation.blame(node, slowdown, Instant::now())
                && self.group.leave_out(node, "keeps failing", self.trace);
        } else if !self.proven.is_empty() {
            // They may have other kernels, or be out of reach of some ranks.
            for newcomer in roster.ids().iter().filter(|id| !self.proven.contains(id)) {
                is_rid_of_it |= self.group.leave_out(newcomer, "has joined ranks that could not start", self.trace);
            }
        }
        if is_rid_of_it {
            self.budget.refill();
        }
        let fault = Fault { lasting: fault.lasting && !is_rid_of_it, ..fault };
        let spent = if self.group.stopping { Err(fault.clone()) } else { self.budget.spend(&fault) };
        match spent {
            Ok(number) => self.announce_restart(&fault, number),
            Err(last) => {
                if self.may_be_ahead && !last.lasting {
                    self.reopen(State::Failed, fault.message)?;
                    self.rescue()?;
                }
                return Err(last.into());
            }
        }
        Ok(fault.message)
    }

    fn announce_restart(&self, fault: &Fault, number: usize) {
        tracing::warn!("{fault}");
        tracing::info!("restarting all ranks ({number} of {})", self.job.config.recovery.max_restarts);
        let is_excused = std::env::var_os("OMPI_MCA_orte_allowed_exit_without_sync").is_some();
        if self.job.over_mpi && self.group.info.placement.launcher == Launcher::Mpirun && !is_excused {
            tracing::warn!(
                "the old ranks could not finalise MPI, so mpirun will exit 1 even if the run finishes; \
                 `--mca orte_allowed_exit_without_sync 1` prevents that"
            );
        }
    }

    /// Waits until enough supervisors are there, and finds the snapshot to resume from.
    fn gather(&mut self) -> Result<Gathered> {
        let began = Instant::now();
        // `None` until it has had to wait.
        let mut yielding = None;
        let mut has_waited_for_shares = false;
        loop {
            let situation = self.situation();
            match situation.next_action() {
                Action::Stop => {
                    return match self.rescue()? {
                        Rescue::NotNeeded => Ok(Gathered::Stopped(None)),
                        Rescue::Saved(step) => Ok(Gathered::Stopped(step)),
                        Rescue::Failed(fault) => Err(fault.into()),
                    };
                }
                Action::Rescue => {
                    if !matches!(self.rescue()?, Rescue::NotNeeded) {
                        self.reopen(State::Stopped, "its snapshot was to be saved, as nodes were lost".into())?;
                        yielding = None;
                    }
                }
                Action::Start => {
                    self.group.release();
                    let lacks_shares = self.find_snapshot()?;
                    // Their holders may only be slow to find this leader.
                    if lacks_shares && situation.missing > 0 && !std::mem::replace(&mut has_waited_for_shares, true) {
                        self.group.wait_for(situation.present + situation.missing, self.group.info.silence());
                    } else if self.situation().next_action() == Action::Start {
                        if lacks_shares {
                            tracing::warn!("the nodes that are left lack a part of the snapshot");
                        }
                        self.set_yields(&mut yielding, false);
                        return Ok(Gathered::Enough);
                    }
                }
                Action::Wait { yields } => {
                    self.group.release();
                    self.wait(situation, began, yielding.is_none())?;
                    self.set_yields(&mut yielding, yields);
                }
            }
        }
    }

    fn situation(&self) -> Situation {
        let missing = self.group.missing().len();
        Situation {
            stopping: self.group.stopping,
            may_be_ahead: self.may_be_ahead,
            has_leaving: self.group.leaving().next().is_some(),
            awaits_more: self.group.awaits_more(),
            present: self.group.info.placement.count - missing,
            missing,
            // A run that has nothing left to do needs no other node.
            fewest: if self.job.stored_step() < self.job.last_step { self.group.info.fewest() } else { 1 },
        }
    }

    fn set_yields(&self, yielding: &mut Option<bool>, yields: bool) {
        if yielding.replace(yields).unwrap_or(false) != yields {
            self.recorder.record(Entry::Yields(yields));
        }
    }

    /// Waits a moment for the missing supervisors. Fails if that has gone on for too long since `began`.
    fn wait(&mut self, situation: Situation, began: Instant, is_news: bool) -> Result<()> {
        let listed = Vec::from_iter(self.group.missing().iter().map(usize::to_string)).join(", ");
        let has_run = self.group.has_run;
        match (is_news, has_run) {
            (true, false) => tracing::info!("waiting for the job's other {} processes", situation.missing),
            (true, true) => tracing::info!("waiting for number {listed} of the job's processes to return"),
            (false, _) => {}
        }
        let patience = self.group.info.join_timeout(has_run);
        if began.elapsed() > patience && (situation.present < situation.fewest || !has_run) {
            let earlier = self.setback.as_ref().map_or(String::new(), |cause| format!("{cause}\n"));
            let limit = format!("{} s (`recovery.join_seconds`)", patience.as_secs());
            let cure = if has_run { "" } else { "; every node must see the same --run" };
            bail!("{earlier}number {listed} of the job's processes did not join within {limit}{cure}");
        }
        self.group.next().map(drop)
    }

    /// Gives the job the snapshot that the caches hold, unless the store is further. Returns whether they hold only a
    /// part of one.
    fn find_snapshot(&mut self) -> Result<bool> {
        (self.job.snapshot, self.rows) = (None, Rows::new());
        match self.group.survey(&self.job.recipe())? {
            Found::Whole(snapshot, rows) => {
                let step = snapshot.id.step;
                if (self.job.stored_step()..self.job.last_step).contains(&step) && cover(&rows, self.recorded, step) {
                    (self.job.snapshot, self.rows) = (Some(*snapshot), rows);
                }
                Ok(false)
            }
            Found::Part(step) => Ok(step > self.job.stored_step()),
            Found::Nothing => Ok(false),
        }
    }

    /// Has the nodes that are there write the snapshot to the store, if that is behind.
    fn rescue(&mut self) -> Result<Rescue> {
        if !std::mem::take(&mut self.may_be_ahead) {
            return Ok(Rescue::NotNeeded);
        }
        self.find_snapshot()?;
        let step = self.job.snapshot.as_ref().map(|snapshot| snapshot.id.step);
        let Some(step) = step.filter(|&step| step > self.job.stored_step()) else { return Ok(Rescue::NotNeeded) };
        tracing::info!("saving step {step} from memory");
        let RoundEnd { reached, failure, .. } = self.round(&self.group.roster(), step)?;
        self.may_be_ahead = false;
        let Some(Failure { fault, .. }) = failure else { return Ok(Rescue::Saved(reached)) };
        tracing::warn!("the snapshot could not be saved: {fault}");
        Ok(Rescue::Failed(fault))
    }

    fn round(&mut self, roster: &Roster, last_step: u64) -> Result<RoundEnd> {
        let job = self.job_for(roster, last_step)?;
        let rows = std::mem::take(&mut self.rows);
        let display = Display::new(self.console, &job);
        let end =
            Round::start(&job, roster, rows, self.group, &self.recorder, display, self.trace).watch(self.outcome)?;
        self.may_be_ahead = end.is_ahead;
        self.saved_at = end.saved_at.or(self.saved_at);
        if end.has_stepped {
            self.proven = roster.ids();
        }
        self.group.probation.credit(end.useful);
        // Ranks that take snapshots, but die whenever they save, must not go on for ever.
        let is_overdue = job.config.checkpoint.interval().is_some_and(|interval| self.unsaved_for() > 2 * interval);
        if end.saved_at.is_some() || (end.took_snapshot && !is_overdue) {
            self.budget.refill();
        }
        Ok(end)
    }

    /// Spreads the job over the roster, and logs what is new about that.
    fn job_for(&mut self, roster: &Roster, last_step: u64) -> Result<Job> {
        let placement = &self.group.info.placement;
        let (members, is_whole) = (roster.ids(), roster.ids().len() == placement.count);
        let before = std::mem::replace(&mut self.members, members.clone());
        if self.job.snapshot.is_none() {
            self.saved_at = Some(Instant::now());
        }
        self.job.unsaved_for = self.unsaved_for();
        let job = &mut self.job;
        job.nodes = roster.machines();
        job.config.check_ranks(job.ranks())?;
        let is_first = !self.group.has_run && last_step == job.last_step;
        job.preflight = is_first && placement.launcher != Launcher::Nobody;
        // A process of an MPI job can be initialised only once, so restarted ranks join without it.
        job.over_mpi =
            cfg!(feature = "mpi") && placement.has_mpi && is_first && is_whole && job.ranks() == placement.count;

        let mut job = job.clone();
        job.last_step = last_step;
        let is_new = before != members;
        if before.is_empty() {
            tracing::info!("{job}");
        }
        if is_new && (self.group.has_run || !is_whole) {
            let (nodes, all) = (roster.names().len(), placement.count.div_ceil(placement.per_node));
            tracing::info!("going on with {nodes} of {all} nodes: {}", roster.names().join(", "));
        }
        if let Some((node, bytes)) = roster.lacks_room(&job).filter(|_| job.config.recovery.snapshots) {
            job.config.recovery.snapshots = false;
            if is_new {
                tracing::warn!(
                    "{} has too little memory for snapshots, which take {} MiB for each rank, so a fault costs the \
                     steps since the last checkpoint",
                    node.name,
                    bytes >> 20
                );
            }
        }
        Ok(job)
    }

    fn unsaved_for(&self) -> Duration {
        self.saved_at.map_or(Duration::MAX, |time| time.elapsed())
    }

    /// Waits until all that the last ranks left is in the store, however long the store is away.
    fn reopen(&mut self, state: State, cause: String) -> Result<()> {
        self.recorder.record(Entry::Restart(state, cause));
        loop {
            if let NodeEvent::Reopened(Opening { attempt, checkpoints, recorded }) = self.group.next()? {
                (self.job.attempt, self.job.checkpoints, self.recorded) = (attempt, checkpoints, recorded);
                return Ok(());
            }
        }
    }
}

fn close(job: &Job, recorder: Recorder, reached: Result<Option<u64>>) -> Result<u8> {
    let (state, cause) = match &reached {
        Ok(Some(step)) if *step >= job.config.steps => (State::Finished, None),
        Ok(_) => (State::Stopped, None),
        Err(error) => (State::Failed, Some(format!("{error:#}"))),
    };
    match &cause {
        Some(cause) => tracing::error!(target: UNSHOWN, "{cause}"),
        None if state == State::Finished => tracing::info!(target: UNSHOWN, "the job has finished"),
        None => tracing::info!(target: UNSHOWN, "the job has stopped"),
    }
    let reached = match (reached, recorder.close(state, cause)) {
        // Whatever has gone wrong here, the job goes on elsewhere.
        (_, Err(deposed @ Error::Deposed)) => return Err(deposed.into()),
        (Err(first), closed) if closed.is_ok() || !first.is::<RecorderFailed>() => return Err(first),
        (reached, closed) => closed.map(|()| reached)??,
    };
    match reached {
        Some(step) if state == State::Finished => tracing::info!("finished at step {step}"),
        Some(step) if step >= job.last_step => tracing::info!("stopped at step {step}; drop --stop-at to go on"),
        Some(step) => tracing::info!("stopped at step {step}; the same command goes on"),
        None => tracing::info!("stopped before the first step"),
    }
    Ok(if reached >= Some(job.last_step) { DONE } else { INTERRUPTED })
}
