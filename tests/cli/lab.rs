//! A folder in which the binary runs as it does for a user.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::{NamedTempFile, TempDir};

pub const LOCKSTEP: &str = env!("CARGO_BIN_EXE_lockstep");
/// A schedule whose end no test reaches.
pub const ENDLESS: &str = "--steps 100000";
/// No checkpoint falls due.
pub const UNSAVED: &str = "--set checkpoint.every=99999";
/// What the log says of a restart from a snapshot.
pub const IN_MEMORY: &str = "which was kept in memory";
/// Only a hang takes this long.
const PATIENCE: Duration = Duration::from_secs(300);

pub struct Lab(TempDir);

/// A command that has been started. It is killed if this is dropped.
pub struct Running {
    child: Child,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

#[derive(Debug)]
pub struct Outcome {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Lab {
    /// It holds the config `quick.toml`.
    pub fn empty() -> Lab {
        let lab = Lab(tempfile::tempdir().unwrap());
        lab.write("quick.toml", include_str!("quick.toml"));
        lab
    }

    /// It also holds the dataset `data`: two episodes to train on, and one held out.
    pub fn new() -> Lab {
        let lab = Lab::empty();
        lab.ok("data synth --out data --episodes 3 --stride 4");
        lab
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    /// Copies a file or folder of the repository to `name`.
    pub fn copy_in(&self, source: &str, name: &str) {
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join(source);
        assert!(Command::new("cp").arg("-R").arg(source).arg(self.path(name)).status().unwrap().success());
    }

    /// The sorted names in a folder, which need not exist.
    pub fn names(&self, folder: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path(folder)).into_iter().flatten().flatten();
        let mut names: Vec<_> = entries.map(|entry| entry.file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    /// The first file in `folder` whose name begins with `prefix`.
    pub fn find(&self, folder: &str, prefix: &str) -> String {
        format!("{folder}/{}", self.names(folder).into_iter().find(|name| name.starts_with(prefix)).unwrap())
    }

    /// Inverts the byte in the middle of a file.
    pub fn corrupt(&self, name: &str) {
        self.corrupt_at(name, fs::metadata(self.path(name)).unwrap().len() as usize / 2);
    }

    /// Inverts a byte of a shard's first latents. The one in its middle may be of an image, which few models read.
    pub fn corrupt_latents(&self, shard: &str) {
        self.corrupt_at(shard, 1000);
    }

    fn corrupt_at(&self, name: &str, place: usize) {
        let mut bytes = fs::read(self.path(name)).unwrap();
        bytes[place] ^= 0xff;
        self.write(name, bytes);
    }

    pub fn start(&self, line: &str) -> Running {
        self.start_with(line, &[])
    }

    pub fn start_with(&self, line: &str, variables: &[(&str, &str)]) -> Running {
        self.spawn(Command::new(LOCKSTEP).args(line.split_whitespace()).envs(variables.iter().copied()))
    }

    /// Starts any program here.
    pub fn spawn(&self, command: &mut Command) -> Running {
        let [stdout, stderr] = [(); 2].map(|()| NamedTempFile::new().unwrap());
        hide_own_accounts(command);
        command.current_dir(self.0.path()).stdin(Stdio::null());
        command.stdout(File::create(&stdout).unwrap()).stderr(File::create(&stderr).unwrap());
        Running { child: command.spawn().unwrap(), stdout, stderr }
    }

    /// What another program prints. It must succeed.
    #[track_caller]
    pub fn call(&self, line: &str) -> String {
        let mut words = line.split_whitespace();
        self.spawn(Command::new(words.next().unwrap()).args(words)).finish().exited(0).stdout.trim().into()
    }

    /// Empty if there is no such file yet.
    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    pub fn run(&self, line: &str) -> Outcome {
        self.start(line).finish()
    }

    #[track_caller]
    pub fn ok(&self, line: &str) -> Outcome {
        self.run(line).exited(0)
    }

    /// Trains `quick.toml` on `data` into `run`, which must succeed.
    #[track_caller]
    pub fn train(&self, run: &str, flags: &str) -> Outcome {
        self.ok(&train(run, flags))
    }

    #[track_caller]
    pub fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.ok(&format!("{line} --json")).stdout).unwrap()
    }

