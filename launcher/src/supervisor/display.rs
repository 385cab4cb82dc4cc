//! Training's progress: a bar on a terminal, a plain line now and then elsewhere.

use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar};
use lockstep_run::Metrics;
use lockstep_run::suspect::Suspect;
use lockstep_trainer::job::{Event, Job};

use crate::console::{Console, UNSHOWN};

const BETWEEN_LINES: Duration = Duration::from_secs(10);

pub struct Display {
    bar: ProgressBar,
    batch: usize,
    last_step: u64,
    snapshot: Option<u64>,
    /// When the first step began, and how many were done before it.
    start: (Instant, u64),
    last_line: Option<(Instant, u64)>,
}

impl Display {
    pub fn new(console: &Console, job: &Job) -> Display {
        let bar = console.bar("step {pos}/{len}  {msg}  {wide_bar}").with_message("starting");
        bar.set_length(job.last_step);
        let batch = job.config.batch.global;
        let snapshot = job.snapshot.as_ref().map(|snapshot| snapshot.id.step);
        Display { bar, batch, last_step: job.last_step, snapshot, start: (Instant::now(), 0), last_line: None }
    }

    pub fn show(&mut self, event: &Event) {
        match *event {
            Event::Started { step, .. } => {
                if step > 0 {
                    let place = if self.snapshot == Some(step) { ", which was kept in memory" } else { "" };
                    tracing::info!("resuming from step {step}{place}");
                }
                self.start = (Instant::now(), step);
                self.bar.set_position(step);
            }
            Event::Stepped { step, ref metrics } => self.show_step(step, metrics),
            Event::VideoSaved { ref url } => tracing::info!("video: {url}"),
            _ => {}
        }
    }

    pub fn show_stop(&self) {
        let impatience = if self.bar.is_hidden() { "" } else { "; Ctrl-C again stops without saving" };
        tracing::info!("saving and stopping after this step{impatience}");
    }

    fn show_step(&mut self, step: u64, metrics: &Metrics) {
        let number = |key: &str| metrics.get(key).and_then(|value| value.as_f64()).unwrap_or(f64::NAN);
        let seconds_a_step = |(time, earlier): (Instant, u64)| time.elapsed().as_secs_f64() / (step - earlier) as f64;
        let left = HumanDuration(Duration::from_secs_f64(seconds_a_step(self.start) * (self.last_step - step) as f64));
        let rate = self.batch as f64 / seconds_a_step(self.last_line.unwrap_or(self.start));
        let progress = format!("loss {:.4}  {rate:.1} samples/s  {left} left", number("train/loss"));

        if step == self.last_step || self.last_line.is_none_or(|(time, _)| time.elapsed() >= BETWEEN_LINES) {
            self.last_line = Some((Instant::now(), step));
            let line = format!("step {step}/{}  {progress}", self.last_step);
            if self.bar.is_hidden() { tracing::info!("{line}") } else { tracing::info!(target: UNSHOWN, "{line}") }
        }
        self.bar.set_message(progress);
        self.bar.set_position(step);

        if number("train/skipped") == 1.0 {
            let worst = Suspect::recorded(metrics).first().map_or(String::new(), |worst| format!("; worst is {worst}"));
            tracing::warn!("step {step} was skipped: its gradient norm is {:.4}{worst}", number("train/grad_norm"));
        }
        let errors = metrics
            .keys()
            .filter(|key| !key.starts_with("eval/loss_"))
            .filter_map(|key| Some(format!("{} {:.4}", key.strip_prefix("eval/")?, number(key))));
        let errors = errors.collect::<Vec<_>>().join(", ").replace("openloop_", "").replace("_mse", "");
        if !errors.is_empty() {
            tracing::info!("step {step}, held-out error: {errors}");
        }
    }
}
