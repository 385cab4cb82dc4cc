//! One life of the job's ranks, from their start until they have all ended or one has failed.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::Result;
use lockstep_run::checkpoint::{PendingCheckpoints, RankFiles, ReplicaMismatch};
use lockstep_run::writer::Started;
use lockstep_trainer::job::{Activity, Event, Fault, Job};
use lockstep_trainer::snapshot::SnapshotId;

use super::display::Display;
use super::network::Network;
use super::nodes::{NodeEvent, NodeGroup};
use super::outcome::Outcome;
use super::output::Output;
use super::recorder::{Entry, Recorder, Stored};
use super::roster::Roster;
use super::snapshots::{Rows, Snapshots};
use super::watchdog::{Verdict, Watchdog};
use crate::drill::{Trace, TraceEvent};
use crate::protocol::{Directive, HEARTBEAT, Loss, Message, NodeId, Order, RankEvent, silent_for};

/// How long a rank's complaint about a peer waits for that peer's own failure, which is the one worth telling.
const WAIT_FOR_CAUSE: Duration = Duration::from_secs(2);
const WAIT_FOR_LINES: Duration = Duration::from_millis(500);
const BETWEEN_OUTCOMES: Duration = Duration::from_secs(30);
const BETWEEN_REVIEWS: Duration = Duration::from_millis(100);
/// A slow node is left out if steps would take at most this share of their time without it.
const WORTH_A_RESTART: f64 = 0.9;

pub struct Failure {
    pub fault: Fault,
    pub node: Option<NodeId>,
}

pub struct Round<'a> {
    job: &'a Job,
    roster: &'a Roster,
    group: &'a mut NodeGroup,
    recorder: &'a Recorder,
    display: Display,
    trace: Trace,
    output: Output,
    /// `None` unless NCCL joins several nodes.
    network: Option<Network>,
    watchdog: Watchdog,
    shares: PendingCheckpoints,
    snapshots: Snapshots,
    /// The metrics that came with the job's snapshot.
    rows: Rows,
    /// What the ranks that wait at the barrier have brought.
    offers: BTreeMap<usize, String>,
    running: usize,
    /// Ranks that have said why they fail, so that their end is no news.
    explained: Vec<usize>,
    /// The step of the newest checkpoint.
    saved: u64,
    first_step_at: Option<Instant>,
    reviewed: Instant,
    ending: RoundEnd,
}

#[derive(Default)]
pub struct RoundEnd {
    /// `None` if the ranks were not ready to step yet.
    pub reached: Option<u64>,
    /// When they made their last checkpoint.
    pub saved_at: Option<Instant>,
    pub has_stepped: bool,
    pub took_snapshot: bool,
    /// Whether the caches hold a later step than the store.
    pub is_ahead: bool,
    /// The time that went into steps which a restart keeps.
    pub useful: Duration,
    /// Why the leader has stopped them, if it has.
    pub interruption: Option<String>,
    pub failure: Option<Failure>,
}

impl<'a> Round<'a> {
    pub fn start(
        job: &'a Job,
        roster: &'a Roster,
        rows: Rows,
        group: &'a mut NodeGroup,
        recorder: &'a Recorder,
        display: Display,
        trace: Trace,
    ) -> Self {
        let ranks = roster.ranks();
        let mut snapshots = Snapshots::new(job, rows.clone(), group.info.placement.count > 1);
        trace.tell(TraceEvent::Round(job.attempt, roster.ids().iter().map(|id| id.index).collect()));
        group.direct(&Directive::Keep(snapshots.begin()));
        group.start(job, roster);
        Round {
            job,
            roster,
            group,
            recorder,
            display,
            trace,
            output: Output::new(ranks),
            network: (job.nodes.len() > 1 && job.hardware.gpus > 0).then(Network::default),
            watchdog: Watchdog::new((0..ranks).map(|rank| roster.node_of(rank).index).collect(), &job.config),
            shares: PendingCheckpoints::new(ranks),
            snapshots,
            rows,
            offers: BTreeMap::new(),
            running: ranks,
            explained: Vec::new(),
            saved: job.stored_step(),
            first_step_at: None,
            reviewed: Instant::now(),
            ending: RoundEnd::default(),
        }
    }

