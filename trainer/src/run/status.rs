//! What `lockstep status` shows.

use std::fmt;

use serde::Serialize;

use super::attempt::{self, Attempt};
use super::lease::TERM;
use super::{DatasetIdentity, Run, State};
use crate::Result;

#[derive(Serialize)]
pub struct Status {
    pub run: String,
    pub state: State,
    /// Why it failed.
    pub cause: Option<String>,
    /// The last one recorded.
    pub step: u64,
    pub steps: u64,
    pub checkpoint_step: Option<u64>,
    pub weights_digest: Option<String>,
    /// Starts after the first.
    pub restarts: u64,
    pub ranks: Option<usize>,
    pub data: String,
}

impl Run {
    pub fn status(&self) -> Result<Status> {
        let (attempts, checkpoint) = (attempt::newest(&self.store)?, self.checkpoint(None)?);
        let attempt = Attempt::read(&self.store, attempts)?;
        let checkpoint_step = checkpoint.as_ref().map(|checkpoint| checkpoint.progress.step);
        Ok(Status {
            run: self.store.url(""),
            state: attempt.as_ref().map_or(State::Dead, |attempt| state_now(attempt, &self.store.url(""))),
            step: attempt.as_ref().map(|attempt| attempt.step).max(checkpoint_step).unwrap_or(0),
            steps: self.description.config.steps,
            checkpoint_step,
            weights_digest: checkpoint.map(|checkpoint| checkpoint.weights_digest),
            restarts: attempts.saturating_sub(1),
            ranks: attempt.as_ref().map(|attempt| attempt.ranks),
            cause: attempt.and_then(|attempt| attempt.cause),
            data: DatasetIdentity::listed(&self.description.datasets()),
        })
    }
}

fn state_now(attempt: &Attempt, run: &str) -> State {
    let alive = || attempt.is_alive(run).unwrap_or(attempt::now() - attempt.heartbeat < TERM.as_secs_f64());
    if attempt.state == State::Running && !alive() { State::Dead } else { attempt.state }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let state = match self.state {
            State::Running => "running",
            State::Finished => "finished",
            State::Stopped => "stopped; the same command resumes it",
            State::Failed => "failed",
            State::Dead => "dead; the same command resumes it",
        };
        let lines = [
            ("run", Some(self.run.clone())),
            ("state", Some(state.into())),
            ("cause", self.cause.clone()),
            ("step", Some(format!("{} of {}", self.step, self.steps))),
            ("checkpoint", Some(self.checkpoint_step.map_or("none".into(), |step| format!("step {step}")))),
            ("weights_digest", self.weights_digest.clone()),
            ("restarts", Some(self.restarts.to_string())),
            ("ranks", self.ranks.map(|ranks| ranks.to_string())),
            ("data", Some(self.data.clone())),
        ];
        let lines = lines.into_iter().filter_map(|(label, text)| Some(format!("{label:<15} {}", text?)));
        f.write_str(&lines.collect::<Vec<_>>().join("\n"))
    }
}
