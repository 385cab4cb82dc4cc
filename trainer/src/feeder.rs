//! Prepares the next step's inputs on a thread of its own while this step runs.

use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};

use lockstep_dataset::{Loader, Sample};

use crate::bundle::Bundle;
use crate::family::{Family, MicroBatch};
use crate::{Error, Result};

/// What [`Family::inputs`] gives, for each of a rank's micro-batches.
pub type Inputs = Vec<Bundle>;

pub struct Feeder(Receiver<Result<(Inputs, Vec<Sample>)>>);

impl Feeder {
    /// The loader's next batch is that of step `steps.start`, and begins at `first_slot`.
    pub fn start(
        mut loader: Loader,
        family: Arc<dyn Family>,
        steps: Range<u64>,
        first_slot: usize,
        micro: usize,
    ) -> Self {
        let (ready, batches) = mpsc::sync_channel(0);
        std::thread::spawn(move || {
            let mut next = |step| {
                let samples = loader.next_batch()?;
                Ok((inputs(&*family, &samples, step, first_slot, micro), samples))
            };
            steps.into_iter().all(|step| ready.send(next(step)).is_ok())
        });
        Self(batches)
    }

    /// With the samples that they were made from.
    pub fn next(&self) -> Result<(Inputs, Vec<Sample>)> {
        self.0.recv().map_err(|_| Error::Failed("the thread that prepares batches has stopped".into()))?
    }
}

pub fn inputs(family: &dyn Family, samples: &[Sample], step: u64, first_slot: usize, micro: usize) -> Inputs {
    let parts = samples.chunks(micro).zip((first_slot..).step_by(micro));
    parts.map(|(samples, first_slot)| family.inputs(MicroBatch { samples, step, first_slot })).collect()
}