    /// Follows the ranks to their end. None is left on this machine afterwards.
    pub fn watch(mut self, outcome: &mut Outcome) -> Result<RoundEnd> {
        let failure = self.first_cause(outcome);
        if matches!(failure, Ok(Some(_))) {
            self.trace.tell(TraceEvent::Fault);
        }
        self.group.direct(&Directive::Halt);
        let is_ahead = self.snapshots.step().is_some_and(|step| step > self.saved);
        Ok(RoundEnd { failure: failure?, is_ahead, has_stepped: self.first_step_at.is_some(), ..self.ending })
    }

    fn first_cause(&mut self, outcome: &mut Outcome) -> Result<Option<Failure>> {
        let mut complaint: Option<(Instant, Failure)> = None;
        let mut clock = Instant::now();
        let mut until_refresh = Duration::ZERO;
        // Until a step is done, ranks that are to stop have nothing to save.
        while self.running > 0 && (self.first_step_at.is_some() || self.ending.interruption.is_none()) {
            let event = self.group.next()?;
            // Time in which this process was itself suspended does not count against the ranks.
            let passed = std::mem::replace(&mut clock, Instant::now()).elapsed().min(HEARTBEAT);
            until_refresh = until_refresh.checked_sub(passed).unwrap_or_else(|| {
                outcome.refresh();
                BETWEEN_OUTCOMES
            });
            let failure = self.take(event).or_else(|| self.judge(passed));
            self.settle_snapshot();
            if failure.is_none() {
                self.review();
            }
            if self.ending.saved_at.is_some() {
                outcome.advance();
            }
            match failure {
                Some(failure) if failure.fault.lasting => return self.show_last_lines().map(|()| Some(failure)),
                Some(failure) if !failure.fault.knock_on => return Ok(Some(failure)),
                Some(failure) => complaint = complaint.or(Some((clock, failure))),
                None => {}
            }
            if complaint.as_ref().is_some_and(|(since, _)| since.elapsed() > WAIT_FOR_CAUSE) {
                break;
            }
        }
        Ok(complaint.map(|(_, failure)| failure))
    }

    /// Has the ranks save and stop after a signal, or if other nodes than theirs should run the job.
    fn review(&mut self) {
        let is_due = self.group.stopping || self.reviewed.elapsed() >= BETWEEN_REVIEWS;
        if self.job.only_saves() || !is_due || self.ending.interruption.is_some() {
            return;
        }
        self.reviewed = Instant::now();
        let (now, next) = (self.roster.ids(), self.group.roster().ids());
        let names = |ids: &[NodeId], others: &[NodeId]| {
            let only_here = ids.iter().filter(|id| others.binary_search(id).is_err());
            Vec::from_iter(only_here.map(|id| &*id.name)).join(", ")
        };
        let cause = if self.group.stopping {
            self.display.show_stop();
            "stopped by a signal".into()
        } else if let Some(node) = self.group.leaving().find(|node| now.contains(node)) {
            self.display.show_stop();
            format!("{} was stopped, and is being replaced", node.name)
        } else if now == next {
            return self.group.release();
        } else {
            let cause = match names(&next, &now) {
                joined if joined.is_empty() => format!("{} is left out", names(&now, &next)),
                joined => format!("{joined} has joined"),
            };
            tracing::info!("{cause}, so the ranks save and restart after this step");
            cause
        };
        self.ending.interruption = Some(cause);
        self.group.direct(&Directive::Ranks(Order::Stop));
    }

    fn settle_snapshot(&mut self) {
        let Stored { metrics, checkpoint } = self.recorder.stored();
        let before = self.snapshots.step();
        let Some((keep, interval)) = self.snapshots.settle(metrics, checkpoint) else { return };
        self.group.direct(&Directive::Keep(keep));
        self.group.direct(&Directive::Ranks(Order::Snapshot(interval)));
        if self.snapshots.step() > before {
            self.ending.took_snapshot = true;
            self.secure();
        }
    }

    /// The steps so far will outlast a fault.
    fn secure(&mut self) {
        self.ending.useful = self.first_step_at.map_or(Duration::ZERO, |time| time.elapsed());
    }

    /// What a rank printed travels apart from its report of a fault, and may be what explains that.
    fn show_last_lines(&mut self) -> Result<()> {
        let since = Instant::now();
        while self.running > 0 && since.elapsed() < WAIT_FOR_LINES {
            if let NodeEvent::Rank(rank, event @ (RankEvent::Printed(_) | RankEvent::Ended(_))) = self.group.next()? {
                self.hear(rank, event);
            }
        }
        Ok(())
    }

