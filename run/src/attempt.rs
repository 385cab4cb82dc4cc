//! One start of a run. Attempts are numbered, and only the highest may write.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use lockstep_store::Store;
use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::files::own_files;
use crate::program::Program;
use crate::{Metrics, Run, format, number};

const FOLDER: &str = "attempts";
/// An attempt that is silent for this long may be taken over.
pub const TERM: Duration = Duration::from_secs(60);

/// Whether an attempt is running, or how it ended.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    /// Its job is training.
    Running,
    /// Its last step is saved.
    Finished,
    /// By `--stop-at` or a signal, with every finished step saved.
    Stopped,
    /// It ended with an error.
    Failed,
    /// It ended without a word. This is never written, only inferred.
    Dead,
}

/// One start of a run, as its file in `attempts/` records it.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Attempt {
    pub(crate) state: State,
    pub(crate) cause: Option<String>,
    pub(crate) step: u64,
    pub(crate) ranks: usize,
    /// The nodes on which its ranks ran. Run format 1 does not have them.
    #[serde(default)]
    pub(crate) nodes: Vec<String>,
    pub(crate) process: Process,
    /// When this was written, in seconds since 1970.
    pub(crate) heartbeat: f64,
    /// The URL at which it wrote, which tells a copy of a live run from the run.
    pub(crate) run: String,
    /// Where the job's other supervisors find this one, if it has any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rendezvous: Option<Rendezvous>,
    /// The step after which it was to stop.
    pub(crate) last_step: u64,
    /// The step that its ranks began from, once they have.
    pub(crate) resumed_from: Option<u64>,
    /// Whether that was a snapshot's, and not a checkpoint's.
    #[serde(default)]
    pub(crate) from_snapshot: bool,
    /// The training loss at `step`.
    pub(crate) loss: Option<f64>,
    pub(crate) timing: Timing,
    /// What computed it.
    pub program: Program,
    /// The id of its run. Run format 1 does not have it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub run_id: Option<String>,
    /// How many of all the run's steps up to `step` were skipped.
    #[serde(default)]
    pub(crate) skipped: u64,
    #[serde(default)]
    pub(crate) has_saved: bool,
    /// Whether it has diverged, and has withdrawn every checkpoint.
    #[serde(default)]
    pub(crate) left_none_sound: bool,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Process {
    pub(crate) host: String,
    pub(crate) pid: u32,
    /// The boot and the namespace in which the pid means something. Absent without `/proc`.
    scope: Option<String>,
    /// The start time, which tells it from a later process with the same pid.
    started: Option<String>,
}

/// Where the supervisor that holds the run waits for the others.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Rendezvous {
    /// The job's name, which tells its processes from another's.
    pub job: String,
    /// The leader's addresses, to try in order.
    pub hosts: Vec<String>,
    /// The leader's TCP port.
    pub port: u16,
    /// The key by which the leader proves who it is.
    pub public_key: String,
    /// The leader's number among the job's supervisors.
    #[serde(default)]
    pub index: usize,
    /// Set while the leader has too few nodes, and those that it lacks would be enough by themselves.
    #[serde(default)]
    pub yields: bool,
    /// The version of each dataset, with which a successor must go on.
    #[serde(default)]
    pub data_versions: Vec<u32>,
}

/// Where an attempt's time went, in seconds by rank 0's clock.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Timing {
    pub(crate) began: f64,
    pub(crate) last_step_at: Option<f64>,
    /// These four fill the time from the start of the first step to the end of the last.
    pub(crate) training: f64,
    pub(crate) data: f64,
    pub(crate) saving: f64,
    pub(crate) evaluating: f64,
}

pub(crate) fn key(number: u64) -> String {
    format!("{FOLDER}/{number:06}.json")
}

/// The time in seconds since 1970.
pub fn now() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0.0, |time| time.as_secs_f64())
}

/// The highest attempt's number, or 0.
pub(crate) fn newest(store: &Store) -> Result<u64> {
    let number = |key: &str| key.strip_prefix(FOLDER)?.strip_prefix('/')?.strip_suffix(".json")?.parse().ok();
    Ok(own_files(store, FOLDER)?.iter().filter_map(|object| number(&object.key)).max().unwrap_or(0))
}

impl Run {
    /// All attempts, oldest first. One whose file is damaged is `None`.
    pub fn attempts(&self) -> Result<Vec<Option<Attempt>>> {
        self.attempts_from(1)
    }

    /// A job begins its next attempt before it ends this one, so one that has ended is the last only if none follows.
    fn attempts_from(&self, first: u64) -> Result<Vec<Option<Attempt>>> {
        let mut all = Vec::new();
        loop {
            let numbers = first + all.len() as u64..=newest(&self.store)?;
            if numbers.is_empty() {
                return Ok(all);
            }
            all.extend(numbers.map(|number| Attempt::read(&self.store, number)).collect::<Result<Vec<_>>>()?);
        }
    }

    pub(crate) fn last_attempt(&self) -> Result<Option<Attempt>> {
        Ok(self.attempts_from(newest(&self.store)?.max(1))?.pop().flatten())
    }

    /// The state of the newest attempt.
    pub fn state(&self) -> Result<State> {
        Ok(self.last_attempt()?.map_or(State::Dead, |attempt| attempt.state_now(&self.url())))
    }
}

