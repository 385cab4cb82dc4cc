//! Collects a step's gradients into buckets, and sends each off as soon as this rank's last pass has filled it.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};

use burn::tensor::{Device, Tensor};
use lockstep_collective::TreeSum;
use lockstep_models::GradientSink;

use super::layout::Layout;
use super::link::{Flat, Link, Pending};
use crate::Result;

pub struct Gradients(Arc<Mutex<Collector>>);

struct Collector {
    layout: Arc<Layout>,
    link: Link,
    device: Device,
    micro_batches: usize,
    /// This rank's micro-batches, from the one in progress on.
    remaining: Range<usize>,
    arrived: Vec<Option<Tensor<1>>>,
    /// Buckets close in one order on every rank, whatever order their gradients arrive in.
    next_bucket: usize,
    sums: Vec<TreeSum<Flat>>,
    reductions: Vec<Pending<Option<Tensor<1>>>>,
}

impl Gradients {
    pub fn new(layout: &Arc<Layout>, link: &Link, device: &Device, mine: Range<usize>, micro_batches: usize) -> Self {
        Self(Arc::new(Mutex::new(Collector {
            layout: layout.clone(),
            link: link.clone(),
            device: device.clone(),
            micro_batches,
            remaining: mine,
            arrived: vec![None; layout.parameters.len()],
            next_bucket: 0,
            sums: layout.buckets.iter().map(|_| TreeSum::new(micro_batches)).collect(),
            reductions: Vec::new(),
        })))
    }

    /// Runs the next micro-batch's `backward`. A parameter that it does not reach gets zeros.
    pub fn pass<T>(&self, backward: impl FnOnce(&GradientSink) -> T) -> T {
        let shared = Gradients(self.0.clone());
        let sink: GradientSink = Arc::new(move |parameter, gradient| shared.collector().receive(parameter, gradient));
        let output = backward(&sink);
        let mut collector = self.collector();
        while collector.next_bucket < collector.sums.len() {
            collector.close_bucket();
        }
        collector.next_bucket = 0;
        collector.remaining.start += 1;
        output
    }

    /// This rank's slice of each bucket of the global gradient.
    pub fn reduced(self) -> Result<Vec<Option<Tensor<1>>>> {
        std::mem::take(&mut self.collector().reductions).into_iter().map(Pending::wait).collect()
    }

    fn collector(&self) -> MutexGuard<'_, Collector> {
        self.0.lock().expect("a panic ends the rank")
    }
}

impl Collector {
    fn receive(&mut self, parameter: usize, gradient: Tensor<1>) {
        self.arrived[parameter] = Some(gradient);
        while let Some(bucket) = self.layout.buckets.get(self.next_bucket)
            && bucket.members.iter().all(|&member| self.arrived[member].is_some())
        {
            self.close_bucket();
        }
    }

    fn close_bucket(&mut self) {
        let (bucket, sum) = (&self.layout.buckets[self.next_bucket], &mut self.sums[self.next_bucket]);
        let gradient = self.layout.pack(bucket, &self.device, |member| self.arrived[member].take());
        sum.push(self.remaining.start..self.remaining.start + 1, Flat(gradient));
        if self.remaining.len() == 1 {
            let sum = std::mem::replace(sum, TreeSum::new(0));
            self.reductions.push(self.link.reduce_scatter(sum, self.micro_batches, bucket.slices(self.link.ranks)));
        }
        self.next_bucket += 1;
    }
}