    #[track_caller]
    pub fn status(&self, run: &str) -> Value {
        self.json(&format!("status {run}"))
    }

    /// Each step's metrics, without the timings.
    #[track_caller]
    pub fn metrics(&self, run: &str) -> Vec<Value> {
        let parse = |line: &str| {
            let mut metrics: serde_json::Map<_, _> = serde_json::from_str(line).unwrap();
            metrics.retain(|key, _| !key.starts_with("perf/"));
            Value::Object(metrics)
        };
        self.ok(&format!("metrics {run}")).stdout.lines().map(parse).collect()
    }

    /// Waits for the run's own log, which goes on whoever leads the job.
    #[track_caller]
    pub fn wait_for_log(&self, run: &str, texts: &[&str]) {
        wait_until(&texts.join(", then "), || {
            std::thread::sleep(Duration::from_millis(300));
            in_order(&self.run(&format!("logs {run}")).stdout, texts)
        });
    }

    /// Waits for a whole snapshot beyond all steps that are stored now, and returns its step.
    #[track_caller]
    pub fn next_snapshot(&self, run: &str) -> u64 {
        let following = || {
            let rows = self.run(&format!("metrics {run}")).stdout;
            let rows = rows.lines().filter(|line| line.contains("perf/snapshot_seconds"));
            Vec::from_iter(rows.map(|line| serde_json::from_str::<Value>(line).unwrap()["step"].as_u64().unwrap()))
        };
        let (before, mut steps) = (following().len(), Vec::new());
        // No snapshot begins until the one before it is whole.
        wait_until("two snapshots", || {
            std::thread::sleep(Duration::from_millis(300));
            steps = following();
            steps.len() >= before + 2
        });
        steps[steps.len() - 2] - 1
    }

    /// Two runs must have the same weights, and have logged the same values at every step.
    #[track_caller]
    pub fn assert_same(&self, run: &str, other: &str) {
        assert_eq!(self.metrics(run), self.metrics(other), "{run} and {other}");
        assert_eq!(self.digest(run), self.digest(other), "{run} and {other}");
    }

    /// `run` must equal a run of [`ENDLESS`] with `flags` on one rank that nothing disturbed.
    #[track_caller]
    pub fn assert_undisturbed(&self, run: &str, flags: &str) {
        let step = self.status(run)["checkpoint_step"].as_u64().unwrap();
        self.train("undisturbed", &format!("{ENDLESS} {flags} --stop-at {step} --set checkpoint.every=0"));
        assert_eq!(self.metrics(run).len() as u64, step);
        self.assert_same("undisturbed", run);
        fs::remove_dir_all(self.path("undisturbed")).unwrap();
    }

    #[track_caller]
    pub fn digest(&self, run: &str) -> String {
        self.status(run)["weights_digest"].as_str().unwrap().into()
    }
}

/// Keeps a developer's own accounts, and the machine's role, from a command. What a test has set stays.
fn hide_own_accounts(command: &mut Command) {
    let mut variables = vec![("WANDB_PROJECT".into(), None)];
    // The test bed has put its own in their place.
    if env!("CARGO_CRATE_NAME") != "cluster" {
        let inherited = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok());
        let is_own = |name: &String| ["AWS_", "AZURE_", "GOOGLE_", "WANDB_"].iter().any(|own| name.starts_with(own));
        variables.extend(inherited.filter(is_own).map(|name| (name, None)));
        for name in ["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "WANDB_CONFIG_DIR", "NETRC"] {
            variables.push((name.into(), Some("/dev/null")));
        }
        variables.push(("AWS_EC2_METADATA_DISABLED".into(), Some("true")));
    }
    variables.retain(|(name, _)| command.get_envs().all(|(set, _)| set != name.as_str()));
    for (name, value) in variables {
        match value {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
}

pub fn train(run: &str, flags: &str) -> String {
    format!("train quick.toml --data data --run {run} {flags}")
}

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < PATIENCE, "still waiting for {what}");
        std::thread::sleep(Duration::from_millis(2));
    }
}

pub fn in_order(log: &str, texts: &[&str]) -> bool {
    texts.iter().try_fold(log, |rest, text| Some(rest.split_once(text)?.1)).is_some()
}

