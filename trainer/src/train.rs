//! A rank's life: join, resume, step, evaluate, save.

use std::sync::Arc;
use std::time::Instant;

use lockstep_collective::share;
use lockstep_dataset::{Dataset, Loader, LoaderConfig, Store};

use crate::checkpoint::{Progress, Saver, resume};
use crate::error::require;
use crate::fact::FactFamily;
use crate::family::{Family, MicroBatch, initial_values, lr_ratio};
use crate::hardware::{join, preflight};
use crate::monitor::Monitor;
use crate::{Activity, Config, Error, Event, Job, Layout, Metrics, Replica, Result, Seat, Supervisor, Totals};

/// Returns once the last step is saved, or an earlier one if the supervisor wants to stop.
pub fn train(job: &Job, seat: &Seat, supervisor: Arc<dyn Supervisor>) -> Result<()> {
    let open = |url| Store::open(url).map(Store::known_to_answer);
    let (config, rank, dataset, store) = (&job.config, seat.rank, Dataset::open_in(open(&job.data)?)?, open(&job.run)?);
    require!(dataset.fingerprint() == job.fingerprint, "the dataset {} was replaced as the job started", job.data);
    let family: &dyn Family = &FactFamily::new(config, &dataset);
    let (groups, compute) = (family.groups(), config.precision.compute_type());

    let (device, (link, leave)) = (seat.hardware.device(seat.local_rank), join(job, seat, &*supervisor)?);
    if job.preflight {
        preflight(job, seat, &link, &device)?.into_iter().for_each(|line| supervisor.report(Event::Measured(line)));
    }
    let layout = Layout::new(family.parameters(), config.collective.bucket_mb);
    let mut replica = Replica::new(layout, link, &device, |parameter| lr_ratio(&groups, parameter));
    let mut progress = resume(&store, &job.checkpoints, &mut replica, &*supervisor)?.unwrap_or_else(|| {
        replica.set_weights(|parameter| initial_values(config.seed, parameter));
        Progress::default()
    });

    let (micro, micro_batches) = (config.batch.micro, config.batch.micro_batches());
    let (mine, (blocks, width)) = (share(micro_batches, job.ranks(), rank), family.sample_shape());
    let (seed, global_batch, slots) = (config.seed, config.batch.global, mine.start * micro..mine.end * micro);
    let first_step = progress.step;
    let mut loader = Loader::start(&dataset, LoaderConfig { seed, global_batch, slots, first_step, blocks, width })?;
    let mut saver = Saver::new(&store, &supervisor);
    let monitor = if rank == 0 { Monitor::new(config, &dataset, width, &store, &supervisor)? } else { None };
    if rank == 0 {
        supervisor.report(Event::Started { step: progress.step });
    }

    for step in progress.step + 1..=job.last_step {
        let began = Instant::now();
        supervisor.begin(Activity::Reading);
        let samples = loader.next_batch()?;
        let data_seconds = began.elapsed().as_secs_f64();

        let weights = replica.weights(compute);
        let (mine, supervisor, device) = (&mine, &supervisor, &device);
        let pass = move |index: usize, sink: &_| {
            supervisor.begin(if step == first_step + 1 { Activity::WarmingUp } else { Activity::Computing });
            let samples = &samples[(index - mine.start) * micro..][..micro];
            let report = family.backward(&weights, MicroBatch { samples, step, first_slot: index * micro }, sink);
            if index + 1 == mine.end {
                // So that a slow GPU counts as this rank's work. An error comes up again when the losses are read.
                device.sync().ok();
                supervisor.begin(if step == first_step + 1 { Activity::WarmingUp } else { Activity::Waiting });
            }
            report
        };
        let totals = replica.backward(micro_batches, pass, || supervisor.wants_to_stop())?;
        let lr = config.optimizer.lr_at(step, config.steps);
        let updated = replica.update(&config.optimizer, lr, totals.grad_norm)?;
        progress.advance(updated, &totals.counts);
        if updated {
            family.maintain(step, &mut progress.counts, &mut replica);
        }

        if rank == 0 {
            let mut metrics = step_metrics(family, step, lr, &totals, updated);
            metrics.extend(timings(global_batch, began.elapsed().as_secs_f64(), data_seconds));
            if let Some(monitor) = monitor.as_ref().filter(|monitor| monitor.is_due(step)) {
                supervisor.begin(Activity::Evaluating);
                metrics.extend(monitor.evaluate(step, family, &replica.weights(compute)));
            }
            supervisor.report(Event::Stepped { step, metrics });
        }
        if progress.skips_in_a_row >= config.optimizer.max_skips {
            // The first rank to fail ends the others, who must have reported all they have by then.
            saver.finish();
            supervisor.meet(String::new())?;
            return Err(stuck(config, &progress, totals.grad_norm));
        }
        // Copies of weights that have not moved would push the older, healthy checkpoints out.
        let is_due = step.is_multiple_of(config.checkpoint.every) && progress.skips_in_a_row < config.checkpoint.every;
        if totals.stop || step == job.last_step || is_due {
            saver.save(&replica, &progress)?;
        }
        if totals.stop {
            break;
        }
    }
    // A rank that closed its link now could take along values that are still on their way.
    supervisor.meet(String::new())?;
    saver.finish();
    monitor.into_iter().for_each(|monitor| monitor.finish(&*supervisor));
    leave();
    Ok(())
}

fn step_metrics(family: &dyn Family, step: u64, lr: f64, totals: &Totals, updated: bool) -> Metrics {
    let mut metrics = Metrics::from_iter([("step".into(), step.into())]);
    metrics.extend(family.loss_keys().into_iter().zip(totals.losses.iter().map(|&loss| loss.into())));
    metrics.insert("train/grad_norm".into(), totals.grad_norm.into());
    metrics.insert("train/lr".into(), lr.into());
    for group in family.groups() {
        metrics.insert(format!("train/lr_{}", group.name), (lr * group.lr_ratio).into());
    }
    metrics.insert("train/skipped".into(), u8::from(!updated).into());
    metrics
}

fn timings(samples: usize, step_seconds: f64, data_seconds: f64) -> Metrics {
    let rate = samples as f64 / step_seconds;
    let timings = [("step_seconds", step_seconds), ("data_seconds", data_seconds), ("samples_per_second", rate)];
    timings.into_iter().map(|(name, value)| (format!("perf/{name}"), value.into())).collect()
}

fn stuck(config: &Config, progress: &Progress, grad_norm: f64) -> Error {
    let (limit, Progress { step, skips_in_a_row, .. }) = (config.optimizer.skip_grad_norm, progress);
    let reason = match grad_norm.is_finite() {
        true => format!("the gradient norm is {grad_norm:.4}, above `optimizer.skip_grad_norm` = {limit}"),
        false => "the gradient is not finite".into(),
    };
    Error::Stuck(format!(
        "{skips_in_a_row} steps in a row were skipped, up to step {step}: {reason}; \
         start again with a lower `optimizer.lr`, or raise the limit with --accept-changes"
    ))
}
