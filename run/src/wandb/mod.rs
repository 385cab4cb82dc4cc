//! Weights & Biases. What is sent is read back from the run's store, so a job and `lockstep sync` do the same, no step
//! waits for the service, and an outage of any length costs no memory.

mod account;
mod client;
mod json;
mod settings;
mod stream;
mod success;

pub use settings::job_variables;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crate::attempt::State;
use crate::config::WandbConfig;
use crate::error::{Error, Result};
use crate::{Run, require};
use account::Account;
use client::{Client, UploadFlags};
use settings::Settings;
use stream::Stream;

/// Also often enough for the service to see that the run lives.
const BETWEEN_ROUNDS: Duration = Duration::from_secs(5);
/// How long a job that has ended waits for the service.
const AT_END: Duration = Duration::from_secs(30);
/// The same after a stop signal, or for a service to which there is no connection.
const AT_END_IN_HASTE: Duration = Duration::from_secs(4);
/// How long `sync` repeats a request that fails.
const SYNC_PATIENCE: Duration = Duration::from_secs(120);

/// Follows a job's run on a thread of its own.
pub struct Uploader {
    thread: JoinHandle<()>,
    flags: Arc<UploadFlags>,
    cure: String,
}

impl Uploader {
    /// Starts uploading. `None` if the run names no project, or the settings say not to upload.
    pub fn start(run: &Run) -> Option<Uploader> {
        if !is_wanted(run) {
            return None;
        }
        let cure = cure(run);
        let flags = Arc::new(UploadFlags::default());
        let (run, shared, advice) = (run.clone(), flags.clone(), cure.clone());
        let thread = std::thread::spawn(move || {
            if let Err(error) = follow_job(&run, shared.clone())
                && !shared.is_replaced.load(Relaxed)
            {
                tracing::warn!("{error}; training goes on without W&B, and {advice}");
            }
        });
        Some(Uploader { thread, flags, cure })
    }

    /// Sends no further request, since the job has another leader.
    pub fn abandon(self) {
        self.flags.is_replaced.store(true, Relaxed);
    }

    /// Call it when the run's end is in the store. It waits for a bounded time.
    pub fn finish(self, in_haste: bool) {
        self.flags.has_ended.store(true, Relaxed);
        let began = Instant::now();
        while !self.thread.is_finished() {
            let in_haste = in_haste || self.flags.is_unreachable.load(Relaxed);
            if began.elapsed() > if in_haste { AT_END_IN_HASTE } else { AT_END } {
                return tracing::warn!("W&B does not have all of the run; {}", self.cure);
            }
            std::thread::sleep(Duration::from_millis(10));
        }
    }
}

/// False if the run names no project, or the settings say not to upload.
fn is_wanted(run: &Run) -> bool {
    if run.description.config.wandb.project.is_empty() {
        return false;
    }
    // Settings that cannot be read are told when the upload begins, which they end.
    let mode = settings::variable("WANDB_MODE").or_else(|| Settings::read().ok()?.get("WANDB_MODE"));
    match mode.map(|mode| mode.to_lowercase()).as_deref() {
        Some("disabled") => false,
        Some("offline" | "dryrun") => {
            tracing::info!("W&B is offline; {}", cure(run));
            false
        }
        _ => true,
    }
}

fn cure(run: &Run) -> String {
    format!("`lockstep sync {}` uploads the run", run.url())
}

/// Uploads what was added to a run from outside, unless a job is there to do that. A failure is only a warning.
pub fn sync_if_idle(run: &Run) {
    let upload = || match run.state()? {
        State::Running => Ok(()),
        _ => sync(run, run.description.config.wandb.clone(), false).map(drop),
    };
    if is_wanted(run) {
        upload().unwrap_or_else(|error| tracing::warn!("{error}; {}", cure(run)));
    }
}

fn open(run: &Run, config: WandbConfig, patience: Duration, flags: Arc<UploadFlags>) -> Result<Stream<'_>> {
    let settings = Settings::read()?;
    let client = Client::new(Account::of(&settings)?, patience, flags)?;
    let entity = settings.get("WANDB_ENTITY").unwrap_or_default();
    Stream::open(client, run, &config.or(&WandbConfig { entity, ..WandbConfig::default() }))
}

fn follow_job(run: &Run, flags: Arc<UploadFlags>) -> Result<()> {
    let mut stream = open(run, run.description.config.wandb.clone(), Duration::MAX, flags.clone())?;
    loop {
        let is_last = flags.has_ended.load(Relaxed);
        match stream.catch_up() {
            // The job itself reports, and outlasts or not, a store that is away.
            Err(Error::Data(_)) if !is_last => {}
            Ok(_) if !is_last => {}
            outcome => return outcome.map(drop),
        }
        flags.pause(BETWEEN_ROUNDS, Duration::ZERO);
    }
}

/// Uploads what the service lacks, and returns a line about it. What is `given` comes before the run's own keys.
pub fn sync(run: &Run, given: WandbConfig, follow: bool) -> Result<String> {
    let config = given.or(&run.description.config.wandb);
    require!(!config.project.is_empty(), "{} names no W&B project; give --project, or set WANDB_PROJECT", run.url());
    let mut stream = open(run, config, SYNC_PATIENCE, Arc::default())?;
    while stream.catch_up()? == State::Running && follow {
        std::thread::sleep(BETWEEN_ROUNDS);
    }
    Ok(stream.outcome())
}
