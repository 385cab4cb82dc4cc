//! A supervisor's life: it leads or follows, and looks for the job again whenever it has lost its place.

use std::sync::mpsc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use lockstep_run::Error;
use lockstep_run::rendezvous::{Rendezvous, RendezvousStore};
use lockstep_run::wandb::Uploader;
use lockstep_trainer::job::Fault;
use lockstep_trainer::plan::{Plan, Request};

use super::NodeInfo;
use super::election::{self, History, Role, Vacancy};
use super::follower::{self, Disconnect};
use super::leader::Leader;
use super::listener::Listener;
use super::nodes::{NodeGroup, Notice};
use super::outcome::Outcome;
use super::prometheus::{self, Gauges};
use super::recorder::Recorder;
use super::signals::Signals;
use crate::console::Console;
use crate::drill::Trace;
use crate::exit::{self, BAD_INPUT, DONE, INTERRUPTED, require};
use crate::placement::Placement;
use crate::protocol::Loss;

const AFTER_REFUSAL: Duration = Duration::from_millis(500);
/// Once one pod has succeeded, Kubernetes deletes those that still run. The leader's, with the log, is to be that one.
const LEADERS_EXIT: Duration = Duration::from_secs(3);

pub struct Supervisor<'a> {
    info: NodeInfo,
    request: &'a Request,
    rendezvous_store: RendezvousStore,
    signals: &'a Signals,
    trace: Trace,
    console: &'a Console,
    outcome: &'a mut Outcome,
    history: History,
    /// Since when the leader has said that another process has this one's number.
    taken_since: Option<Instant>,
    listener: Option<Listener>,
    gauges: Option<Gauges>,
}

fn is_deposed(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(Error::Deposed))
}

impl<'a> Supervisor<'a> {
    pub fn new(
        info: NodeInfo,
        request: &'a Request,
        rendezvous_store: RendezvousStore,
        signals: &'a Signals,
        trace: Trace,
        console: &'a Console,
        outcome: &'a mut Outcome,
    ) -> Self {
        Supervisor {
            info,
            request,
            rendezvous_store,
            signals,
            trace,
            console,
            outcome,
            history: History::default(),
            taken_since: None,
            listener: None,
            gauges: None,
        }
    }

    /// Returns the exit code. Number 0 has made its `plan` already.
    pub fn run(mut self, mut plan: Option<Plan<'a>>) -> Result<u8> {
        loop {
            let role = match self.info.placement.count {
                1 => Role::Leader(Vacancy::default()),
                _ => election::search(&self.info, self.rendezvous_store.clone(), &self.history)?,
            };
            self.history.lost = None;
            let plan = plan.take();
            let code = match role {
                Role::Over(code) => Some(code),
                Role::Follower(stream, leader) => {
                    self.outcome.set_leads(false);
                    let disconnect = follower::follow(stream, leader.index, &self.info, self.signals)?;
                    self.after(disconnect, leader)?
                }
                Role::Leader(vacancy) => match self.lead(plan, vacancy) {
                    Err(error) if is_deposed(&error) && !self.signals.forget() => None,
                    ended => Some(ended?),
                },
            };
            if let Some(code) = code {
                return Ok(code);
            }
        }
    }

    /// Returns the exit code, unless this supervisor is to look for a leader again.
    fn after(&mut self, disconnect: Disconnect, leader: Rendezvous) -> Result<Option<u8>> {
        let placement = &self.info.placement;
        let is_signalled = self.signals.forget();
        match disconnect {
            Disconnect::Taken if is_signalled => return Ok(Some(INTERRUPTED)),
            Disconnect::Taken => {
                // Its own dead connection would have timed out by then. A pod's forerunner is sure to go in the end.
                let may_be_own = self.taken_since.get_or_insert_with(Instant::now).elapsed() <= self.info.silence() * 2;
                let cure = "give each process its own RANK, or choose another --run";
                let index = placement.index;
                require!(
                    may_be_own || placement.is_replaced(),
                    "another process is number {index} of this job; {cure}"
                );
                std::thread::sleep(AFTER_REFUSAL);
                return Ok(None);
            }
            Disconnect::End(INTERRUPTED, _) if placement.is_replaced() && !is_signalled => {
                self.info.say("the leader was stopped, and the job goes on");
            }
            Disconnect::End(code, Some(message)) if !placement.shares_log() => {
                return Err(Fault { bad_input: code == BAD_INPUT, ..Fault::passing(message) }.into());
            }
            Disconnect::End(code, _) => {
                if code == DONE && placement.is_replaced() {
                    std::thread::sleep(LEADERS_EXIT);
                }
                return Ok(Some(code));
            }
            Disconnect::Lost { loss, is_stopping } => {
                ensure!(!is_signalled && !is_stopping, "lost the leader before it had saved the last steps");
                let how = if loss == Loss::Closed { "hung up" } else { "gone silent" };
                self.info.say(&format!("the leader has {how}; looking for it, or for another"));
                self.history.lost = Some((leader.public_key, loss));
            }
        }
        (self.history.has_joined, self.taken_since) = (true, None);
        Ok(None)
    }

