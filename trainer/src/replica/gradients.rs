//! Sums a step's buckets over this rank's micro-batches, and sends each off as soon as the last one has filled it.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};

use burn::tensor::{Device, Tensor};
use lockstep_collective::TreeSum;
use lockstep_models::GradientSink;

use super::layout::Layout;
use super::link::{Flat, Link, Pending};
use super::packer::Packer;
use crate::Result;

#[derive(Clone)]
pub struct Gradients(Arc<Mutex<Sums>>);

struct Sums {
    layout: Arc<Layout>,
    link: Link,
    device: Device,
    micro_batches: usize,
    /// This rank's micro-batches, from the one in progress on.
    remaining: Range<usize>,
    next_bucket: usize,
    sums: Vec<TreeSum<Flat>>,
    reductions: Vec<Pending<Option<Tensor<1>>>>,
}

impl Gradients {
    pub(super) fn new(
        layout: &Arc<Layout>,
        link: &Link,
        device: &Device,
        mine: Range<usize>,
        micro_batches: usize,
    ) -> Self {
        Self(Arc::new(Mutex::new(Sums {
            layout: layout.clone(),
            link: link.clone(),
            device: device.clone(),
            micro_batches,
            remaining: mine,
            next_bucket: 0,
            sums: layout.buckets.iter().map(|_| TreeSum::new(micro_batches)).collect(),
            reductions: Vec::new(),
        })))
    }

    /// Runs the next micro-batch's `backward`. A parameter that it does not reach gets zeros.
    pub fn collect<T>(&self, backward: impl FnOnce(&GradientSink) -> T) -> T {
        let (this, sums) = (self.clone(), self.sums());
        let mut packer = Packer::new(&sums.layout, &sums.device);
        drop(sums);
        packer.during(true, move |bucket| this.push(bucket), backward)
    }

    /// The next bucket of the micro-batch in progress.
    pub(crate) fn push(&self, bucket: Tensor<1>) {
        let Sums { layout, link, micro_batches, remaining, next_bucket, sums, reductions, .. } = &mut *self.sums();
        let sum = &mut sums[*next_bucket];
        sum.push(remaining.start..remaining.start + 1, Flat(bucket));
        if remaining.len() == 1 {
            let (sum, slices) =
                (std::mem::replace(sum, TreeSum::new(0)), layout.buckets[*next_bucket].slices(link.ranks));
            reductions.push(link.reduce_scatter(sum, *micro_batches, slices));
        }
        *next_bucket = (*next_bucket + 1) % sums.len();
        remaining.start += usize::from(*next_bucket == 0);
    }

    #[cfg(feature = "cuda")]
    pub(crate) fn is_at_last_micro_batch(&self) -> bool {
        self.sums().remaining.len() == 1
    }

    /// This rank's slice of each bucket of the global gradient.
    pub(super) fn reduced(self) -> Result<Vec<Option<Tensor<1>>>> {
        std::mem::take(&mut self.sums().reductions).into_iter().map(Pending::wait).collect()
    }

    fn sums(&self) -> MutexGuard<'_, Sums> {
        self.0.lock().expect("a panic ends the rank")
    }
}
