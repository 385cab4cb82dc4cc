//! The leader's part in snapshots: when the next is taken, and which one a restart may use.

use std::collections::BTreeMap;
use std::time::Duration;

use lockstep_run::Metrics;
use lockstep_trainer::job::Job;
use lockstep_trainer::snapshot::{Copied, Keep, Kept, SnapshotId};

/// The share of the time that snapshots are given. It leaves room below 2 % for what the ranks cannot measure.
const BUDGET: f64 = 1.0 / 60.0;
/// More often would only fill the network with connections.
const LEAST_INTERVAL: Duration = Duration::from_millis(500);
/// An attempt's first snapshots also allocate the memory of all, so what the next will cost is guessed from its size.
const ALLOCATING: usize = 2;
const BYTES_A_SECOND: f64 = 1e9;

/// Each step's metrics, as a line of JSON.
pub type Rows = BTreeMap<u64, String>;

pub struct Snapshots {
    attempt: u64,
    ranks: usize,
    recipe: String,
    kept: Option<SnapshotId>,
    /// The metrics that the followers have not been sent. `None` if there is no follower to take over.
    rows: Option<Rows>,
    /// The ranks' reports of the snapshot under way.
    copied: Vec<Copied>,
    taken: usize,
    guess: Duration,
    has_warned: bool,
}

impl Snapshots {
    /// `rows` came with the job's snapshot.
    pub fn new(job: &Job, rows: Rows, has_followers: bool) -> Snapshots {
        let kept = job.snapshot.as_ref().map(|snapshot| snapshot.id);
        let guess = Duration::from_secs_f64((job.state_bytes / job.ranks()) as f64 / BYTES_A_SECOND);
        Snapshots {
            attempt: job.attempt,
            ranks: job.ranks(),
            recipe: job.recipe(),
            kept,
            rows: (has_followers && (job.config.recovery.snapshots || kept.is_some())).then_some(rows),
            copied: Vec::new(),
            taken: 0,
            guess,
            has_warned: false,
        }
    }

    pub fn first_interval(&self) -> Duration {
        // A fault may have left some shares with a single copy.
        if self.kept.is_some() { Duration::ZERO } else { interval(self.guess) }
    }

    /// The step of the snapshot that a restart may use.
    pub fn step(&self) -> Option<u64> {
        self.kept.map(|kept| kept.step)
    }

    /// The word for all caches before the ranks start.
    pub fn begin(&mut self) -> Keep {
        self.keep(0, 0)
    }

    /// The word that gives up every snapshot of this attempt and before it.
    pub fn forget(&mut self, step: u64) -> Keep {
        self.kept = None;
        self.rows.iter_mut().for_each(Rows::clear);
        self.keep(step, 0)
    }

    /// `stored` is the last step whose metrics are in the store.
    pub fn stepped(&mut self, step: u64, metrics: &Metrics, stored: u64) {
        if let Some(rows) = &mut self.rows {
            rows.insert(step, serde_json::Value::from(metrics.clone()).to_string());
            *rows = rows.split_off(&(stored + 1));
        }
    }

    pub fn copied(&mut self, copied: Copied) {
        self.copied.push(copied);
    }

    /// Once the snapshot under way is whole or has failed: the word for the caches, and the time until the next.
    /// `committed` is the last step with a checkpoint in the store.
    pub fn settle(&mut self, stored: u64, committed: Option<u64>) -> Option<(Keep, Duration)> {
        let first =
            self.copied.first().filter(|first| self.copied.len() == self.ranks && first.waits_for <= committed)?;
        let step = first.step;
        let copied = std::mem::take(&mut self.copied);
        match copied.iter().find_map(|copied| copied.failure.as_ref()) {
            None => self.kept = Some(SnapshotId { attempt: self.attempt, step }),
            Some(failure) if !std::mem::replace(&mut self.has_warned, true) => {
                tracing::warn!("the snapshot of step {step} has not reached {failure}; the nodes must reach any port");
            }
            Some(_) => {}
        }
        let cost = copied.iter().map(|copied| copied.cost).max().unwrap_or_default();
        self.taken += 1;
        let cost = if self.taken <= ALLOCATING { cost.min(self.guess) } else { cost };
        Some((self.keep(step, stored), interval(cost)))
    }

    fn keep(&mut self, through: u64, stored: u64) -> Keep {
        let after = self.step().map_or(0, |step| step + 1);
        let up_to_it = |rows: &mut Rows| {
            let later = rows.split_off(&after);
            std::mem::replace(rows, later)
        };
        Keep {
            through: SnapshotId { attempt: self.attempt, step: through },
            kept: self.kept.map(|id| Kept { id, recipe: self.recipe.clone() }),
            rows: self.rows.as_mut().map(up_to_it).unwrap_or_default(),
            stored,
        }
    }
}

fn interval(cost: Duration) -> Duration {
    cost.div_f64(BUDGET).max(LEAST_INTERVAL)
}

/// Whether the store, which has the steps up to `recorded`, and `rows` together have every step up to `step`.
pub fn cover(rows: &Rows, recorded: u64, step: u64) -> bool {
    let first = rows.keys().next().map_or(step + 1, |&first| first);
    first <= recorded + 1 && rows.keys().copied().eq(first..=step)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn snapshots() -> Snapshots {
        Snapshots {
            attempt: 2,
            ranks: 2,
            recipe: String::new(),
            kept: None,
            rows: Some(Rows::new()),
            copied: Vec::new(),
            taken: ALLOCATING,
            guess: Duration::ZERO,
            has_warned: false,
        }
    }

    fn copied(step: u64, milliseconds: u64, waits_for: Option<u64>, failure: Option<&str>) -> Copied {
        Copied { step, cost: Duration::from_millis(milliseconds), waits_for, failure: failure.map(String::from) }
    }

    #[test]
    fn a_snapshot_counts_once_all_shares_and_the_best_checkpoint_before_it_are_safe() {
        let mut snapshots = snapshots();
        (1..=7).for_each(|step| snapshots.stepped(step, &Metrics::new(), 2));
        snapshots.copied(copied(6, 30, Some(5), None));
        assert!(snapshots.settle(2, Some(5)).is_none());
        snapshots.copied(copied(6, 60, Some(5), None));
        assert!(snapshots.settle(2, None).is_none() && snapshots.settle(2, Some(4)).is_none());
        let (keep, interval) = snapshots.settle(2, Some(5)).unwrap();
        assert_eq!((snapshots.step(), Vec::from_iter(keep.rows.into_keys())), (Some(6), vec![3, 4, 5, 6]));
        assert!((50.0..100.0).contains(&(interval.as_secs_f64() / 0.06)));

        snapshots.copied(copied(7, 1, None, None));
        snapshots.copied(copied(7, 1, None, Some("refused")));
        let (keep, _) = snapshots.settle(2, None).unwrap();
        assert_eq!((keep.through.step, keep.kept.unwrap().id.step, keep.rows.len()), (7, 6, 0));
    }

    #[test]
    fn a_snapshot_is_of_no_use_if_metrics_before_it_are_lost() {
        let rows = |steps: &[u64]| Rows::from_iter(steps.iter().map(|&step| (step, String::new())));
        assert!(cover(&rows(&[]), 6, 6) && cover(&rows(&[5, 6]), 4, 6) && cover(&rows(&[5, 6]), 9, 6));
        assert!(!cover(&rows(&[]), 5, 6) && !cover(&rows(&[5, 6]), 3, 6) && !cover(&rows(&[4, 6]), 4, 6));
    }
}