    fn lead(&mut self, plan: Option<Plan>, vacancy: Vacancy) -> Result<u8> {
        let info = self.info.clone();
        let is_successor = self.history.has_joined;
        let going_on = vacancy.data_versions.map(|versions| self.request.going_on(versions)).transpose()?;
        let plan = match plan.filter(|_| going_on.is_none()) {
            Some(plan) => plan,
            None => going_on.as_ref().unwrap_or(self.request).plan(Some(info.hardware), info.least_ranks())?,
        };
        let scraped = match self.gauges.is_none().then(|| prometheus::listen(plan.config())).transpose() {
            // The last leader may have the port still, which is no reason to end the job.
            Err(error) if is_successor => {
                tracing::warn!("{error}");
                None
            }
            listening => listening?.flatten(),
        };
        let (notify, notices) = mpsc::channel();
        match &self.listener {
            Some(listener) => listener.forward_to(notify.clone()),
            None if info.placement.count == 1 => {}
            None => self.listener = Some(Listener::open(&info, self.rendezvous_store.clone(), notify.clone())?),
        }
        let rendezvous = self.listener.as_ref().map(|listener| listener.rendezvous.clone());
        let listen = || {
            let on_signal = notify.clone();
            self.signals
                .listen(info.recovery.grace_seconds, move |signal| drop(on_signal.send(Notice::Signal(signal))));
        };
        // A signal ends a first leader's wait for the run at once. A successor does not wait, and must close its attempt.
        if vacancy.after.is_some() {
            listen();
        }
        let (job, writer) = plan.begin(rendezvous, vacancy.after)?;
        let opening = writer.opening(job.checkpoints.clone())?;

        self.outcome.set_leads(true);
        listen();
        let run = writer.run().clone();
        if let Some(listener) = scraped {
            self.gauges = Some(Gauges::serve(listener, &run.url(), job.config.steps, writer.restarts())?);
        }
        let recorder = Recorder::start(writer, self.gauges.clone(), self.console, notify.clone());
        if is_successor || info.placement.index > 0 {
            tracing::info!("number {}, on {}, leads the job from now on", info.placement.index, info.placement.node);
        }
        let uploader = Uploader::start(&run);
        let mut group = NodeGroup::new(info.clone(), notify, notices, recorder.on_loss());
        let Placement { count, per_node, .. } = info.placement;
        let expected = vacancy.nodes.saturating_sub(usize::from(is_successor)) * per_node;
        // Any but the job's first leader has waited already, and the others need only find it.
        let patience = if is_successor || info.placement.index > 0 { info.silence() / 2 } else { info.start_wait() };
        group.has_run = is_successor;
        group.wait_for(if vacancy.nodes > 0 { expected.min(count) } else { count }, patience);

        let leader = Leader::new(job, opening, &mut group, recorder, self.trace, self.console, self.outcome);
        let ended = leader.lead();
        if ended.as_ref().is_err_and(is_deposed) {
            tracing::warn!("another of the job's processes has taken the lead");
            uploader.into_iter().for_each(Uploader::abandon);
            self.outcome.set_leads(false);
            (self.history.has_joined, self.history.terms) = (true, self.history.terms + 1);
            return ended;
        }
        // A scheduler may kill the rest as soon as one supervisor has left, so all is written before any does.
        self.outcome.record(&ended);
        uploader.into_iter().for_each(|uploader| uploader.finish(group.stopping));
        match &ended {
            Ok(code) => group.dismiss(*code, None),
            Err(error) => group.dismiss(exit::code(error), Some(format!("{error:#}"))),
        }
        ended
    }
}
