//! The commands that read a run.

use anyhow::Result;
use lockstep_trainer::{Run, ScoreOptions, score_run};

use crate::cli::Eval;
use crate::console::{Console, print, print_as};

pub fn status(run: &str, json: bool) -> Result<()> {
    print_as(json, &Run::open(run)?.status()?)
}

pub fn metrics(run: &str) -> Result<()> {
    Run::open(run)?.metrics(|metrics| print(serde_json::Value::Object(metrics)))
}

pub fn eval(Eval { run, step, data, shuffle_touch, json }: Eval, console: &Console) -> Result<()> {
    let (run, options) = (Run::open(&run)?, ScoreOptions { step, data, shuffle_touch });
    print_as(json, &console.over_episodes("scoring", |progress| score_run(&run, &options, progress))?)
}