/// The children of `parent`, with their arguments.
pub fn children(parent: Pid) -> Vec<(Pid, Vec<String>)> {
    let child = |entry: fs::DirEntry| {
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        state_and_parent(pid).filter(|&(_, its)| its == parent.as_raw_nonzero().get())?;
        Some((pid, fs::read_to_string(entry.path().join("cmdline")).ok()?.split('\0').map(String::from).collect()))
    };
    fs::read_dir("/proc").unwrap().flatten().filter_map(child).collect()
}

/// A process's state and parent, from proc_pid_stat(5).
fn state_and_parent(pid: Pid) -> Option<(String, i32)> {
    let stat = fs::read_to_string(format!("/proc/{}/stat", pid.as_raw_nonzero())).ok()?;
    let mut fields = stat.rsplit_once(") ")?.1.split(' ');
    Some((fields.next()?.into(), fields.next()?.parse().ok()?))
}

pub fn is_alive(pid: Pid) -> bool {
    state_and_parent(pid).is_some_and(|(state, _)| state != "Z")
}

impl Running {
    #[track_caller]
    pub fn wait_for(&mut self, text: &str) {
        self.wait_for_all(&[text]);
    }

    #[track_caller]
    pub fn wait_for_all(&mut self, texts: &[&str]) {
        wait_until(&texts.join(", then "), || {
            let (ended, log) = (self.child.try_wait().unwrap(), self.log());
            assert!(in_order(&log, texts) || ended.is_none(), "it ended without {texts:?}:\n{log}");
            in_order(&log, texts)
        });
    }

    pub fn log(&self) -> String {
        fs::read_to_string(&self.stderr).unwrap()
    }

    pub fn id(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    /// It must save and exit on SIGTERM.
    #[track_caller]
    pub fn stop(self) -> Outcome {
        self.signal(Signal::TERM);
        self.finish().exited(75)
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(self.id(), signal).unwrap();
    }

    /// The ranks' processes, in rank order.
    pub fn ranks(&self) -> Vec<Pid> {
        let rank = |(pid, arguments): (Pid, Vec<String>)| Some((arguments.get(2)?.parse::<usize>().ok()?, pid));
        let mut ranks: Vec<_> = children(self.id()).into_iter().filter_map(rank).collect();
        ranks.sort_by_key(|&(rank, _)| rank);
        ranks.into_iter().map(|(_, pid)| pid).collect()
    }

    /// Kills the supervisor alone, and waits for its ranks to go too.
    pub fn kill(self, ranks: &[Pid]) {
        drop(self);
        wait_until("the ranks to end", || !ranks.iter().copied().any(is_alive));
    }

    #[track_caller]
    pub fn finish(mut self) -> Outcome {
        let began = Instant::now();
        while self.child.try_wait().unwrap().is_none() {
            assert!(began.elapsed() < PATIENCE, "the command has not ended:\n{}", self.log());
            std::thread::sleep(Duration::from_millis(2));
        }
        let [stdout, stderr] = [&self.stdout, &self.stderr].map(|file| fs::read_to_string(file).unwrap());
        Outcome { code: self.child.wait().unwrap().code(), stdout, stderr }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}

impl Outcome {
    #[track_caller]
    pub fn exited(self, code: i32) -> Outcome {
        assert_eq!(self.code, Some(code), "{}", self.stderr);
        assert!(!self.stderr.contains("panicked"), "{}", self.stderr);
        self
    }

    /// Each part must be on exactly one line of the log.
    #[track_caller]
    pub fn says_once(self, parts: &[&str]) -> Outcome {
        for part in parts {
            assert_eq!(
                self.stderr.lines().filter(|line| line.contains(part)).count(),
                1,
                "{part:?} in\n{}",
                self.stderr
            );
        }
        self
    }

    /// It must have exited with `code` and one error, which holds every part.
    #[track_caller]
    pub fn failed(self, code: i32, parts: &[&str]) {
        let outcome = self.exited(code).says_once(&["error:"]);
        let error = &outcome.stderr[outcome.stderr.find("error:").unwrap()..];
        parts.iter().for_each(|part| assert!(error.contains(part), "{part:?} is not in {error}"));
        assert_eq!(outcome.stdout, "");
    }
}
