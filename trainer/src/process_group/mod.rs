//! Collectives on a rank's flat buffers. They run in order beside the passes: on a thread of their own on CPUs, and on
//! a stream of their own on GPUs. All ranks must ask for the same ones in the same order.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;

use std::ops::Range;
use std::sync::Arc;

use burn::tensor::{Device, Tensor};
use lockstep_collective::plan::{Hop, Sum};
use lockstep_collective::{Communicator, Topology, plan};
use lockstep_nn::Buffer;
use lockstep_run::Result;

/// A process group: one rank's end of the collectives.
#[derive(Clone)]
pub struct ProcessGroup {
    backend: Arc<dyn Backend>,
    topology: Topology,
    device: Device,
    pub(crate) rank: usize,
    pub(crate) ranks: usize,
}

/// Each collective begins after all that the caller has computed so far, and the caller goes on at once.
trait Backend: Send + Sync {
    /// Sums local buffers, in order with the caller's own work and not beside it.
    fn add_up(&self, sum: Sum, buffers: &[Buffer]);

    fn reduce_scatter(&self, buffers: Vec<Buffer>, terms: usize);

    fn all_gather(&self, buffer: Buffer);

    fn run(&self, hops: Vec<Hop>, buffers: Vec<Buffer>);

    fn join(&self) -> Result<()>;

    /// Returns a wait, for any thread, for all that has been asked so far.
    fn mark(&self) -> Wait;

    fn check(&self) -> Result<()>;

    fn downloader(self: Arc<Self>, buffers: Vec<Buffer>) -> Result<Box<dyn Downloader>>;
}

/// Shows the host some buffers of f32 as they are between two steps, again and again.
pub(crate) trait Downloader {
    /// On the CPU it calls `show` at once. A GPU copies beside the next passes, and returns the wait for that, which
    /// must be over before the next call.
    fn begin(&mut self, show: Show) -> Option<Download>;
}

/// Gets each buffer's index and values.
pub(crate) type Show<'a> = &'a mut dyn FnMut(usize, &[f32]);
pub(crate) type Download = Box<dyn FnOnce(Show) -> Result<()> + Send>;

type Wait = Box<dyn FnOnce() -> Result<()> + Send>;

/// The result of a gather that is under way.
#[must_use]
pub(crate) struct Pending {
    wait: Wait,
    output: Option<Buffer>,
}

impl Pending {
    /// Waits for the result, which is `None` on the ranks that only gave.
    pub fn wait(self) -> Result<Option<Tensor<1>>> {
        (self.wait)().map(|()| self.output.map(|output| output.view()))
    }
}

impl ProcessGroup {
    /// The group of a job of one rank.
    pub fn alone(device: &Device) -> Result<ProcessGroup> {
        match *device == Device::flex() {
            #[cfg(feature = "cuda")]
            false => ProcessGroup::on_gpu(Topology::new(0, &[1]), device, None, true),
            _ => Ok(ProcessGroup::on_cpu(Communicator::alone())),
        }
    }

    fn new(topology: Topology, device: &Device, backend: impl Backend + 'static) -> ProcessGroup {
        let (rank, ranks) = (topology.rank(), topology.ranks());
        ProcessGroup { backend: Arc::new(backend), topology, device: device.clone(), rank, ranks }
    }

    /// A sum of this rank's own buffers, as part of its computing.
    pub(crate) fn add_up(&self, sum: Sum, buffers: &[Buffer]) {
        self.backend.add_up(sum, buffers);
    }

    /// [`plan::reduce_scatter`] in equal slices.
    pub(crate) fn reduce_scatter(&self, buffers: Vec<Buffer>, terms: usize) {
        if self.ranks > 1 {
            self.backend.reduce_scatter(buffers, terms);
        }
    }

    /// All-gathers in place, from each rank's equal slice.
    pub(crate) fn all_gather(&self, buffer: &Buffer) {
        if self.ranks > 1 {
            self.backend.all_gather(buffer.clone());
        }
    }

    /// What the caller computes from now on sees the collectives' results. On a GPU only its stream waits.
    pub(crate) fn join(&self) -> Result<()> {
        self.backend.join()
    }

    /// The host waits for all collectives.
    pub(crate) fn drain(&self) -> Result<()> {
        self.backend.mark()()
    }

    /// Whether all that a GPU has finished went well.
    pub(crate) fn check(&self) -> Result<()> {
        self.backend.check()
    }

    /// For buffers that only an update changes.
    pub(crate) fn downloader(&self, buffers: Vec<Buffer>) -> Result<Box<dyn Downloader>> {
        self.backend.clone().downloader(buffers)
    }

    /// Every rank's f32 `mine`, joined in rank order on rank `to`. Rank `r` gives `lengths[r]` values.
    pub(crate) fn gather(&self, mine: Buffer, lengths: &[usize], to: usize) -> Pending {
        let output = (to == self.rank).then(|| self.room_for(lengths));
        let hop = plan::gather(self.rank, &one_after_another(lengths), to);
        self.backend.run(vec![hop], std::iter::once(mine).chain(output.clone()).collect());
        Pending { wait: self.backend.mark(), output }
    }

    /// An all-gather of unequal parts, which waits for its result. A rank without values gives `None`.
    pub(crate) fn joined(&self, mine: Option<Tensor<1>>, lengths: &[usize]) -> Result<Tensor<1>> {
        let (all, slices) = (self.room_for(lengths), one_after_another(lengths));
        if let Some(mine) = mine {
            all.slice(slices[self.rank].clone()).write(mine);
        }
        self.backend.run(plan::all_gather(&self.topology, &slices).into(), vec![all.clone()]);
        self.drain().map(|()| all.view())
    }

    /// The `length` values that only rank `from` has.
    pub(crate) fn broadcast(&self, values: Option<Tensor<1>>, from: usize, length: usize) -> Result<Tensor<1>> {
        self.joined(values, &Vec::from_iter((0..self.ranks).map(|rank| if rank == from { length } else { 0 })))
    }

    fn room_for(&self, lengths: &[usize]) -> Buffer {
        Buffer::of(Tensor::empty([lengths.iter().sum::<usize>()], &self.device))
    }
}

fn one_after_another(lengths: &[usize]) -> Vec<Range<usize>> {
    let mut end = 0;
    let slices = lengths.iter().map(|length| {
        end += length;
        end - length..end
    });
    slices.collect()
}

fn equal_slices(buffer: &Buffer, ranks: usize) -> Vec<Range<usize>> {
    assert!(buffer.length().is_multiple_of(ranks));
    one_after_another(&vec![buffer.length() / ranks; ranks])
}