impl Attempt {
    /// The first attempt of a job that is to write `run` up to `last_step`.
    pub fn new(run: String, ranks: usize, last_step: u64, program: Program) -> Attempt {
        Attempt {
            state: State::Running,
            cause: None,
            step: 0,
            ranks,
            nodes: Vec::new(),
            process: Process::current(),
            heartbeat: now(),
            run,
            rendezvous: None,
            last_step,
            resumed_from: None,
            from_snapshot: false,
            loss: None,
            timing: Timing::default(),
            program,
            run_id: None,
            skipped: 0,
            has_saved: false,
            left_none_sound: false,
        }
    }

    /// The same job's next attempt, which begins now.
    pub(crate) fn successor(&self) -> Attempt {
        let timing = Timing { began: now(), ..Timing::default() };
        let rendezvous = self.rendezvous.clone().map(|rendezvous| Rendezvous { yields: false, ..rendezvous });
        Attempt { heartbeat: now(), resumed_from: None, from_snapshot: false, timing, rendezvous, ..self.clone() }
    }

    /// Its state if it is the newest attempt of `run`: dead if it seems to run but shows no life.
    pub(crate) fn state_now(&self, run: &str) -> State {
        let alive = || self.is_alive(run).unwrap_or(now() - self.heartbeat < TERM.as_secs_f64());
        if self.state == State::Running && !alive() { State::Dead } else { self.state }
    }

    pub(crate) fn steps_taken(&self) -> u64 {
        self.resumed_from.map_or(0, |first| self.step.saturating_sub(first))
    }

    /// The mean time of a step, saving and evaluating included.
    pub(crate) fn seconds_a_step(&self) -> Option<f64> {
        (self.steps_taken() > 0).then_some(self.timing.stepping() / self.steps_taken() as f64)
    }

    pub(crate) fn had_checkpoint(&self) -> bool {
        let has_ended_well = matches!(self.state, State::Finished | State::Stopped);
        let shows_one = |from| from > 0 || (has_ended_well && self.step > 0);
        self.has_saved || (!self.from_snapshot && self.resumed_from.is_some_and(shows_one))
    }

    /// Whether both are of one job with several supervisors.
    pub(crate) fn is_of_same_job(&self, other: &Attempt) -> bool {
        self.rendezvous.as_ref().zip(other.rendezvous.as_ref()).is_some_and(|(own, other)| own.job == other.job)
    }

    /// Takes note of a step's metrics.
    pub(crate) fn add_step(&mut self, step: u64, metrics: &Metrics) {
        self.step = step;
        self.loss = number(metrics, "train/loss");
        self.skipped += u64::from(number(metrics, "train/skipped") == Some(1.0));
        self.timing.add_step(metrics);
    }

    pub(crate) fn was_interrupted(&self) -> bool {
        self.state == State::Stopped && self.step < self.last_step
    }

    /// The cause of its end, for an attempt that another has followed.
    pub(crate) fn why_it_ended(&self) -> String {
        self.cause.clone().unwrap_or_else(|| match self.state {
            State::Running | State::Dead if self.rendezvous.is_some() => {
                format!("the leader on {} was lost without a word", self.process.host)
            }
            State::Running | State::Dead => format!("the job on {} died without a word", self.process.host),
            State::Stopped if self.was_interrupted() => "stopped by a signal".into(),
            State::Stopped => "stopped by --stop-at".into(),
            State::Finished => "it had finished".into(),
            State::Failed => "it had failed".into(),
        })
    }

    /// Whether its process still writes `run`, or `None` if only its heartbeat can tell.
    pub(crate) fn is_alive(&self, run: &str) -> Option<bool> {
        self.process.is_alive().filter(|&alive| !alive || self.run == run)
    }

    /// `None` if it is absent or damaged. A live attempt soon writes itself again.
    pub(crate) fn read(store: &Store, number: u64) -> Result<Option<Attempt>> {
        format::read(store, &key(number))
    }
}

impl Timing {
    pub(crate) fn add_step(&mut self, metrics: &Metrics) {
        let [step, data, saving, evaluating, at] =
            ["step_seconds", "data_seconds", "save_seconds", "eval_seconds", "timestamp"]
                .map(|key| number(metrics, &format!("perf/{key}")).unwrap_or_default());
        let passed = self.last_step_at.replace(at).map_or(step + evaluating, |earlier| at - earlier);
        self.training += (passed - data - saving - evaluating).max(0.0);
        self.data += data;
        self.saving += saving;
        self.evaluating += evaluating;
    }

    pub(crate) fn stepping(&self) -> f64 {
        self.training + self.data + self.saving + self.evaluating
    }
}

impl Process {
    pub(crate) fn current() -> Process {
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let pid = std::process::id();
        Process { host, pid, scope: scope(), started: start_time(pid) }
    }

    /// `None` if the process cannot be seen from here.
    fn is_alive(&self) -> Option<bool> {
        (self.started.is_some() && self.scope.is_some() && self.scope == scope())
            .then(|| start_time(self.pid) == self.started)
    }
}

fn scope() -> Option<String> {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    Some(format!("{} {}", boot.trim(), std::fs::read_link("/proc/self/ns/pid").ok()?.display()))
}

/// Field 22 of proc_pid_stat(5), unless the process has exited. The name before field 3 may hold spaces.
fn start_time(pid: u32) -> Option<String> {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let mut fields = stat.rsplit_once(") ")?.1.split(' ');
    fields.next().filter(|state| !matches!(*state, "Z" | "X"))?;
    fields.nth(18).map(String::from)
}
