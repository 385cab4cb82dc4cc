//! A rank's life: join, resume, step, evaluate, save.

use std::sync::Arc;

use lockstep_collective::share;
use lockstep_dataset::{Loader, Store};

use crate::checkpoint::{Progress, Saver, resume};
use crate::fact::FactFamily;
use crate::family::{Family, initial_values};
use crate::feeder::Feeder;
use crate::hardware::{join, preflight};
use crate::monitor::Monitor;
use crate::run::DatasetIdentity;
use crate::stepper::{Step, Stepper};
use crate::{Activity, Config, Error, Event, Job, Metrics, Result, Seat, Supervisor};

/// Returns once the last step is saved, or an earlier one if the supervisor wants to stop.
pub fn train(job: &Job, seat: &Seat, supervisor: Arc<dyn Supervisor>) -> Result<()> {
    let (config, rank, store) = (&job.config, seat.rank, Store::open(&job.run)?.known_to_answer());
    let mixture = DatasetIdentity::open_all(&job.data)?;
    let family: Arc<dyn Family> = Arc::new(FactFamily::new(config));

    let (link, leave) = join(job, seat, &*supervisor)?;
    if job.preflight {
        preflight(job, seat, &link)?.into_iter().for_each(|line| supervisor.report(Event::Measured(line)));
    }
    let mut stepper = Stepper::new(config, &family, &seat.hardware, seat.local_rank, link);
    let mut progress = resume(&store, &job.checkpoints, &mut stepper.replica, &*supervisor)?.unwrap_or_else(|| {
        stepper.replica.set_weights(|parameter| initial_values(config.seed, parameter));
        Progress::default()
    });

    let (micro, steps) = (config.batch.micro, progress.step + 1..job.last_step + 1);
    let mine = share(config.batch.micro_batches(), job.ranks(), rank);
    let loading = family.loading(mine.start * micro..mine.end * micro, progress.step);
    let (width, loader) = (loading.width, Loader::start(&mixture, loading)?);
    let feeder = Feeder::start(loader, family.clone(), steps.clone(), mine.start * micro, micro);
    let mut saver = Saver::new(&store, &supervisor);
    let monitor = if rank == 0 { Monitor::new(config, &mixture, width, &store, &supervisor)? } else { None };
    if rank == 0 {
        supervisor.report(Event::Started { step: progress.step });
    }

    for step in steps {
        let done = stepper.step(step, || feeder.next(), &*supervisor)?;
        let (replica, totals) = (&mut stepper.replica, &done.totals);
        progress.advance(done.updated, &totals.counts);
        if done.updated {
            family.maintain(step, &mut progress.counts, replica);
        }

        if rank == 0 {
            let mut metrics = step_metrics(&*family, step, &done);
            if let Some(monitor) = monitor.as_ref().filter(|monitor| monitor.is_due(step)) {
                supervisor.begin(Activity::Evaluating);
                metrics.extend(monitor.evaluate(step, &*family, &replica.weights(config.precision.compute_type())));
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
            saver.save(replica, &progress);
        }
        if totals.stop {
            break;
        }
    }
    // A rank that closed its link now could take along values that are still on their way.
    stepper.replica.link.drain()?;
    supervisor.meet(String::new())?;
    saver.finish();
    monitor.into_iter().for_each(|monitor| monitor.finish(&*supervisor));
    leave();
    Ok(())
}

fn step_metrics(family: &dyn Family, step: u64, &Step { ref totals, lr, updated, ref speed }: &Step) -> Metrics {
    let mut metrics = Metrics::from_iter([("step".into(), step.into())]);
    metrics.extend(family.loss_keys().into_iter().zip(totals.losses.iter().map(|&loss| loss.into())));
    metrics.insert("train/grad_norm".into(), totals.grad_norm.into());
    metrics.insert("train/lr".into(), lr.into());
    for group in family.groups() {
        metrics.insert(format!("train/lr_{}", group.name), (lr * group.lr_ratio).into());
    }
    metrics.insert("train/skipped".into(), u8::from(!updated).into());
    metrics.extend(speed.iter().map(|(key, value)| (format!("perf/{key}"), value.clone())));
    metrics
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
