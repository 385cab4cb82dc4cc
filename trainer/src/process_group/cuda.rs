//! Collectives on GPUs: each hop is one NCCL group and one kernel, queued on a stream beside that of the passes.
#![allow(unsafe_code)]

use std::sync::{Arc, Mutex};

use burn::tensor::{DType, Device};
use cudarc::driver::sys::{CUevent, CUevent_flags, CUevent_wait_flags, CUstream};
use cudarc::driver::{result as driver, sys};
use lockstep_collective::nccl::{Call, Nccl, Watchdog};
use lockstep_collective::plan::{Area, Hop, Region, Sum};
use lockstep_collective::{Topology, plan, share};
use lockstep_nn::Buffer;
use lockstep_nn::cuda::{Event, Pinned, Queue, tree_sums};
use lockstep_nn::cuda::{Stream, TreeSum};
use lockstep_run::{Error, Result};

use super::{Backend, Download, Downloader, ProcessGroup, Show, Wait, equal_slices};
use crate::hardware::Hardware;

struct Gpu {
    topology: Topology,
    device: Device,
    /// The queue of the passes' stream.
    queue: Queue,
    side: SideStream,
    /// `None` in a job of one rank.
    nccl: Option<Arc<Nccl>>,
    _watchdog: Option<Watchdog>,
    /// Without it, NCCL sums in its own order.
    fixed_order: bool,
    inbox: Mutex<Option<Buffer>>,
    /// What the side stream may be using, and so the passes' stream must not get from the allocator, until they join.
    in_use: Mutex<Vec<Buffer>>,
}

/// A `CUstream`, and the `CUevent` by which it and the passes' stream wait for each other. Both last as long as the process.
#[derive(Clone, Copy)]
struct SideStream {
    stream: usize,
    event: usize,
}

/// A hop's NCCL calls and sums, by device address.
struct Launches {
    calls: Vec<Call>,
    /// The sums, with the length of each.
    sums: Vec<(TreeSum, usize)>,
}

impl ProcessGroup {
    pub(crate) fn on_gpu(
        topology: Topology,
        device: &Device,
        nccl: Option<(Arc<Nccl>, Watchdog)>,
        fixed_order: bool,
    ) -> Result<ProcessGroup> {
        let queue = Queue::of(device);
        let (nccl, watchdog) = nccl.unzip();
        let side = queue.ask(|_| SideStream::new().map_err(text));
        let gpu = Gpu {
            topology: topology.clone(),
            device: device.clone(),
            queue,
            side: side.map_err(Error::of_gpu)?,
            nccl,
            _watchdog: watchdog,
            fixed_order,
            inbox: Mutex::default(),
            in_use: Mutex::default(),
        };
        Ok(ProcessGroup::new(topology, device, gpu))
    }
}

impl SideStream {
    /// Of the highest priority, so that NCCL's blocks do not queue behind those of the passes.
    fn new() -> std::result::Result<SideStream, driver::DriverError> {
        let (mut stream, mut lowest, mut highest) = (std::ptr::null_mut(), 0, 0);
        // SAFETY: both only write their results.
        unsafe {
            sys::cuCtxGetStreamPriorityRange(&mut lowest, &mut highest).result()?;
            let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
            sys::cuStreamCreateWithPriority(&mut stream, flags, highest).result()?;
        }
        let event = driver::event::create(CUevent_flags::CU_EVENT_DISABLE_TIMING)?;
        Ok(SideStream { stream: stream as usize, event: event as usize })
    }

    fn raw(self) -> Stream {
        self.stream as Stream
    }

    /// Has `later` wait for all that `earlier` has been given.
    fn order(self, earlier: Stream, later: Stream) -> std::result::Result<(), String> {
        let (event, flags) = (self.event as CUevent, CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT);
        // SAFETY: all three last as long as the process. A wait refers to the record before it, so one event serves all.
        unsafe {
            driver::event::record(event, earlier.cast())
                .and_then(|()| driver::stream::wait_event(later.cast(), event, flags))
                .map_err(text)
        }
    }
}

