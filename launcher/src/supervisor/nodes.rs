//! The job's supervisors as the leader sees them, and all that it hears.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Shutdown, TcpStream};
use std::sync::mpsc::{Receiver, Sender};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use lockstep_run::writer::Opening;
use lockstep_trainer::job::Job;
use lockstep_trainer::snapshot::{Found, Inventory, SnapshotId};

use super::NodeInfo;
use super::probation::Probation;
use super::roster::{Member, Roster};
use super::signals::Signal;
use super::workers::WorkerGroup;
use crate::drill::{Trace, TraceEvent};
use crate::exit::{INTERRUPTED, require};
use crate::protocol::{Directive, HEARTBEAT, Hello, Inbox, Loss, NodeId, Outbox, RankEvent, Report};

/// A connection that is closed with lines still unread may lose the last that were sent, so followers hang up first.
const HANGUP_TIMEOUT: Duration = Duration::from_secs(5);

/// What the leader's other threads tell its main one.
pub enum Notice {
    Arrived(Box<Arrival>),
    Report(usize, Report),
    Lost(usize, Loss),
    Signal(Signal),
    Reopened(Opening),
    RecorderFailed,
}

/// The recorder has stopped. Closing it gives the cause.
#[derive(Debug, thiserror::Error)]
#[error("the run cannot be written")]
pub struct RecorderFailed;

/// A follower that has just connected.
pub struct Arrival {
    pub hello: Hello,
    pub inbox: Inbox<TcpStream>,
    pub connection: Connection,
}

/// The leader's end of a connection. Its heartbeat begins at once, however busy the leader is.
pub struct Connection {
    outbox: Outbox,
    stream: TcpStream,
    /// The follower's address, and the leader's as the follower reaches it.
    from: IpAddr,
    to: IpAddr,
}

/// What is left of a notice once the node group has dealt with it.
pub enum NodeEvent {
    Nothing,
    Rank(usize, RankEvent),
    Lost(NodeId, Loss),
    Reopened(Opening),
}

struct Node {
    hello: Hello,
    /// `None` for the leader itself.
    connection: Option<Connection>,
    /// It has been signalled, and will be replaced.
    leaving: bool,
    /// It has come to a running job that it does not fit, and is given no work.
    is_unfit: bool,
    /// Whether the last survey has gone to it, and its answer.
    is_asked: bool,
    holds: Option<Inventory>,
}

/// The leader's own workers, and its connections to the followers. Dropping it hangs up on them.
pub struct NodeGroup {
    pub info: NodeInfo,
    pub probation: Probation,
    workers: WorkerGroup,
    nodes: BTreeMap<usize, Node>,
    notify: Sender<Notice>,
    notices: Receiver<Notice>,
    on_loss: Box<dyn Fn()>,
    attempt: u64,
    /// Until then, it is worth waiting for this many supervisors.
    awaited: (Instant, usize),
    /// Whether the job has started ranks, under this leader or another.
    pub has_run: bool,
    /// The last step that any node has finished, as of the last survey.
    pub reached: SnapshotId,
    /// Whether a signal ends the leader's own part in the job.
    pub stopping: bool,
}

impl Connection {
    pub fn new(stream: TcpStream) -> io::Result<Connection> {
        let [from, to] = [stream.peer_addr()?, stream.local_addr()?].map(|end| end.ip().to_canonical());
        Ok(Connection { outbox: Outbox::new(stream.try_clone()?), stream, from, to })
    }
}

impl Node {
    fn new(hello: Hello, connection: Option<Connection>) -> Node {
        Node { hello, connection, leaving: false, is_unfit: false, is_asked: false, holds: None }
    }

    /// `own` are the leader's workers.
    fn direct(&self, directive: &Directive, own: &mut WorkerGroup) {
        match &self.connection {
            Some(connection) => connection.outbox.send(directive),
            None => own.execute(directive),
        }
    }

    fn stays(&self) -> bool {
        !self.leaving && !self.is_unfit
    }
}

impl NodeGroup {
    pub fn new(info: NodeInfo, notify: Sender<Notice>, notices: Receiver<Notice>, on_loss: Box<dyn Fn()>) -> NodeGroup {
        let (own, index) = (notify.clone(), info.placement.index);
        NodeGroup {
            probation: Probation::default(),
            workers: WorkerGroup::new(info.clone(), move |report| drop(own.send(Notice::Report(index, report)))),
            nodes: BTreeMap::from([(index, Node::new(info.hello(), None))]),
            info,
            notify,
            notices,
            on_loss,
            attempt: 0,
            awaited: (Instant::now(), 0),
            has_run: false,
            reached: SnapshotId::default(),
            stopping: false,
        }
    }

