//! Sums a step's buckets over this rank's micro-batches, and sends each off as soon as the last one has filled it.

use std::collections::VecDeque;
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
    /// This rank's whole sums that have yet to be sent. The link's stream may use the first `handed_over`.
    finished: VecDeque<TreeSum<Flat>>,
    handed_over: usize,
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
            finished: VecDeque::new(),
            handed_over: 0,
            reductions: Vec::new(),
        })))
    }

    /// Runs the next micro-batch's `backward`. A parameter that it does not reach gets zeros.
    pub fn collect<T>(&self, backward: impl FnOnce(&GradientSink) -> T) -> T {
        let (this, sums) = (self.clone(), self.sums());
        let mut packer = Packer::new(&sums.layout, &sums.device);
        drop(sums);
        let deliver = move |bucket| {
            this.add(bucket);
            this.hand_over();
            this.send();
        };
        packer.during(true, deliver, backward)
    }

    /// The next bucket of the micro-batch in progress.
    pub(crate) fn add(&self, bucket: Tensor<1>) {
        let Sums { remaining, next_bucket, sums, finished, .. } = &mut *self.sums();
        let sum = &mut sums[*next_bucket];
        sum.push(remaining.start..remaining.start + 1, Flat(bucket));
        finished.extend((remaining.len() == 1).then(|| std::mem::replace(sum, TreeSum::new(0))));
        *next_bucket = (*next_bucket + 1) % sums.len();
        remaining.start += usize::from(*next_bucket == 0);
    }

    /// The sums that are finished now will not wait for what the device is given later.
    pub(crate) fn hand_over(&self) {
        let Sums { link, device, finished, handed_over, .. } = &mut *self.sums();
        if std::mem::replace(handed_over, finished.len()) < finished.len() {
            link.catch_up(device);
        }
    }

    /// Starts the exchange of the sums that have been handed over.
    pub(crate) fn send(&self) {
        let Sums { layout, link, device, micro_batches, finished, handed_over, reductions, .. } = &mut *self.sums();
        for sum in finished.drain(..std::mem::take(handed_over)) {
            let slices = layout.buckets[reductions.len()].slices(link.ranks);
            reductions.push(link.reduce_scatter(sum, *micro_batches, slices, device));
        }
    }

    #[cfg(feature = "cuda")]
    pub(crate) fn is_at_last_micro_batch(&self) -> bool {
        self.sums().remaining.len() == 1
    }

    /// This rank's slice of each bucket of the global gradient.
    pub(super) fn reduced(self) -> Result<Vec<Option<Tensor<1>>>> {
        // The link has one stream, so exchanges under way would otherwise wait for the last sums too.
        if !self.sums().finished.is_empty() {
            self.sums().link.drain().ok();
        }
        self.hand_over();
        self.send();
        std::mem::take(&mut self.sums().reductions).into_iter().map(Pending::wait).collect()
    }

    fn sums(&self) -> MutexGuard<'_, Sums> {
        self.0.lock().expect("a panic ends the rank")
    }
}