impl Launches {
    fn of(hop: &Hop, buffers: &[Buffer], inbox: Option<&Buffer>) -> Launches {
        let address = |Region { area, range }: &Region| match *area {
            Area::Buffer(index) => buffers[index].slice(range.clone()).address(),
            Area::Inbox => inbox.expect("there is room for what a hop receives").slice(range.clone()).address(),
        };
        let send = |(to, at): &(usize, Region)| Call::Send { to: *to, address: address(at), values: at.range.len() };
        let receive =
            |(from, at): &(usize, Region)| Call::Receive { from: *from, address: address(at), values: at.range.len() };
        let sum = |Sum { output, terms }: &Sum| {
            let terms = terms.iter().map(|term| (address(&term.region), term.additions)).collect();
            (TreeSum { output: address(output), terms }, output.range.len())
        };
        Launches {
            calls: hop.sends.iter().map(send).chain(hop.receives.iter().map(receive)).collect(),
            sums: hop.sums.iter().map(sum).collect(),
        }
    }

    fn call(call: Call) -> Launches {
        Launches { calls: vec![call], sums: Vec::new() }
    }

    /// # Safety
    ///
    /// Their memory must stay valid until `stream` is past them.
    unsafe fn queue(self, stream: Stream, nccl: Option<&Nccl>) -> std::result::Result<(), String> {
        if let Some(nccl) = nccl.filter(|_| !self.calls.is_empty()) {
            // SAFETY: the caller vouches for the memory.
            let queued = unsafe { nccl.queue(stream as CUstream, &self.calls) };
            // NCCL keeps its own error, which `check` tells.
            if queued.is_err() {
                return Ok(());
            }
        }
        let (sums, lengths): (Vec<_>, Vec<_>) = self.sums.into_iter().unzip();
        match (&sums[..], &lengths[..]) {
            ([], _) => Ok(()),
            // SAFETY: the caller vouches for the memory.
            ([TreeSum { output, terms }], [length]) if terms.len() == 1 => unsafe {
                driver::memcpy_dtod_async(*output, terms[0].0, length * size_of::<f32>(), stream.cast()).map_err(text)
            },
            _ => {
                assert!(lengths.iter().all(|&length| length == lengths[0]), "ranks have equal slices");
                // SAFETY: as above.
                unsafe { tree_sums(stream, &sums, lengths[0]) }
            }
        }
    }
}

impl Gpu {
    /// Queues them on the side stream, after all that the passes' stream has been given.
    fn beside(&self, launches: Vec<Launches>, buffers: impl IntoIterator<Item = Buffer>) {
        self.in_use.lock().expect("a panic ends the rank").extend(buffers);
        let (side, nccl) = (self.side, self.nccl.clone());
        self.queue.submit(move |passes| {
            side.order(passes, side.raw())?;
            // SAFETY: `in_use` holds their buffers until the streams join.
            launches.into_iter().try_for_each(|launches| unsafe { launches.queue(side.raw(), nccl.as_deref()) })
        });
    }

    /// The buffer for received values. It grows only in the first step.
    fn inbox(&self, length: usize) -> Option<Buffer> {
        let mut inbox = self.inbox.lock().expect("a panic ends the rank");
        if inbox.as_ref().map_or(0, Buffer::length) < length {
            *inbox = Some(Buffer::zeros(length, DType::F32, &self.device));
        }
        inbox.clone()
    }
}

impl Backend for Gpu {
    fn add_up(&self, sum: Sum, buffers: &[Buffer]) {
        let launches = Launches::of(&Hop { sums: vec![sum], ..Hop::default() }, buffers, None);
        let buffers = buffers.to_vec();
        // SAFETY: the buffers live until this is queued, and whatever gets their memory then is behind it in the stream.
        self.queue.submit(move |passes| unsafe { launches.queue(passes, None) }.map(|()| drop(buffers)));
    }

