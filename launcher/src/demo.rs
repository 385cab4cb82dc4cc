//! `lockstep demo`: the whole job at a size that two CPU cores finish in a minute or two.

use std::path::Path;

use anyhow::Result;
use lockstep_dataset::{Dataset, SynthOptions, synth};
use lockstep_run::data::Data;
use lockstep_run::{Metrics, Run};
use lockstep_trainer::config_source::ConfigSource;
use lockstep_trainer::plan::Request;

use crate::console::{Console, print};
use crate::drill::Trace;
use crate::placement::Placement;
use crate::{exit, families, supervisor};

const DATA: SynthOptions = SynthOptions { episodes: 48, seed: 0, holdout: Some(2), stride: 1 };
const STEPS: u64 = 240;
/// One block is what the policy sees on a robot, and costs a fifth of four.
const SETTINGS: [&str; 6] =
    ["model.blocks=1", "batch.global=16", "batch.micro=4", "eval.every=0", "eval.video_steps=120", "device=cpu"];
const MAX_RANKS: usize = 4;

pub fn run(out: &Path, console: &Console) -> Result<u8> {
    let [data, run] = ["data", "run"].map(|name| out.join(name).to_string_lossy().into_owned());
    let request = || {
        let settings: Vec<String> = SETTINGS.map(String::from).into_iter().chain([format!("steps={STEPS}")]).collect();
        let config = ConfigSource::read(families::all(), "fact_tiny", &settings)?.with_variables();
        if Dataset::open(&data).is_err() {
            tracing::info!("writing {} demonstrations to {data}", DATA.episodes);
            console.over_episodes("writing", |progress| synth(&data, &DATA, progress))?;
        }
        let data = Data { urls: vec![data], ..Data::default() };
        Ok(Request { config, data, run: run.clone(), from: None, init: None, stop_at: None, accept_changes: false })
    };
    let ranks = supervisor::cores().min(MAX_RANKS);
    let code = supervisor::supervise(request, Some(ranks), Placement::alone(), Trace::default(), console)?;
    if code == exit::DONE {
        let run = Run::open(&run)?;
        let mut last = Metrics::new();
        run.metrics(|metrics| {
            last = metrics;
            anyhow::Ok(())
        })?;
        let error = |key| last.get(key).and_then(|value| value.as_f64()).unwrap_or(f64::NAN);
        let (policy, baseline) = (error("eval/openloop_coarse_to_zero_mse"), error("eval/baseline_mean_mse"));
        print(format!(
            "Action error on held-out episodes: {policy:.3}. Predicting the dataset's mean: {baseline:.3}."
        ))?;
        print(format!("Video: {}", run.video(STEPS)?.unwrap_or("none, for the reason logged above".into())))?;
    }
    Ok(code)
}
