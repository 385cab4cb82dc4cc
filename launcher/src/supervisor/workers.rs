//! The rank processes of one supervisor.

use std::io::{BufRead, BufReader, PipeReader, Read};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use lockstep_trainer::job::{Job, RankInfo};
use lockstep_trainer::snapshot::SnapshotId;
use signal_hook::consts::SIGKILL;

use super::{NodeInfo, cores, network};
use crate::protocol::{Assignment, Directive, Inbox, Loss, Message, Order, Outbox, RankEvent, Report, silent_for};

/// A process that is stuck in a driver ignores even SIGKILL.
const KILL_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_LINE_BYTES: u64 = 4096;

/// One supervisor's ranks. Dropping it kills them, and they also die with the thread that started them.
pub struct WorkerGroup {
    info: NodeInfo,
    report: Arc<dyn Fn(Report) + Send + Sync>,
    ranks: Vec<(Process, Outbox)>,
}

#[derive(Clone)]
struct Process(Arc<Mutex<Child>>);

impl WorkerGroup {
    pub fn new(info: NodeInfo, report: impl Fn(Report) + Send + Sync + 'static) -> WorkerGroup {
        WorkerGroup { info, report: Arc::new(report), ranks: Vec::new() }
    }

    pub fn execute(&mut self, directive: &Directive) {
        match directive {
            Directive::Ranks(order) => self.ranks.iter().for_each(|(_, outbox)| outbox.send(order)),
            Directive::Start(job, assignment) => {
                self.halt();
                for own in 0..self.info.ranks {
                    let report = self.report.clone();
                    let (attempt, rank) = (job.attempt, assignment.first_rank + own);
                    let tell = move |event| report(Report::Rank { attempt, rank, event });
                    if let Err(error) = self.start(job, assignment, own, tell.clone()) {
                        tell(RankEvent::Ended(Some(format!("could not be started: {error}"))));
                    }
                }
            }
            Directive::Keep(keep) => self.info.cache.keep(keep.clone()),
            Directive::Survey => {
                let reached = *self.info.reached.lock().expect("nothing panics while it holds the lock");
                (self.report)(Report::Holds(self.info.cache.inventory(), reached));
            }
            Directive::Stopping => {}
            Directive::Halt | Directive::Taken | Directive::End(..) => self.halt(),
        }
    }

    fn halt(&mut self) {
        self.ranks.iter().for_each(|(process, _)| drop(process.0.lock().map(|mut child| child.kill())));
        let deadline = Instant::now() + KILL_TIMEOUT;
        for (process, _) in self.ranks.drain(..) {
            process.wait(deadline);
        }
    }

    fn start(
        &mut self,
        job: &Job,
        assignment: &Assignment,
        own: usize,
        tell: impl Fn(RankEvent) + Clone + Send + 'static,
    ) -> std::io::Result<()> {
        let NodeInfo { ref placement, hardware, ranks, .. } = self.info;
        let (rank, local_rank) = (assignment.first_rank + own, placement.local_index.unwrap_or(0) * ranks + own);
        let (socket, theirs) = UnixStream::pair()?;
        let (output, printed) = std::io::pipe()?;
        let inbox = Inbox::new(socket.try_clone()?);
        let silence = self.info.silence();
        socket.set_read_timeout(Some(silence))?;

        // Unlike the program's path, this stays the same program if that file is replaced.
        let program = if cfg!(target_os = "linux") { "/proc/self/exe".into() } else { std::env::current_exe()? };
        let mut command = Command::new(program);
        command.arg0("lockstep").args(["rank", &rank.to_string()]).stdin(OwnedFd::from(theirs));
        // In a group of its own a rank misses the terminal's Ctrl-C, which could reach it before it is ready for one.
        command.stdout(printed.try_clone()?).stderr(printed).process_group(0);
        if job.nodes.len() > 1 {
            command.envs(network::logging_variables(|name| std::env::var(name).ok()));
        }
        let defaults = self.environment(job, assignment, rank).into_iter();
        let child = command.envs(defaults.filter(|(name, _)| std::env::var_os(name).is_none())).spawn()?;
        tell(RankEvent::Spawned(child.id()));

        let process = Process(Arc::new(child.into()));
        let outbox = Outbox::new(socket);
        let Assignment { address, caches, .. } = assignment.clone();
        let (node, tells_steps) = (placement.node.clone(), own == 0 && placement.count > 1);
        let rank_info = RankInfo { rank, local_rank, hardware, node, address, caches, tells_steps };
        outbox.send(&Order::Train(Box::new(job.clone()), rank_info));
        self.ranks.push((process.clone(), outbox));
        let tell_line = tell.clone();
        let output = std::thread::spawn(move || read_lines(output, |line| tell_line(RankEvent::Printed(line))));
        let (attempt, reached) = (job.attempt, self.info.reached.clone());
        std::thread::spawn(move || {
            let loss = inbox.drain(|message| match message {
                Message::Reached(step) => {
                    *reached.lock().expect("nothing panics while it holds the lock") = SnapshotId { attempt, step }
                }
                message => tell(RankEvent::Message(message)),
            });
            let status = (loss == Loss::Closed).then(|| process.wait(Instant::now() + silence)).flatten();
            if status.is_some() {
                // Its last lines go before the report of its end.
                output.join().ok();
            }
            tell(RankEvent::Ended(failure(status, silence)));
        });
        Ok(())
    }

    /// Defaults, which the user's own variables override.
    fn environment(&self, job: &Job, assignment: &Assignment, rank: usize) -> Vec<(&'static str, String)> {
        let NodeInfo { ref placement, hardware, ranks, .. } = self.info;
        let threads =
            placement.allocated_cpus.map_or(cores() / assignment.ranks_on_node, |cpus| cpus.min(cores()) / ranks);
        let mut variables = vec![("RAYON_NUM_THREADS", threads.max(1).to_string())];
        if job.nodes.len() == 1 {
            variables.push(("NCCL_SOCKET_IFNAME", "lo".into()));
        }
        if (1..ranks).contains(&hardware.gpus) {
            // NCCL refuses two ranks on one GPU unless they seem to be on different hosts.
            variables.push(("NCCL_HOSTID", format!("lockstep-rank-{rank}")));
        }
        variables
    }
}

impl Drop for WorkerGroup {
    fn drop(&mut self) {
        self.halt();
    }
}

impl Process {
    fn wait(&self, deadline: Instant) -> Option<ExitStatus> {
        loop {
            let status = self.0.lock().ok()?.try_wait().ok()?;
            if status.is_some() || Instant::now() > deadline {
                return status;
            }
            std::thread::sleep(Duration::from_millis(2));
        }
    }
}

fn failure(status: Option<ExitStatus>, silence: Duration) -> Option<String> {
    let Some(status) = status else { return Some(silent_for(silence)) };
    let hint = if status.signal() == Some(SIGKILL) { ", which is what a lack of memory does" } else { "" };
    (!status.success()).then(|| format!("ended with {status}{hint}"))
}

fn read_lines(output: PipeReader, each: impl Fn(String)) {
    let mut output = BufReader::new(output);
    let mut line = Vec::new();
    while output.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line).is_ok_and(|bytes| bytes > 0) {
        each(String::from_utf8_lossy(&std::mem::take(&mut line)).trim_end().into());
    }
}