    fn reduce_scatter(&self, buffers: Vec<Buffer>, terms: usize) {
        let rank = self.topology.rank();
        let ranks = self.topology.ranks();
        let length = buffers[0].length();
        if self.fixed_order {
            let hops = plan::reduce_scatter(&self.topology, terms, &equal_slices(&buffers[0], ranks));
            return self.run(hops.into(), buffers);
        }
        if let Some(sum) = plan::add_subtrees(share(terms, ranks, rank), terms, length) {
            self.add_up(sum, &buffers);
        }
        let call = Call::ReduceScatter { address: buffers[0].address(), values: length / ranks };
        self.beside(vec![Launches::call(call)], buffers);
    }

    fn all_gather(&self, buffer: Buffer) {
        let bytes = buffer.length() / self.topology.ranks() * buffer.dtype().size();
        self.beside(vec![Launches::call(Call::AllGather { address: buffer.address(), bytes })], [buffer]);
    }

    fn run(&self, hops: Vec<Hop>, buffers: Vec<Buffer>) {
        let inbox = self.inbox(hops.iter().map(Hop::inbox_length).max().unwrap_or(0));
        let launches = hops.iter().map(|hop| Launches::of(hop, &buffers, inbox.as_ref())).collect();
        self.beside(launches, buffers.into_iter().chain(inbox));
    }

    fn join(&self) -> Result<()> {
        let side = self.side;
        let used = std::mem::take(&mut *self.in_use.lock().expect("a panic ends the rank"));
        if !used.is_empty() {
            self.queue.submit(move |passes| side.order(side.raw(), passes).map(|()| drop(used)));
        }
        self.check()
    }

    fn mark(&self) -> Wait {
        let (side, nccl) = (self.side, self.nccl.clone());
        let event = Event::record_on(&self.queue, move |_| side.raw());
        Box::new(move || {
            let waited = event.wait().map_err(Error::of_gpu);
            check(nccl.as_deref()).and(waited)
        })
    }

    fn check(&self) -> Result<()> {
        check(self.nccl.as_deref())
    }

    fn downloader(self: Arc<Self>, buffers: Vec<Buffer>) -> Result<Box<dyn Downloader>> {
        // The driver allocates no empty memory, and a rank may hold nothing but padding.
        if buffers.is_empty() {
            return Ok(Box::new(buffers));
        }
        let pinned = Pinned::new(&self.queue, buffers.iter().map(Buffer::length).sum()).map_err(Error::of_gpu)?;
        Ok(Box::new(GpuDownloader { gpu: self, buffers, pinned: Arc::new(Some(pinned).into()) }))
    }
}

/// Copies on the side stream, which the passes' stream joins before the next update.
struct GpuDownloader {
    gpu: Arc<Gpu>,
    buffers: Vec<Buffer>,
    /// `None` while a copy is under way, and after one has failed.
    pinned: Arc<Mutex<Option<Pinned>>>,
}

impl Downloader for GpuDownloader {
    fn begin(&mut self, _: Show) -> Option<Download> {
        let (side, buffers, place) = (self.gpu.side, self.buffers.clone(), self.pinned.clone());
        self.gpu.beside(Vec::new(), buffers.clone());
        let pinned = place.lock().expect("a panic ends the rank").take();
        let download = pinned.map(|pinned| pinned.begin_download(buffers.clone(), move |_| side.raw()));
        Some(Box::new(move |show| {
            let download = download.ok_or("an earlier copy to the host has failed".to_owned());
            let show_each = |mut values: &[f32]| {
                for (index, buffer) in buffers.iter().enumerate() {
                    show(index, values.split_off(..buffer.length()).expect("it has room for all"));
                }
            };
            let pinned = download.and_then(|download| download.finish(show_each)).map_err(Error::of_gpu)?;
            *place.lock().expect("a panic ends the rank") = Some(pinned);
            Ok(())
        }))
    }
}

fn check(nccl: Option<&Nccl>) -> Result<()> {
    nccl.map_or(Ok(()), Nccl::check)?;
    Hardware::check_launches()
}

fn text(error: driver::DriverError) -> String {
    error.to_string()
}
