//! `lockstep drill`: a short run under seeded faults, compared with an undisturbed one.

mod cluster;
mod faults;
mod trace;

pub use trace::{PartitionableStream, Trace, TraceEvent, is_cut_off};

use std::collections::BTreeMap;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use lockstep_collective::Secret;
use lockstep_dataset::Random;
use lockstep_run::config::Config;
use lockstep_run::{Metrics, Run, step_of};
use lockstep_store::Store;
use lockstep_trainer::hardware::Hardware;
use lockstep_trainer::plan::init::Init;

use crate::cli::Drill;
use crate::console::print;
use crate::exit::DONE;
use cluster::Cluster;
use faults::{Cost, Fault, Injector};

/// The job must not reach the end of its schedule during the drill.
const MIN_STEPS: u64 = 10_000_000;
const USUAL_NODES: usize = 4;
const SETTINGS: [&str; 7] = [
    "checkpoint.keep_last=3",
    "checkpoint.keep_every=0",
    // One fault follows another at once, often with no snapshot between them.
    "recovery.max_restarts=20",
    "recovery.min_nodes=0",
    "eval.every=0",
    "eval.video_steps=0",
    "logging.prometheus=''",
];

/// The job that a drill runs twice.
struct Subject<'a> {
    /// The arguments of `lockstep train`, but for the run.
    arguments: Vec<String>,
    nodes: usize,
    kinds: Vec<Fault>,
    log: &'a Path,
}

pub fn run(drill: &Drill) -> Result<()> {
    let (source, data) = drill.recipe.read(None, [])?;
    let config = source.resolve()?;
    let (nodes, ranks) = size(drill, &config)?;
    config.check_ranks(nodes * ranks)?;
    let scratch = tempfile::tempdir()?;
    let (file, log) = (scratch.path().join("config.toml"), scratch.path().join("log"));
    std::fs::write(&file, source.flattened())?;
    let steps = format!("steps={}", config.steps.max(MIN_STEPS));
    let mut arguments = [vec![file.display().to_string(), format!("--ranks={ranks}")], data.flags()].concat();
    arguments.extend(drill.recipe.from.iter().map(|from| format!("--from={from}")));
    arguments.extend(drill.recipe.init().iter().flat_map(Init::flags));
    arguments.extend(SETTINGS.into_iter().chain([&*steps]).map(|setting| format!("--set={setting}")));

    let place = Store::open(&drill.run.clone().unwrap_or(scratch.path().display().to_string()))?;
    let folder = format!("drill-{}", &Secret::generate()[..8]);
    let runs = ["disturbed", "undisturbed"].map(|name| place.url(&format!("{folder}/{name}")));
    let subject = Subject { arguments, nodes, kinds: Fault::all(nodes, config.recovery.snapshots), log: &log };
    let outcome = compare(drill, &subject, &runs);
    let deleted = match place.local_path(&folder) {
        Some(path) if path.exists() => std::fs::remove_dir_all(path).map_err(Into::into),
        _ => place.delete_below(&folder, |_| true).map_err(Into::into),
    };
    outcome.and(deleted)
}

/// How many nodes there are, and how many ranks each has.
fn size(drill: &Drill, config: &Config) -> Result<(usize, usize)> {
    let gpus = Hardware::choose(config)?.gpus;
    if let Some(nodes) = drill.nodes.map(|nodes| usize::from(nodes.get())) {
        return Ok((nodes, drill.recipe.ranks().unwrap_or((gpus / nodes).max(1))));
    }
    let ranks = drill.recipe.ranks().unwrap_or(if gpus > 0 { gpus } else { config.batch.micro_batches().min(2) });
    // Each node takes whole GPUs, so ranks that share one stay together.
    if (1..ranks).contains(&gpus) {
        return Ok((1, ranks));
    }
    let nodes = (2..=USUAL_NODES).rfind(|&nodes| ranks.is_multiple_of(nodes)).unwrap_or(ranks);
    Ok((nodes, ranks / nodes))
}

impl Subject<'_> {
    fn start(&self, further: &[String]) -> Result<Cluster> {
        Cluster::start([&self.arguments, further].concat(), self.nodes, self.log)
    }
}

