//! Collectives on CPUs, on a thread that holds the rank's TCP or MPI communicator.

use std::sync::mpsc::Sender;
use std::sync::{Arc, mpsc};

use burn::tensor::Device;
use lockstep_collective::Communicator;
use lockstep_collective::plan::{Hop, Sum};
use lockstep_nn::Buffer;
use lockstep_run::Result;

use super::{Backend, Download, Downloader, ProcessGroup, Show, Wait, equal_slices};

type Work = Box<dyn FnOnce(&mut Communicator, &mut [&mut [f32]]) -> lockstep_collective::Result<()> + Send>;

enum Task {
    Run(Vec<Buffer>, Work),
    /// Asks how all before it went.
    Mark(Sender<lockstep_collective::Result<()>>),
}

struct Cpu {
    tasks: Sender<Task>,
    ranks: usize,
}

impl ProcessGroup {
    pub(crate) fn on_cpu(mut communicator: Communicator) -> ProcessGroup {
        let topology = communicator.topology().clone();
        let (tasks, queue) = mpsc::channel();
        std::thread::spawn(move || {
            let mut outcome = Ok(());
            for task in queue {
                match task {
                    // After one failure the ranks are out of step, and each further task would only wait for its time-out.
                    Task::Run(buffers, work) => {
                        outcome =
                            outcome.and_then(|()| with_values(&buffers, |values| work(&mut communicator, values)));
                    }
                    Task::Mark(reply) if outcome.is_ok() => drop(reply.send(Ok(()))),
                    Task::Mark(reply) => return drop(reply.send(outcome)),
                }
            }
        });
        let ranks = topology.ranks();
        ProcessGroup::new(topology, &Device::flex(), Cpu { tasks, ranks })
    }
}

fn with_values<T>(buffers: &[Buffer], work: impl FnOnce(&mut [&mut [f32]]) -> T) -> T {
    let mut locked: Vec<_> = buffers.iter().map(Buffer::lock).collect();
    work(&mut Vec::from_iter(locked.iter_mut().map(|values| &mut **values)))
}

impl Cpu {
    fn queue(&self, task: Task) {
        // If the thread has stopped, the task is dropped, and the next wait says so.
        self.tasks.send(task).ok();
    }
}

impl Backend for Cpu {
    fn add_up(&self, sum: Sum, buffers: &[Buffer]) {
        with_values(buffers, |values| sum.add_up(values));
    }

    fn reduce_scatter(&self, buffers: Vec<Buffer>, terms: usize) {
        let slices = equal_slices(&buffers[0], self.ranks);
        let work: Work = Box::new(move |communicator, values| communicator.reduce_scatter(values, terms, &slices));
        self.queue(Task::Run(buffers, work));
    }

    fn all_gather(&self, buffer: Buffer) {
        let slices = equal_slices(&buffer, self.ranks);
        let work: Work = Box::new(move |communicator, values| communicator.all_gather(values[0], &slices));
        self.queue(Task::Run(vec![buffer], work));
    }

    fn run(&self, hops: Vec<Hop>, buffers: Vec<Buffer>) {
        let work: Work =
            Box::new(move |communicator, values| hops.iter().try_for_each(|hop| communicator.run(hop, values)));
        self.queue(Task::Run(buffers, work));
    }

    fn join(&self) -> Result<()> {
        self.mark()()
    }

    fn mark(&self) -> Wait {
        let (reply, outcome) = mpsc::channel();
        self.queue(Task::Mark(reply));
        Box::new(move || Ok(outcome.recv().map_err(|_| lockstep_collective::Error::Stopped)??))
    }

    fn check(&self) -> Result<()> {
        Ok(())
    }

    fn downloader(self: Arc<Self>, buffers: Vec<Buffer>) -> Result<Box<dyn Downloader>> {
        Ok(Box::new(buffers))
    }
}

impl Downloader for Vec<Buffer> {
    fn begin(&mut self, show: Show) -> Option<Download> {
        self.iter().enumerate().for_each(|(index, buffer)| show(index, &buffer.lock()));
        None
    }
}
