//! A rank's life: join, resume, step, evaluate, save.

use std::sync::Arc;
use std::time::Instant;

use lockstep_collective::share;
use lockstep_policy::family::Families;
use lockstep_run::attempt::now;
use lockstep_run::checkpoint::{CheckpointKind, Progress};
use lockstep_run::config::Config;
use lockstep_run::data::DatasetIdentity;
use lockstep_run::lease::Claim;
use lockstep_run::{Error, Metrics, Result};
use lockstep_store::Store;

use crate::agreement::agree_on_kernels;
use crate::blame;
use crate::checkpoint::load::{resume, resume_from_snapshot, set_first_weights};
use crate::checkpoint::save::Saver;
use crate::checkpoint::schedule::Schedule;
use crate::evaluation::Evaluation;
use crate::job::{Activity, Event, Job, RankInfo, Supervisor};
use crate::join::{join, preflight};
use crate::module::{TrainModule, compute_type};
use crate::prefetcher::Prefetcher;
use crate::process_group::ProcessGroup;
use crate::replica::{Totals, Vote};
use crate::snapshotter::Snapshotter;
use crate::stepper::{Step, Stepper};

/// A schedule that ends with this many skips in a row has not finished.
const SKIPS_AT_END: u64 = 10;

/// What a failed rank keeps until it has told the cause. Dropping a GPU's group can take seconds, and makes the
/// uploads under way fail with errors of their own.
#[derive(Default)]
struct Connected {
    group: Option<ProcessGroup>,
    stepper: Option<Stepper>,
    snapshotter: Option<Snapshotter>,
}

/// Runs one rank. Returns true once the last step is saved, or an earlier one if the supervisor wants to stop.
/// Otherwise it has reported its fault.
pub fn train(families: Families, job: &Job, rank_info: &RankInfo, supervisor: Arc<dyn Supervisor>) -> bool {
    let mut connected = Connected::default();
    let outcome = try_to_train(families, job, rank_info, supervisor.clone(), &mut connected);
    outcome.map_err(|error| supervisor.report(Event::Failed(error.into()))).is_ok()
}

fn try_to_train(
    families: Families,
    job: &Job,
    rank_info: &RankInfo,
    supervisor: Arc<dyn Supervisor>,
    connected: &mut Connected,
) -> Result<()> {
    let config = &job.config;
    let rank = rank_info.rank;
    let store = Store::open(&job.run)?.known_to_answer();
    let mixture = DatasetIdentity::open_all(&job.data)?.excluding(config.data.exclusions())?;
    let module = TrainModule::new(families, config)?;

    agree_on_kernels(job, rank_info, &*supervisor)?;
    let (group, leave) = join(job, rank_info, &*supervisor)?;
    connected.group = Some(group.clone());
    if job.preflight {
        preflight(job, rank_info, &group)?.into_iter().for_each(|line| supervisor.report(Event::Measured(line)));
    }
    let stepper = connected.stepper.insert(Stepper::new(&module, &rank_info.hardware, rank_info.local_rank, group)?);
    let resumed = match resume_from_snapshot(job, &mut stepper.replica, &*supervisor)? {
        None => resume(&store, &job.checkpoints, &mut stepper.replica, &*supervisor)?,
        in_memory => in_memory,
    };
    if resumed.is_none() {
        set_first_weights(&store, job.has_first_weights, config.seed, &mut stepper.replica, &*supervisor)?;
    }
    let mut progress = resumed.unwrap_or_default();
    if !rank_info.caches.is_empty() {
        connected.snapshotter = Some(Snapshotter::new(job, rank_info, &stepper.replica, &supervisor)?);
    }

    let steps = progress.step + 1..job.last_step + 1;
    let mine = share(config.batch.micro_batches(), job.ranks(), rank);
    let slots = mine.start * config.batch.micro..mine.end * config.batch.micro;
    let prefetcher = Prefetcher::start(mixture.clone(), module.clone(), steps.clone(), slots.clone())?;
    let claim = Claim::new(&store, job.run_id.clone(), job.attempt);
    let mut saver = Saver::new(&claim, &supervisor);
    let mut schedule = Schedule::new(job, progress.step, rank);
    let (mut save_seconds, mut snapshot_seconds) = (None, None);
    let mut evaluation = Evaluation::new(job, &module, &mixture, &stepper.replica, &claim, &supervisor)?;
    if rank == 0 {
        supervisor.report(Event::Started { step: progress.step, skipped: progress.skipped_steps() });
    }
    let mut kinds = Vec::new();
    if job.only_saves() && steps.is_empty() {
        kinds.push(CheckpointKind::Recent);
    }
    // The weights that it begins with compete too. A kill may have come between their checkpoint and its best copy.
    if let Some(evaluation) = &mut evaluation {
        if job.borrowed_at == Some(progress.step) && !evaluation.has_best() && !steps.is_empty() {
            evaluation.run(&mut progress, &stepper.replica, None)?;
        }
        if evaluation.improves(&progress) {
            kinds.push(CheckpointKind::Best);
            schedule.irreplaceable = Some(progress.step);
        }
    }
    if !kinds.is_empty() {
        saver.save(&stepper.replica, &progress, kinds);
    }

    for step in steps {
        stepper.save_at = schedule.save_at();
        let (done, samples) = stepper.advance(&mut progress, &prefetcher, &*supervisor)?;
        if rank_info.tells_steps {
            supervisor.reached(step);
        }
        let stepped = Instant::now();
        let (replica, totals) = (&stepper.replica, &done.totals);
        let mut metrics = step_metrics(&module, step, &done);
        if !done.updated {
            let weights = replica.weights(compute_type(config.precision));
            let mine = module.micro_batch(&samples, step, slots.start);
            let suspects = blame::worst_of_all_ranks(&module, replica, &weights, mine, &*supervisor)?;
            metrics.insert(lockstep_run::suspect::KEY.into(), serde_json::json!(suspects));
        }
        let mut evaluation = evaluation.as_mut().filter(|evaluation| evaluation.is_due(step));
        if let Some(evaluation) = &mut evaluation {
            evaluation.run(&mut progress, replica, Some(&mut metrics))?;
        }
        if rank == 0 {
            let eval_seconds = (evaluation.is_some() || !done.updated).then(|| stepped.elapsed().as_secs_f64());
            let times = [
                ("eval_seconds", eval_seconds),
                ("save_seconds", save_seconds.take()),
                ("snapshot_seconds", snapshot_seconds.take()),
                ("timestamp", Some(now())),
            ];
            metrics.extend(times.into_iter().filter_map(|(key, time)| Some((format!("perf/{key}"), time?.into()))));
            supervisor.report(Event::Stepped { step, metrics });
        }
        if let Some(error) = stuck(config, &progress, totals) {
            // The first rank to fail ends the others, who must have reported all they have by then.
            saver.finish();
            if let Some(from_step) = progress.unsound_from().filter(|_| rank == 0) {
                supervisor.report(Event::Diverged { from_step });
            }
            supervisor.barrier(String::new())?;
            return Err(error);
        }
        let is_best = evaluation.is_some_and(|evaluation| evaluation.improves(&progress));
        let began = Instant::now();
        let kinds = schedule.kinds(&progress, totals.vote, is_best, &saver)?;
        if !kinds.is_empty() {
            saver.save(replica, &progress, kinds);
            save_seconds = Some(began.elapsed().as_secs_f64());
        }
        match (totals.vote, &mut connected.snapshotter) {
            (Vote::Stop, _) => break,
            (Vote::Snapshot, Some(snapshotter)) if step < job.last_step => {
                let began = Instant::now();
                if rank == 0 {
                    supervisor.report(Event::Snapshotting);
                }
                snapshotter.take(replica, &progress, schedule.irreplaceable);
                snapshot_seconds = Some(began.elapsed().as_secs_f64());
            }
            _ => {}
        }
    }
    // The ranks close their groups together. One that did so earlier could take along values that are still on their
    // way, and NCCL may wait for the others.
    stepper.replica.group.drain()?;
    saver.finish();
    connected.snapshotter.iter_mut().for_each(Snapshotter::finish);
    supervisor.begin(Activity::Waiting);
    supervisor.barrier(String::new())?;
    supervisor.begin(Activity::Saving);
    *connected = Connected::default();
    evaluation.into_iter().for_each(Evaluation::finish);
    leave();
    Ok(())
}

