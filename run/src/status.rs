//! What `lockstep status` shows.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::time::{Duration, UNIX_EPOCH};

use lockstep_viz::number::shown;
use serde::Serialize;

use crate::Run;
use crate::attempt::{Attempt, State};
use crate::checkpoint::CheckpointKind;
use crate::data::DatasetIdentity;
use crate::description::{Change, Origin, Transfer};
use crate::error::Result;
use crate::kernels::Kernels;
use crate::ledger::{Ledger, span};
use crate::scores::StoredScore;
use crate::success::{Comparison, Success};

/// The text has the newest this many restarts, and the JSON has all.
const RESTARTS_SHOWN: usize = 10;
/// The text and the report have the successes under this many conditions.
pub(crate) const COMPARISONS_SHOWN: usize = 10;

/// A run's state and history. It prints as text, and serialises as JSON.
#[derive(Serialize)]
pub struct Status {
    pub(crate) run: String,
    /// The state of the newest attempt.
    pub state: State,
    pub(crate) cause: Option<String>,
    /// The last step recorded.
    pub step: u64,
    /// The length of the schedule.
    pub steps: u64,
    /// Passes over the data. A branch counts from where it began.
    pub(crate) epochs: Option<f64>,
    pub(crate) skipped_steps: u64,
    pub(crate) loss: Option<f64>,
    /// The training time left, at the pace of the last start that took a step.
    pub(crate) seconds_left: Option<f64>,
    pub(crate) checkpoint_step: Option<u64>,
    /// Every step of which there is a checkpoint.
    pub(crate) checkpoint_steps: BTreeSet<u64>,
    /// That of the newest checkpoint.
    pub weights_digest: Option<String>,
    pub(crate) best_step: Option<u64>,
    /// The metric that makes it the best, its value, and its validation loss.
    pub(crate) best_by: Option<String>,
    pub(crate) best_score: Option<f64>,
    pub(crate) best_loss: Option<f64>,
    pub(crate) scores: Vec<StoredScore>,
    /// The results in simulators, by step.
    pub(crate) success: Vec<Success>,
    /// The digests of the checkpoints in `checkpoints/` at whose steps there are such results.
    pub(crate) tried_digests: BTreeMap<u64, String>,
    pub(crate) restarts: u64,
    pub(crate) restart_causes: Vec<Restart>,
    /// The steps that were taken again.
    pub(crate) steps_lost: u64,
    /// Where the wall time went.
    pub seconds: Ledger,
    pub(crate) ranks: Option<usize>,
    pub(crate) nodes: Option<usize>,
    /// Each set of nodes that it has run on, oldest first.
    pub(crate) node_history: Vec<Membership>,
    /// What computed the newest checkpoint, or will compute the first.
    pub(crate) kernels: Option<Kernels>,
    /// What --accept-changes has let through, oldest first.
    pub(crate) changes: Vec<Change>,
    pub(crate) data: String,
    pub(crate) origin: Option<Origin>,
    pub(crate) init: Option<Transfer>,
}

/// One start of a run after its first.
#[derive(Serialize)]
pub struct Restart {
    /// The last step that was recorded before it.
    pub step: u64,
    /// The step of the checkpoint or snapshot, or `None` if the ranks never began.
    pub(crate) resumed_from: Option<u64>,
    pub(crate) from_snapshot: bool,
    /// The time of the last sign of life before it.
    pub(crate) time: String,
    pub(crate) cause: String,
}

/// The nodes that a run was on, from a step until the next change.
#[derive(Serialize)]
pub(crate) struct Membership {
    pub(crate) after_step: u64,
    time: String,
    pub(crate) nodes: usize,
    ranks: usize,
    names: Vec<String>,
}