    fn take(&mut self, event: NodeEvent) -> Option<Failure> {
        match event {
            NodeEvent::Rank(rank, event) => self.hear(rank, event),
            NodeEvent::Lost(node, loss) => {
                let ranks = self.roster.ranks_of(&node);
                let whose = match (ranks.start, ranks.last()?) {
                    (first, last) if first == last => format!("rank {first}"),
                    (first, last) => format!("ranks {first} to {last}"),
                };
                let how = if loss == Loss::Closed { "is gone".into() } else { silent_for(self.group.info.silence()) };
                let fault = Fault::passing(format!("the supervisor of {whose} on {} {how}", node.name));
                Some(Failure { fault, node: Some(node) })
            }
            NodeEvent::Nothing | NodeEvent::Reopened(_) => None,
        }
    }

    fn hear(&mut self, rank: usize, event: RankEvent) -> Option<Failure> {
        match event {
            RankEvent::Spawned(pid) => {
                tracing::debug!("{} is process {pid}", self.name(rank));
                self.trace.tell(TraceEvent::Spawned(self.roster.node_of(rank).index, pid));
            }
            RankEvent::Printed(line) => {
                match self.output.take(rank, line.clone()) {
                    Some(shown) => tracing::warn!("rank {rank}: {shown}"),
                    None => tracing::debug!("rank {rank}: {line}"),
                }
                let node = &self.roster.node_of(rank).name;
                if let Some(warning) = self.network.as_mut().and_then(|network| network.read(node, &line)) {
                    tracing::warn!("{warning}");
                }
            }
            RankEvent::Message(Message::Heartbeat(heartbeat)) => self.watchdog.hear(rank, Some(heartbeat)),
            RankEvent::Message(Message::Reached(_)) => {}
            RankEvent::Message(Message::Barrier(offer)) => {
                self.offers.insert(rank, offer);
                if self.offers.len() == self.roster.ranks() {
                    let offers = std::mem::take(&mut self.offers).into_values().collect();
                    self.group.direct(&Directive::Ranks(Order::Release(offers)));
                }
            }
            RankEvent::Message(Message::Event(event)) => return self.record(rank, event),
            RankEvent::Ended(how) => {
                tracing::debug!("{} {}", self.name(rank), how.as_deref().unwrap_or("is done"));
                self.running -= 1;
                self.watchdog.hear(rank, None);
                return how.filter(|_| !self.explained.contains(&rank)).map(|how| self.blame(rank, &format!(" {how}")));
            }
        }
        None
    }

    fn record(&mut self, rank: usize, event: Event) -> Option<Failure> {
        self.display.show(&event);
        match event {
            Event::Measured(line) => tracing::info!("{}: {line}", self.name(rank)),
            Event::Started { step, skipped } => self.started(step, skipped),
            Event::Stepped { step, metrics } => {
                self.ending.reached = Some(step);
                self.first_step_at.get_or_insert_with(Instant::now);
                self.trace.tell(TraceEvent::Stepped(step));
                self.snapshots.stepped(step, &metrics, self.recorder.stored().metrics);
                self.recorder.record(Entry::Stepped(step, metrics));
            }
            Event::Saved(share) => return self.saved(rank, *share),
            Event::Snapshotting => self.trace.tell(TraceEvent::Snapshotting),
            Event::Copied(copied) => self.snapshots.copied(copied),
            Event::VideoSaved { .. } => {}
            Event::Diverged { from_step } => self.recorder.record(Entry::Diverged(from_step)),
            Event::Failed(fault) if fault.lasting => return Some(Failure { fault, node: None }),
            Event::Failed(fault) => {
                self.explained.push(rank);
                let Failure { fault: Fault { message, .. }, node } = self.blame(rank, &format!(": {fault}"));
                return Some(Failure { node: node.filter(|_| !fault.knock_on), fault: Fault { message, ..fault } });
            }
        }
        None
    }

