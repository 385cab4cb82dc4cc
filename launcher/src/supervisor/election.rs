//! How a supervisor without a leader finds one, or becomes it.
//!
//! The run's store decides. Only the newest attempt may write, and of all who try to create the next, one succeeds. So
//! the times here only keep a leader that is well from being deposed: none of them is needed to keep a single writer.

use std::net::TcpStream;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use lockstep_run::attempt::{State, TERM};
use lockstep_run::rendezvous::{Newest, Rendezvous, RendezvousStore};
use lockstep_run::writer::HURRIED_HEARTBEAT;

use super::{NodeInfo, START_WAIT, listener};
use crate::drill::is_cut_off;
use crate::exit::{DONE, INTERRUPTED};
use crate::protocol::Loss;

const PAUSES: [Duration; 2] = [Duration::from_millis(50), Duration::from_secs(1)];
/// A leader that has just lost this node beats fast, so a short silence shows that it is gone.
const AFTER_LOSS: Duration = HURRIED_HEARTBEAT.saturating_mul(3);
/// Four of its usual heartbeats.
const WITHIN_JOB: Duration = Duration::from_secs(20);
/// Lower numbers stand first, so that few make a plan in vain.
const STAGGER: Duration = Duration::from_millis(100);

pub enum Role {
    Follower(TcpStream, Rendezvous),
    Leader(Vacancy),
    /// The job has ended without this supervisor, which is to leave with this exit code.
    Over(u8),
}

#[derive(Default)]
pub struct Vacancy {
    /// The attempt to follow. `None` for a job's first leader, which waits for whatever other job may live.
    pub after: Option<u64>,
    /// How many nodes that attempt had, or 0 unless it was of this job.
    pub nodes: usize,
    /// The versions of its datasets, if it is known to be of this very job.
    pub data_versions: Option<Vec<u32>>,
}

/// What a supervisor has been through.
#[derive(Default)]
pub struct History {
    /// Whether it has been part of the running job.
    pub has_joined: bool,
    /// The key of the leader that it has just lost, and how.
    pub lost: Option<(String, Loss)>,
    /// How often it has been deposed.
    pub terms: u32,
}

struct Search<'a> {
    info: &'a NodeInfo,
    history: &'a History,
    began: Instant,
}

pub fn search(info: &NodeInfo, mut rendezvous_store: RendezvousStore, history: &History) -> Result<Role> {
    let search = Search { info, history, began: Instant::now() };
    let placement = &info.placement;
    let mut obstacle = "it has not written its address to the run; every node must see the same --run".to_owned();
    loop {
        let newest = rendezvous_store.look_for(&placement.job)?;
        let waited = search.began.elapsed();
        if let Some(code) = search.end_of_job(&newest)? {
            return Ok(Role::Over(code));
        }
        if let Some(leader) = newest.leader.as_ref().filter(|_| newest.state == State::Running) {
            // A call to a machine that is gone takes long to fail.
            let is_still_silent = search.loss_of(&newest) == Some(Loss::Silent);
            if !is_still_silent && !is_cut_off(leader.index) {
                match listener::connect(info, &rendezvous_store, leader)? {
                    Ok(stream) => return Ok(Role::Follower(stream, leader.clone())),
                    Err(refusal) => obstacle = refusal,
                }
            }
            let is_duplicate = leader.index == placement.index && !history.has_joined && !placement.is_replaced();
            if let Some(error) = rendezvous_store.in_use().filter(|_| is_duplicate && newest.has_changed) {
                return Err(error.into());
            }
        }
        if let Some(vacancy) = search.vacancy(&newest) {
            return Ok(Role::Leader(vacancy));
        }
        // A job that goes on without this node is worth the longer wait.
        let patience = info.join_timeout(history.has_joined && newest.silent_for > WITHIN_JOB);
        if waited > patience {
            bail!("could not join the leader within {} s (`recovery.join_seconds`): {obstacle}", patience.as_secs());
        }
        std::thread::sleep((waited / 10).clamp(PAUSES[0], PAUSES[1]));
    }
}

impl Search<'_> {
    /// The job's exit code, if it is over.
    fn end_of_job(&self, newest: &Newest) -> Result<Option<u8>> {
        let (placement, has_joined) = (&self.info.placement, self.history.has_joined);
        // An earlier job may have had the same name, and this one's number 0 is yet to come.
        let is_late = placement.index > 0 && self.began.elapsed() > START_WAIT;
        match newest.state {
            _ if newest.leader.is_none() => Ok(None),
            State::Finished if placement.is_replaced() || has_joined || is_late => Ok(Some(DONE)),
            State::Stopped if has_joined && !placement.is_replaced() => Ok(Some(INTERRUPTED)),
            State::Failed if has_joined && !placement.is_replaced() => {
                bail!("the job has failed while this node was away; `lockstep status` has the cause")
            }
            _ => Ok(None),
        }
    }

    /// How this supervisor has lost that attempt's leader, if that has shown no life since.
    fn loss_of(&self, newest: &Newest) -> Option<Loss> {
        let ((key, loss), leader) = self.history.lost.as_ref().zip(newest.leader.as_ref())?;
        (*key == leader.public_key && !newest.has_changed).then_some(*loss)
    }

    /// Whether it is for this supervisor to lead, now that it cannot join a leader.
    fn vacancy(&self, newest: &Newest) -> Option<Vacancy> {
        let Search { info, history, began } = *self;
        let (placement, waited) = (&info.placement, began.elapsed());
        let is_first = placement.index == 0 && !history.has_joined;
        let term = match history.has_joined {
            true if self.loss_of(newest).is_some() => AFTER_LOSS,
            true => WITHIN_JOB,
            false => TERM,
        };
        let is_vacant = match (&newest.leader, newest.state) {
            (Some(leader), State::Running) => {
                // If the network is in many parts, each waits longer every time.
                let turn = AFTER_LOSS * 2_u32.pow(history.terms.min(16));
                newest.silent_for >= term || (history.has_joined && leader.yields && waited >= turn)
            }
            (Some(_), State::Dead) => true,
            // Its pod was evicted.
            (Some(_), State::Stopped) if placement.is_replaced() => true,
            _ if is_first => return Some(Vacancy::default()),
            // The rest is for a job whose number 0 does not come. An attempt that has just ended shows that it did.
            _ if history.has_joined || (newest.has_changed && newest.leader.is_some()) => false,
            (_, State::Running) => newest.silent_for >= TERM + START_WAIT,
            // An empty folder may be one that only this node sees.
            _ if newest.may_be_private => placement.is_replaced() || info.recovery.min_nodes > 0,
            _ => true,
        };
        // A new number 0 has a head start.
        let turn = match history.has_joined {
            _ if is_first => Duration::ZERO,
            true => Duration::from_secs(info.recovery.replace_seconds),
            false if info.fewest() < placement.count => START_WAIT,
            false => return None,
        };
        let is_turn = waited >= turn + STAGGER * placement.index.min(20) as u32;
        let nodes = if newest.leader.is_some() { newest.nodes } else { 0 };
        let own = newest.leader.as_ref().filter(|_| history.has_joined || placement.is_replaced());
        let data_versions = own.map(|leader| leader.data_versions.clone());
        (is_vacant && is_turn).then_some(Vacancy { after: Some(newest.attempt), nodes, data_versions })
    }
}
