//! Collectives on tensors. They run in order on a thread of their own, and so beside the backward pass.

use std::ops::Range;
use std::sync::mpsc::{self, Receiver, Sender};

use burn::tensor::{StreamId, Tensor};
use lockstep_collective::{Buffer, Communicator, TreeSum};

use super::layout::cut;
use crate::{Error, Hardware, Result};

/// Flat f32 values on this rank's device.
#[derive(Clone)]
pub struct Flat(pub Tensor<1>);

impl Buffer for Flat {
    fn slice(&self, range: Range<usize>) -> Self {
        Flat(cut(&self.0, range))
    }

    fn add(self, other: Self) -> Self {
        Flat(self.0 + other.0)
    }

    fn concat(parts: Vec<Self>) -> Self {
        Flat(Tensor::cat(parts.into_iter().map(|part| part.0).collect(), 0))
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

    /// This rank's part of `slices` of the sum of all ranks' `terms`.
    pub(crate) fn reduce_scatter(
        &self,
        mine: TreeSum<Flat>,
        terms: usize,
        slices: Vec<Range<usize>>,
    ) -> Pending<Option<Tensor<1>>> {
        let stream = if self.ranks > 1 { self.side_stream } else { StreamId::current() };
        let beside =
            (self.ranks > 1).then(|| Hardware::hand_over(mine.sums().map(|sum| sum.0.clone()).collect(), stream));
        self.queue(move |communicator| {
            stream.executes(|| {
                let sum = communicator.reduce_scatter(mine, terms, &slices)?.map(|sum| sum.0);
                // An error comes up again when the sum is used.
                beside.map(|device| device.sync());
                Ok(sum)
            })
        })
    }

    /// As [`Link::all_gather`], for rank `to` alone.
    pub(crate) fn gather(&self, mine: Option<Tensor<1>>, lengths: Vec<usize>, to: usize) -> Pending<Option<Tensor<1>>> {
        self.queue(move |communicator| Ok(communicator.gather(mine.map(Flat), &lengths, to)?.map(|whole| whole.0)))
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