    fn started(&mut self, step: u64, skipped: u64) {
        if let Some(network) = &self.network {
            tracing::info!("{}", network.summary());
        }
        self.ending.reached = Some(step);
        self.trace.tell(TraceEvent::Started(step));
        let loaded = self.job.snapshot.as_ref().filter(|snapshot| snapshot.id.step == step);
        let rows = self.rows.values().filter_map(|row| serde_json::from_str(row).ok());
        let snapshot = loaded.map(|snapshot| (snapshot.id.attempt, rows.collect()));
        if snapshot.is_none() {
            self.group.direct(&Directive::Keep(self.snapshots.forget(step)));
        }
        if self.job.config.recovery.snapshots {
            self.group.direct(&Directive::Ranks(Order::Snapshot(self.snapshots.first_interval())));
        }
        let (ranks, nodes) = (self.roster.ranks(), self.roster.names());
        let SnapshotId { attempt, step: furthest } = self.group.reached;
        let started = Started { step, skipped, ranks, nodes, snapshot, reached: (attempt, furthest) };
        self.recorder.record(Entry::Started(started));
    }

    fn saved(&mut self, rank: usize, share: RankFiles) -> Option<Failure> {
        match self.shares.add(rank, share) {
            Ok(checkpoints) if checkpoints.is_empty() => {}
            Ok(checkpoints) => {
                if let Some(recent) = checkpoints.iter().find(|checkpoint| !checkpoint.is_best()) {
                    (self.saved, self.ending.saved_at) = (recent.step(), Some(Instant::now()));
                    self.trace.tell(TraceEvent::Saved(recent.step(), recent.weights_digest.clone()));
                    self.secure();
                }
                self.recorder.record(Entry::Commit(checkpoints));
            }
            Err(mismatch) => {
                // The snapshots since the last checkpoint may be wrong too.
                self.group.direct(&Directive::Keep(self.snapshots.forget(u64::MAX)));
                return Some(self.diverged(mismatch));
            }
        }
        None
    }

    fn leave_out_if_faster(&mut self, node: &NodeId, ratio: f64) {
        let slowdown = self.roster.slowdown_without(node, ratio, self.job.config.batch.micro_batches());
        if slowdown <= WORTH_A_RESTART {
            self.group.leave_out(node, &format!("takes {ratio:.1} times as long as most"), self.trace);
        }
    }

    fn judge(&mut self, passed: Duration) -> Option<Failure> {
        let message = match self.watchdog.pass(passed)? {
            Verdict::Slow { rank, ratio } => {
                tracing::warn!("{} is slow: it takes {ratio:.1} times as long as most, and all wait", self.name(rank));
                return None;
            }
            Verdict::StaysSlow { rank, ratio } => {
                self.leave_out_if_faster(self.roster.node_of(rank), ratio);
                return None;
            }
            Verdict::Hang { rank: Some((rank, activity)), seconds, key } => {
                let what = format!(" has hung for {seconds} s (`{key}`) while {}", doing(activity));
                return Some(self.blame(rank, &what));
            }
            Verdict::AllComputing { seconds } => format!(
                "all ranks have hung for {seconds} s (`recovery.hang_seconds`) while computing; \
                 raise that if a micro-batch takes so long, and else on GPUs suspect the network"
            ),
            Verdict::Hang { rank: None, seconds, key } => {
                format!("all ranks have waited for one another for {seconds} s (`{key}`); suspect the network")
            }
        };
        Some(Failure { fault: Fault::passing(message), node: None })
    }

    fn diverged(&self, ReplicaMismatch { step, ranks }: ReplicaMismatch) -> Failure {
        let names: Vec<_> = ranks.iter().map(|&rank| self.name(rank)).collect();
        let message = format!("the weights of {} have diverged, so step {step} was not saved", names.join(" and "));
        Failure {
            fault: Fault::passing(message),
            node: (ranks.len() == 1).then(|| self.roster.node_of(ranks[0]).clone()),
        }
    }

    fn name(&self, rank: usize) -> String {
        format!("rank {rank} on {}", self.roster.node_of(rank).name)
    }

    fn blame(&self, rank: usize, what: &str) -> Failure {
        let message = format!("{}{what}{}", self.name(rank), self.output.last_lines(rank));
        Failure { fault: Fault::passing(message), node: Some(self.roster.node_of(rank).clone()) }
    }
}

fn doing(activity: Activity) -> &'static str {
    match activity {
        Activity::Starting => "starting",
        Activity::Reading => "reading the dataset",
        Activity::WarmingUp => "taking its first step",
        Activity::Computing => "computing",
        Activity::Waiting => "waiting",
        Activity::Evaluating => "evaluating",
        Activity::Saving => "saving",
    }
}