    /// The next event, after a short wait at most.
    pub fn next(&mut self) -> Result<NodeEvent> {
        let Ok(notice) = self.notices.recv_timeout(HEARTBEAT / 5) else { return Ok(NodeEvent::Nothing) };
        match notice {
            Notice::Arrived(arrival) => self.admit(*arrival)?,
            Notice::Report(_, Report::Rank { attempt, rank, event }) if attempt == self.attempt => {
                return Ok(NodeEvent::Rank(rank, event));
            }
            Notice::Report(_, Report::Rank { .. }) => {}
            Notice::Report(index, Report::Holds(inventory, reached)) => {
                self.reached = self.reached.max(reached);
                self.nodes.entry(index).and_modify(|node| node.holds = Some(inventory));
            }
            Notice::Report(index, Report::Signalled) if self.info.placement.is_replaced() => {
                self.nodes.entry(index).and_modify(|node| node.leaving = true);
            }
            Notice::Report(_, Report::Signalled) | Notice::Signal(Signal::Stop) => {
                self.stopping = true;
                if !self.info.placement.is_replaced() {
                    self.direct(&Directive::Stopping);
                }
            }
            Notice::Lost(index, loss) => return Ok(self.lose(index, loss)),
            Notice::Reopened(opening) => return Ok(NodeEvent::Reopened(opening)),
            Notice::Signal(Signal::GiveUp(reason)) => return Err(anyhow!(reason)),
            Notice::RecorderFailed => return Err(RecorderFailed.into()),
        }
        Ok(NodeEvent::Nothing)
    }

    fn admit(&mut self, Arrival { hello, inbox, connection }: Arrival) -> Result<()> {
        let index = hello.id.index;
        if index >= self.info.placement.count || self.nodes.contains_key(&index) {
            connection.outbox.send(&Directive::Taken);
            return Ok(());
        }
        self.nodes.insert(index, Node::new(hello.clone(), Some(connection)));
        let notify = self.notify.clone();
        std::thread::spawn(move || {
            let loss = inbox.drain(|report| drop(notify.send(Notice::Report(index, report))));
            notify.send(Notice::Lost(index, loss)).ok();
        });
        match self.check_fit(&hello) {
            Err(error) if self.has_run => {
                tracing::warn!("{error}, so the job goes on without {}", hello.id.name);
                self.nodes.entry(index).and_modify(|node| node.is_unfit = true);
                Ok(())
            }
            fit => fit,
        }
    }

    fn check_fit(&self, hello: &Hello) -> Result<()> {
        let own = self.info.hello();
        let describe = |Hello { id, version, has_gpus, .. }: &Hello| {
            format!("{} runs lockstep {version} {} GPUs", id.name, if *has_gpus { "with" } else { "without" })
        };
        let is_alike = (&hello.version, hello.has_gpus) == (&own.version, own.has_gpus);
        require!(is_alike, "{}, but {}; all nodes must be alike", describe(hello), describe(&own));
        // Before the first start, the job's own check says more.
        let (ranks, most) = (self.staying().map(|node| node.hello.ranks).sum::<usize>(), self.info.most_ranks);
        require!(ranks <= most || !self.has_run, "a batch of {most} micro-batches cannot be split over {ranks} ranks");
        Ok(())
    }

    fn lose(&mut self, index: usize, loss: Loss) -> NodeEvent {
        // The silence was its replacement's time too.
        let waited = if loss == Loss::Silent { self.info.silence() } else { Duration::ZERO };
        let patience = Duration::from_secs(self.info.recovery.replace_seconds).saturating_sub(waited);
        self.wait_for(self.nodes.len(), patience);
        (self.on_loss)();
        let Some(Node { hello, connection: Some(connection), .. }) = self.nodes.remove(&index) else {
            return NodeEvent::Nothing;
        };
        connection.stream.shutdown(Shutdown::Both).ok();
        NodeEvent::Lost(hello.id, loss)
    }

    /// For up to `patience`, no ranks are to start with fewer supervisors than `count`.
    pub fn wait_for(&mut self, count: usize, patience: Duration) {
        let (until, awaited) = self.awaited;
        let now = Instant::now();
        self.awaited = (until.max(now + patience), if now < until { awaited.max(count) } else { count });
    }

    /// Whether a supervisor is missing that is still worth waiting for.
    pub fn awaits_more(&self) -> bool {
        Instant::now() < self.awaited.0 && self.staying().count() < self.awaited.1
    }

    fn staying(&self) -> impl Iterator<Item = &Node> {
        self.nodes.values().filter(|node| node.stays())
    }

    /// The numbers of the supervisors that are not there, are about to go, or do not fit.
    pub fn missing(&self) -> Vec<usize> {
        (0..self.info.placement.count).filter(|index| self.nodes.get(index).is_none_or(|node| !node.stays())).collect()
    }