fn step_metrics(module: &TrainModule, step: u64, &Step { ref totals, lr, updated, ref speed }: &Step) -> Metrics {
    let mut metrics = Metrics::from_iter([("step".into(), step.into())]);
    let losses = module.model.loss_keys().into_iter().zip(&totals.losses);
    metrics.extend(losses.map(|(key, &loss)| (format!("train/{key}"), loss.into())));
    metrics.insert("train/grad_norm".into(), totals.grad_norm.into());
    metrics.insert("train/lr".into(), lr.into());
    for group in module.groups() {
        metrics.insert(format!("train/lr_{}", group.name), (lr * group.lr_ratio).into());
    }
    metrics.insert("train/skipped".into(), u8::from(!updated).into());
    metrics.extend(speed.iter().map(|(key, value)| (format!("perf/{key}"), value.clone())));
    metrics
}

/// Why the run cannot go on, or has not finished although its schedule has.
fn stuck(config: &Config, progress: &Progress, Totals { losses, grad_norm, .. }: &Totals) -> Option<Error> {
    let limit = config.optimizer.skip_grad_norm.value();
    let &Progress { step, skips_in_a_row, .. } = progress;
    let is_last = step == config.steps;
    let most = config.optimizer.max_skips;
    let skips_end_it = skips_in_a_row >= most || (is_last && skips_in_a_row >= SKIPS_AT_END.min(step));
    let reason = match grad_norm.is_finite() {
        true => format!("the gradient norm is {grad_norm:.4}, above `optimizer.skip_grad_norm` = {limit}"),
        false => "the gradient is not finite".into(),
    };
    let skips =
        skips_end_it.then(|| format!("{skips_in_a_row} steps in a row were skipped, up to step {step}: {reason}"));
    let blown = progress.unsound_from().filter(|from| skips_end_it || is_last || step - from >= most);
    Some(Error::Stuck(match blown {
        Some(from) => format!(
            "the run has diverged at step {from}, and its loss is now {:.4}{}; go on from its last sound checkpoint \
             with a lower `optimizer.lr` and --accept-changes",
            losses[0],
            skips.map_or(String::new(), |skips| format!(": {skips}"))
        ),
        None => format!(
            "{}; start again with a lower `optimizer.lr`, or with --accept-changes raise the limit or set `data.exclude`",
            skips?
        ),
    }))
}