fn compare(drill: &Drill, subject: &Subject, [disturbed, undisturbed]: &[String; 2]) -> Result<()> {
    let cluster = subject.start(&[format!("--run={disturbed}")])?;
    let random = Random::new(drill.seed, 0, 0, "drill");
    let mut injector = Injector::new(cluster, Store::open(disturbed)?, random);
    let costs = disturb(drill, &subject.kinds, &mut injector)?;
    let status = Run::open(disturbed)?.status()?;

    let last = status.step;
    tracing::info!("running the same {last} steps undisturbed");
    let mut control = subject.start(&[format!("--run={undisturbed}"), format!("--stop-at={last}")])?;
    control.ends_with(DONE)?;
    let digests = BTreeMap::from_iter(std::mem::take(&mut control.digests));
    let is_unlike = |(step, digest): &&(u64, String)| digests.get(step).is_some_and(|expected| expected != digest);
    let other_weights = injector.cluster.digests.iter().filter(is_unlike).map(|&(step, _)| step).min();
    let compared = injector.cluster.digests.iter().filter(|(step, _)| digests.contains_key(step)).count();
    tracing::info!("comparing the metrics of {last} steps, and the weights of {compared} checkpoints");
    let (rows, expected) = (logged(disturbed)?, logged(undisturbed)?);
    let other_metrics = rows.iter().zip(&expected).find(|(row, expected)| row != expected).map(|(row, _)| step_of(row));
    let first_unlike = other_weights.into_iter().chain(other_metrics).min();
    let is_same_end = status.weights_digest == Run::open(undisturbed)?.status()?.weights_digest;

    let row = |[what, nodes, detected, recovered, lost, same]: [&str; 6]| {
        print(format!("{what:<24}{nodes:>6}{detected:>16}{recovered:>17}{lost:>12}{same:>14}"))
    };
    row(["fault", "nodes", "time to detect", "time to recover", "steps lost", "same weights"])?;
    for (at, Cost { what, detected, recovered, steps_lost, nodes, step }) in costs.iter().enumerate() {
        let [detected, recovered] = [detected, recovered].map(|time| format!("{:.2} s", time.as_secs_f64()));
        // Between checkpoints there is no digest, but a step's loss and gradient norm show its weights.
        let is_same = first_unlike.is_none_or(|first| first > *step) && (is_same_end || at + 1 < costs.len());
        let [nodes, lost] = [nodes.to_string(), steps_lost.to_string()];
        row([what, &nodes, &detected, &recovered, &lost, if is_same { "yes" } else { "NO" }])?;
    }
    if drill.every.is_some() {
        print(format!("steps that count took {:.1} % of the wall time", 100.0 * status.seconds.goodput()))?;
    }
    ensure!(
        is_same_end && other_weights.is_none(),
        "the faults changed the weights, which only `deterministic = false` should allow"
    );
    ensure!(rows == expected, "the faults changed the logged metrics");
    Ok(())
}

fn disturb(drill: &Drill, kinds: &[Fault], injector: &mut Injector) -> Result<Vec<Cost>> {
    let faults = drill.faults.map_or(kinds.len(), Into::into);
    let every = Duration::from_secs(drill.every.unwrap_or(0).into());
    let (mut costs, mut left) = (Vec::new(), Vec::new());
    injector.cluster.restore()?;
    let began = Instant::now();
    let wait_until = |cluster: &mut Cluster, periods: f64| {
        while began.elapsed() < every.mul_f64(periods) {
            cluster.until(Some)?;
        }
        cluster.restore()
    };
    for number in 1..=faults {
        if left.is_empty() {
            left = kinds.to_vec();
        }
        let fault = left.swap_remove(injector.below(left.len()));
        wait_until(&mut injector.cluster, number as f64 - 0.5)?;
        let cost = injector.inject(fault)?;
        tracing::info!("fault {number} of {faults}: {}, and training goes on", cost.what);
        costs.push(cost);
        injector.cluster.restore()?;
    }
    wait_until(&mut injector.cluster, faults as f64)?;
    injector.stop()?;
    Ok(costs)
}

/// Each step's metrics, without the timings.
fn logged(run: &str) -> Result<Vec<Metrics>> {
    let mut all = Vec::new();
    Run::open(run)?.metrics(|mut metrics| {
        metrics.retain(|key, _| !key.starts_with("perf/"));
        all.push(metrics);
        anyhow::Ok(())
    })?;
    Ok(all)
}