impl Run {
    /// Reads the run's status from its store.
    pub fn status(&self) -> Result<Status> {
        let all = self.attempts()?;
        let steps = self.description.config.steps;
        let attempts: Vec<&Attempt> = all.iter().flatten().collect();
        let last = all.last().and_then(Option::as_ref);
        let checkpoint = self.newest(CheckpointKind::Recent, |_| true)?;
        let success = self.successes()?;
        let (best, best_success) = match self.most_successful_among(&success)? {
            Some((best, success)) => (Some(best), Some(success)),
            None => (self.lowest_scoring()?, None),
        };
        let checkpoint_step = checkpoint.as_ref().map(|checkpoint| checkpoint.step());
        let state = last.map_or(State::Dead, |attempt| attempt.state_now(&self.url()));
        let step = last.map(|attempt| attempt.step).max(checkpoint_step).unwrap_or(0);
        let goes_on_from = if state == State::Running { step } else { checkpoint_step.unwrap_or(0) };
        let pace = attempts.iter().rev().find_map(|attempt| attempt.seconds_a_step());
        let (seconds, steps_lost) = Ledger::of(&attempts);
        let node_history = Membership::over(&attempts);
        let kernels = checkpoint_step.map(|step| self.kernels_at(step)).transpose()?;
        let skipped_then = checkpoint.as_ref().map(|checkpoint| checkpoint.progress.skipped_steps());
        let score = best.as_ref().and_then(|best| best.progress.score.clone());
        let (best_by, best_score) = match best_success {
            Some(success) => Some((success.metric("success_rate"), success.rate.success_rate)),
            None => score.as_ref().map(|score| (score.key.clone(), score.value)),
        }
        .unzip();
        Ok(Status {
            run: self.url(),
            state,
            cause: last.and_then(|attempt| attempt.cause.clone()),
            step,
            steps,
            epochs: self.epochs(step),
            skipped_steps: last.map(|attempt| attempt.skipped).max(skipped_then).unwrap_or(0),
            loss: attempts.iter().rev().find_map(|attempt| attempt.loss),
            seconds_left: pace.map(|pace| pace * steps.saturating_sub(goes_on_from) as f64),
            checkpoint_step,
            checkpoint_steps: self.checkpoint_steps()?,
            weights_digest: checkpoint.map(|checkpoint| checkpoint.weights_digest),
            best_step: best.as_ref().map(|best| best.step()),
            best_by,
            best_score,
            best_loss: score.and_then(|score| score.loss).or(best.and_then(|best| best.progress.best_loss)),
            scores: self.scores()?,
            tried_digests: self.tried_digests(&success)?,
            success,
            restarts: all.len().saturating_sub(1) as u64,
            restart_causes: attempts.windows(2).map(|pair| Restart::between(pair[0], pair[1])).collect(),
            steps_lost,
            seconds,
            ranks: last.map(|attempt| attempt.ranks),
            nodes: node_history.last().map(|last| last.nodes),
            node_history,
            kernels: kernels.or_else(|| self.description.kernels.clone()),
            changes: self.description.changes.iter().map(|change| Change { before: None, ..change.clone() }).collect(),
            data: DatasetIdentity::listed(&self.description.datasets()),
            origin: self.description.origin.clone(),
            init: self.description.init.clone(),
        })
    }

    fn epochs(&self, step: u64) -> Option<f64> {
        self.description.config_history(step).into_iter().try_fold(0.0, |sum, (steps, recipe)| {
            let samples = recipe.datasets.iter().map(|dataset| dataset.samples).sum::<Option<u64>>()?;
            Some(sum + (steps.end - steps.start) as f64 * recipe.config.batch.global as f64 / samples as f64)
        })
    }
}

impl Restart {
    fn between(ended: &Attempt, next: &Attempt) -> Restart {
        let Attempt { resumed_from, from_snapshot, .. } = *next;
        Restart {
            step: ended.step,
            resumed_from,
            from_snapshot,
            time: utc(ended.heartbeat),
            cause: ended.why_it_ended(),
        }
    }
}

impl Membership {
    fn over(attempts: &[&Attempt]) -> Vec<Membership> {
        let of = |attempt: &&Attempt| {
            let Attempt { ranks, ref nodes, timing, .. } = **attempt;
            let after_step = attempt.resumed_from.filter(|_| !nodes.is_empty())?;
            Some(Membership { after_step, time: utc(timing.began), nodes: nodes.len(), ranks, names: nodes.clone() })
        };
        let mut history: Vec<_> = attempts.iter().filter_map(of).collect();
        history.dedup_by(|later, earlier| (&later.names, later.ranks) == (&earlier.names, earlier.ranks));
        history
    }
}

fn utc(seconds: f64) -> String {
    humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs(u64::from(seconds as u32))).to_string()
}

