//! Collectives on tensors. They run in order on a thread of their own, and so beside the backward pass.

use std::ops::Range;
use std::sync::mpsc::{self, Receiver, Sender};

use burn::tensor::{Device, StreamId, Tensor};
use lockstep_collective::{Buffer, Communicator, TreeSum};

use super::layout::cut;
use crate::{Error, Result};

/// Flat f32 values on this rank's device.
#[derive(Clone)]
pub struct Flat(pub Tensor<1>);

impl Buffer for Flat {
    fn slice(&self, range: Range<usize>) -> Self {
        Flat(cut(&self.0, range))
    }

    fn add(self, other: Self) -> Self {
        Flat(lockstep_models::optimizer::add(self.0, other.0))
    }

    fn concat(parts: Vec<Self>) -> Self {
        Flat(Tensor::cat(parts.into_iter().map(|part| part.0).collect(), 0))
    }

    /// Only the transports for CPUs sum a slice in parts.
    fn concat_as_made(
        parts: impl Iterator<Item = lockstep_collective::Result<Self>>,
        length: usize,
    ) -> lockstep_collective::Result<Self> {
        crate::hardware::concat_as_made(parts, length)
    }
}

/// Returns whether it succeeded.
type Task = Box<dyn FnOnce(&mut Communicator<Flat>) -> bool + Send>;

#[derive(Clone)]
pub struct Link {
    tasks: Sender<Task>,
    /// The GPU stream on which gradients are summed, beside that of the passes.
    side_stream: StreamId,
    pub(crate) rank: usize,
    pub(crate) ranks: usize,
}

#[must_use]
pub struct Pending<T>(Receiver<lockstep_collective::Result<T>>);

impl<T> Pending<T> {
    pub fn wait(self) -> Result<T> {
        Ok(self.0.recv().map_err(|_| Error::Failed("the link to the other ranks has stopped".into()))??)
    }
}

impl Link {
    /// For a job of one rank.
    pub fn alone() -> Self {
        Self::over(Communicator::alone())
    }

    pub(crate) fn over(mut communicator: Communicator<Flat>) -> Self {
        let (rank, ranks) = (communicator.topology().rank(), communicator.topology().ranks());
        let (tasks, queue) = mpsc::channel::<Task>();
        // After one failure the ranks are out of step, and each further task would only wait for its time-out.
        let serve = move || queue.into_iter().all(|task| task(&mut communicator));
        // On the caller's GPU stream, so that kernels from both threads run in the order in which they were queued.
        let stream = StreamId::current();
        std::thread::spawn(move || stream.executes(serve));
        Self { tasks, side_stream: StreamId::allocate(), rank, ranks }
    }

    /// Lets [`Link::reduce_scatter`] use all that this thread has queued on `device` so far.
    #[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
    pub(crate) fn catch_up(&self, device: &Device) {
        #[cfg(feature = "cuda")]
        if self.ranks > 1 && *device != Device::flex() {
            crate::hardware::cuda::catch_up(self.side_stream, device);
        }
    }

    /// This rank's part of `slices` of the sum of all ranks' `terms`.
    pub(crate) fn reduce_scatter(
        &self,
        mine: TreeSum<Flat>,
        terms: usize,
        slices: Vec<Range<usize>>,
        device: &Device,
    ) -> Pending<Option<Tensor<1>>> {
        let (stream, device) =
            if self.ranks > 1 { (self.side_stream, Some(device.clone())) } else { (StreamId::current(), None) };
        self.queue(move |communicator| {
            stream.executes(|| {
                let sum = communicator.reduce_scatter(mine, terms, &slices)?.map(|sum| sum.0);
                device.inspect(settle);
                Ok(sum)
            })
        })
    }

    /// As [`Link::all_gather`], for rank `to` alone, where any thread may read it.
    pub(crate) fn gather(&self, mine: Option<Tensor<1>>, lengths: Vec<usize>, to: usize) -> Pending<Option<Tensor<1>>> {
        self.queue(move |communicator| {
            let whole = communicator.gather(mine.map(Flat), &lengths, to)?;
            Ok(whole.map(|whole| whole.0).inspect(|whole| settle(&whole.device())))
        })
    }

    /// Waits for all that has been asked of it.
    pub(crate) fn drain(&self) -> Result<()> {
        self.queue(|_| Ok(())).wait()
    }

    /// Every rank's `mine`, joined in rank order. Rank `r` gives `lengths[r]` values.
    pub(crate) fn all_gather(&self, mine: Option<Tensor<1>>, lengths: Vec<usize>) -> Pending<Tensor<1>> {
        self.queue(move |communicator| Ok(communicator.all_gather(mine.map(Flat), &lengths)?.0))
    }

    /// The `length` values that only rank `from` has.
    pub(crate) fn broadcast(&self, values: Option<Tensor<1>>, from: usize, length: usize) -> Pending<Tensor<1>> {
        self.all_gather(values, (0..self.ranks).map(|rank| if rank == from { length } else { 0 }).collect())
    }

    fn queue<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Communicator<Flat>) -> lockstep_collective::Result<T> + Send + 'static,
    ) -> Pending<T> {
        let (reply, pending) = mpsc::channel();
        let task = move |communicator: &mut _| {
            let outcome = work(communicator);
            let succeeded = outcome.is_ok();
            reply.send(outcome).ok();
            succeeded
        };
        // If the thread has stopped, the task is dropped, and `wait` says so.
        self.tasks.send(Box::new(task)).ok();
        Pending(pending)
    }
}

/// Before another GPU stream reads a result. Burn would wait only for its allocation, not for all writes to it.
fn settle(device: &Device) {
    // An error comes up again when the result is used.
    device.sync().ok();
}