    /// The signalled followers.
    pub fn leaving(&self) -> impl Iterator<Item = &NodeId> {
        self.nodes.values().filter(|node| node.leaving).map(|node| &node.hello.id)
    }

    /// Lets the signalled followers go.
    pub fn release(&self) {
        let leaving = self.nodes.values().filter(|node| node.leaving).filter_map(|node| node.connection.as_ref());
        leaving.for_each(|connection| connection.outbox.send(&Directive::End(INTERRUPTED, None)));
    }

    /// Puts a node on probation, unless the job needs it, and says whether it has. `why` ends a sentence about it.
    pub fn leave_out(&mut self, node: &NodeId, why: &str, trace: Trace) -> bool {
        let now = Instant::now();
        let is_other = |other: &&Node| other.hello.id != *node && !self.probation.leaves_out(&other.hello.id, now);
        if self.staying().filter(is_other).count() < self.info.fewest() {
            return false;
        }
        let minutes = self.probation.ban(node, now).as_secs() / 60;
        tracing::warn!("{} {why}, and the job is faster without it; it is left out for {minutes} min", node.name);
        trace.tell(TraceEvent::LeftOut(node.index));
        true
    }

    /// The supervisors that should run ranks now. Those on probation do only if the job would else have too few.
    pub fn roster(&self) -> Roster {
        let now = Instant::now();
        let (doubtful, mut chosen): (Vec<_>, Vec<_>) =
            self.staying().partition(|node| self.probation.leaves_out(&node.hello.id, now));
        chosen.extend(doubtful.into_iter().take(self.info.fewest().saturating_sub(chosen.len())));
        chosen.sort_by_key(|node| node.hello.id.index);
        Roster::new(self.members(chosen), self.info.placement.per_node)
    }

    /// Followers on the leader's machine may have come over loopback, where ranks on other machines cannot follow.
    fn members<'a>(&self, nodes: impl IntoIterator<Item = &'a Node>) -> Vec<Member> {
        let outward =
            self.nodes.values().filter_map(|node| Some(node.connection.as_ref()?.to)).find(|ip| !ip.is_loopback());
        let own = outward.unwrap_or(Ipv4Addr::LOCALHOST.into());
        let member = |node: &Node| {
            let remote = node
                .connection
                .as_ref()
                .filter(|connection| !connection.from.is_loopback() && connection.from != connection.to);
            Member { hello: node.hello.clone(), address: remote.map_or(own, |connection| connection.from) }
        };
        nodes.into_iter().map(member).collect()
    }

    /// Asks all supervisors what their caches hold, and waits until each has answered or is lost.
    pub fn survey(&mut self, recipe: &str) -> Result<Found> {
        self.nodes.values_mut().for_each(|node| (node.is_asked, node.holds) = (false, None));
        while self.nodes.values().any(|node| node.holds.is_none()) {
            for node in self.nodes.values_mut().filter(|node| !node.is_asked) {
                node.is_asked = true;
                node.direct(&Directive::Survey, &mut self.workers);
            }
            self.next()?;
        }
        let caches = self.members(self.nodes.values()).into_iter().map(|member| member.cache());
        let inventories = self.nodes.values().filter_map(|node| node.holds.as_ref());
        Ok(Found::among(&Vec::from_iter(caches.zip(inventories)), recipe))
    }

    pub fn start(&mut self, job: &Job, roster: &Roster) {
        (self.attempt, self.has_run) = (job.attempt, true);
        if !self.awaits_more() {
            self.awaited = (Instant::now(), 0);
        }
        for (index, assignment) in roster.assignments(job) {
            self.nodes[&index].direct(&Directive::Start(Box::new(job.clone()), assignment), &mut self.workers);
        }
    }

    pub fn direct(&mut self, directive: &Directive) {
        self.nodes
            .values()
            .filter_map(|node| node.connection.as_ref())
            .for_each(|connection| connection.outbox.send(directive));
        self.workers.execute(directive);
    }

    pub fn dismiss(mut self, code: u8, cause: Option<String>) {
        let deadline = Instant::now() + HANGUP_TIMEOUT;
        let end = Directive::End(code, cause);
        self.direct(&end);
        while self.nodes.len() > 1
            && let Ok(notice) = self.notices.recv_timeout(deadline.saturating_duration_since(Instant::now()))
        {
            match notice {
                Notice::Lost(index, _) => drop(self.nodes.remove(&index)),
                Notice::Arrived(arrival) => arrival.connection.outbox.send(&end),
                _ => {}
            }
        }
    }
}

impl Drop for NodeGroup {
    fn drop(&mut self) {
        for connection in self.nodes.values().filter_map(|node| node.connection.as_ref()) {
            connection.stream.shutdown(Shutdown::Both).ok();
        }
    }
}