impl Status {
    /// Labels and texts, but for the restarts' causes and the ledger.
    pub(crate) fn facts(&self) -> Vec<(&'static str, String)> {
        let state = match self.state {
            State::Running => "running",
            State::Finished => "finished",
            State::Stopped => "stopped; the same command resumes it",
            State::Failed => "failed",
            State::Dead => "dead; the same command resumes it",
        };
        let origin = |Origin { run, step, changes, .. }: &Origin| {
            format!("{run}@{step}{}", changes.iter().map(|change| format!("; {change}")).collect::<String>())
        };
        let change = |Change { after_step, what, .. }: &Change| format!("after step {after_step}, {}", what.join(", "));
        let changes: Vec<_> = self.changes.iter().map(change).collect();
        let best_by = self.best_by.as_deref().unwrap_or("eval/loss");
        let best_score = shown(self.best_score.or(self.best_loss));
        let scored = |StoredScore { step, error, summary, .. }: &StoredScore| {
            format!("step {step}, error {}: {}", shown(*error), summary.lines().next().unwrap_or_default())
        };
        let mut facts = vec![
            ("run", Some(self.run.clone())),
            ("state", Some(state.into())),
            ("cause", self.cause.clone()),
            ("step", Some(format!("{} of {}", self.step, self.steps))),
            ("epochs", self.epochs.map(|epochs| format!("{epochs:.2}"))),
            ("skipped steps", (self.skipped_steps > 0).then(|| self.skipped_steps.to_string())),
            ("loss", self.loss.map(|loss| shown(Some(loss)))),
            ("time left", self.seconds_left.filter(|_| self.state != State::Finished).map(span)),
            ("checkpoint", Some(self.checkpoint_step.map_or("none".into(), |step| format!("step {step}")))),
            ("weights_digest", self.weights_digest.clone()),
            ("best", self.best_step.map(|step| format!("step {step}, {best_by} {best_score}"))),
            ("last scored", self.scores.last().map(scored)),
        ];
        let comparisons = Comparison::all(&self.success);
        facts.extend(comparisons.iter().take(COMPARISONS_SHOWN).map(|own| ("success", Some(own.to_string()))));
        facts.extend([
            ("ranks", self.ranks.map(|ranks| ranks.to_string())),
            ("nodes", self.nodes_in_words()),
            ("kernels", self.kernels.as_ref().map(Kernels::to_string)),
            ("data", Some(self.data.clone())),
            ("from", self.origin.as_ref().map(origin)),
            ("init", self.init.as_ref().map(Transfer::to_string)),
            ("changes", (!changes.is_empty()).then(|| changes.join("; "))),
            ("steps lost", (self.restarts > 0).then(|| self.steps_lost.to_string())),
            ("restarts", Some(self.restarts.to_string())),
        ]);
        facts.into_iter().filter_map(|(label, text)| Some((label, text?))).collect()
    }

    /// The number of nodes, and the last changes of it. `None` for a run that has always had one.
    fn nodes_in_words(&self) -> Option<String> {
        let mut changes = Vec::from_iter(&self.node_history);
        changes.dedup_by_key(|change| change.nodes);
        let now = self.nodes.filter(|_| changes.iter().any(|change| change.nodes > 1))?;
        let shown = changes.iter().skip(changes.len().saturating_sub(RESTARTS_SHOWN));
        let shown = Vec::from_iter(shown.map(|change| format!("{} from step {}", change.nodes, change.after_step + 1)));
        Some(if changes.len() > 1 { format!("{now} ({})", shown.join(", ")) } else { now.to_string() })
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut lines: Vec<_> = self.facts().iter().map(|(label, text)| format!("{label:<15} {text}")).collect();
        let restarts = self.restart_causes.iter().skip(self.restart_causes.len().saturating_sub(RESTARTS_SHOWN));
        for Restart { step, time, cause, .. } in restarts {
            lines.push(format!("  {time}  after step {step}: {}", cause.lines().next().unwrap_or_default()));
        }
        let total = self.seconds.total();
        if total > 0.0 {
            lines.push(format!("{:<15} {}", "wall time", span(total)));
            let line =
                |(name, seconds)| format!("  {name:<13} {:>12} {:>6.1} %", span(seconds), 100.0 * seconds / total);
            lines.extend(self.seconds.entries().map(line));
        }
        f.write_str(&lines.join("\n"))
    }
}
