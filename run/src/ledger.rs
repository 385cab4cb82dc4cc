//! Where a run's wall time went. Each attempt adds up its own, so the metrics need not be read for it.

use serde::Serialize;

use crate::attempt::{Attempt, State};

/// Seconds by what they were spent on. They add up to the time from the run's first start to its last sign of life.
#[derive(Clone, Copy, Default, Serialize)]
pub struct Ledger {
    training: f64,
    data: f64,
    saving: f64,
    evaluating: f64,
    starting: f64,
    restarting: f64,
    redone: f64,
    /// Between two jobs: in a queue, or for a person.
    waiting: f64,
}

impl Ledger {
    /// Also returns the number of steps that were lost and taken again. They count at their attempt's mean pace.
    pub(crate) fn of(attempts: &[&Attempt]) -> (Ledger, u64) {
        let (mut ledger, mut steps_lost) = (Ledger::default(), 0);
        let (mut resumed_from, mut next_began) = (u64::MAX, None);
        for (index, attempt) in attempts.iter().enumerate().rev() {
            let timing = attempt.timing;
            let taken = attempt.steps_taken();
            let lost = attempt.step.saturating_sub(resumed_from).min(taken);
            let kept = 1.0 - lost as f64 / taken.max(1) as f64;
            ledger.training += kept * timing.training;
            ledger.data += kept * timing.data;
            ledger.saving += kept * timing.saving;
            ledger.evaluating += kept * timing.evaluating;
            ledger.redone += (1.0 - kept) * timing.stepping();

            let stepped_until = timing.last_step_at.unwrap_or(attempt.heartbeat);
            let start_up = if index == 0 { &mut ledger.starting } else { &mut ledger.restarting };
            *start_up += (stepped_until - timing.stepping() - timing.began).max(0.0);
            let afterwards = match attempt.state {
                State::Finished | State::Stopped => &mut ledger.saving,
                State::Running if next_began.is_none() => &mut ledger.training,
                State::Running | State::Failed | State::Dead => &mut ledger.restarting,
            };
            *afterwards += (attempt.heartbeat - stepped_until).max(0.0);
            ledger.waiting += next_began.map_or(0.0, |next: f64| (next - attempt.heartbeat).max(0.0));

            (steps_lost, next_began) = (steps_lost + lost, Some(timing.began));
            resumed_from = resumed_from.min(attempt.resumed_from.unwrap_or(u64::MAX));
        }
        (ledger, steps_lost)
    }

    pub(crate) fn entries(&self) -> [(&'static str, f64); 8] {
        [
            ("training", self.training),
            ("data", self.data),
            ("saving", self.saving),
            ("evaluating", self.evaluating),
            ("starting", self.starting),
            ("restarting", self.restarting),
            ("redone", self.redone),
            ("waiting", self.waiting),
        ]
    }

    /// The share of the time since the first step that went into steps that count.
    pub fn goodput(&self) -> f64 {
        (self.training + self.data) / (self.total() - self.starting)
    }

    pub(crate) fn total(&self) -> f64 {
        self.entries().iter().map(|(_, seconds)| seconds).sum()
    }
}

/// A length of time for people.
pub fn span(seconds: f64) -> String {
    match seconds as u64 {
        0..60 => format!("{seconds:.1} s"),
        whole @ 60..3600 => format!("{} min {} s", whole / 60, whole % 60),
        whole => format!("{} h {} min", whole / 3600, whole / 60 % 60),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::attempt::Timing;

    /// After 5 s of start-up, each step takes 1 s, of which it waits a tenth for data. It ends 2 s after the last.
    fn attempt(began: f64, resumed_from: u64, step: u64, state: &str) -> Attempt {
        let mut timing = Timing { began, ..Timing::default() };
        for taken in 1..=step - resumed_from {
            let at = began + 5.0 + taken as f64;
            let metrics = json!({"perf/step_seconds": 1.0, "perf/data_seconds": 0.1, "perf/timestamp": at});
            timing.add_step(metrics.as_object().unwrap());
        }
        serde_json::from_value(json!({
            "state": state, "step": step, "ranks": 1, "process": {"host": "node", "pid": 1}, "run": "", "last_step": 50,
            "heartbeat": timing.last_step_at.unwrap() + 2.0, "resumed_from": resumed_from, "timing": timing,
            "program": {"version": ""},
        }))
        .unwrap()
    }

    #[test]
    fn every_second_is_counted_once() {
        // The third falls back behind the second's start, and only after a wait.
        let attempts =
            [attempt(0.0, 0, 30, "failed"), attempt(37.0, 20, 25, "running"), attempt(100.0, 10, 50, "finished")];
        let (ledger, steps_lost) = Ledger::of(&attempts.each_ref());
        assert_eq!(steps_lost, 25);
        for ((name, seconds), expected) in
            ledger.entries().into_iter().zip([45.0, 5.0, 2.0, 0.0, 5.0, 14.0, 25.0, 51.0])
        {
            assert!((seconds - expected).abs() < 1e-9, "{name} is {seconds}");
        }
        assert!((ledger.total() - attempts[2].heartbeat).abs() < 1e-9);
    }
}
