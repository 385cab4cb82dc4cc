//! Sums within a GPU's memory, and copies between it and the host.
#![allow(unsafe_code)]

use cudarc::driver::result as cuda;

use super::event::Event;
use super::queue::Queue;
use crate::buffer::Buffer;
use crate::driver::buffers::TreeSum;
use crate::driver::cuda::CUDA;
use crate::driver::stream::{failure, text};
use crate::driver::{Gpu, Stream};

/// Launches `sums`, each of `length` values. It must be called on the device's thread.
///
/// # Safety
///
/// The memory must stay valid until `stream` is past them.
pub unsafe fn tree_sums(stream: Stream, sums: &[TreeSum], length: usize) -> Result<(), String> {
    Gpu { driver: &*CUDA }.tree_sums(stream, sums, length)
}

/// Page-locked f32 values on the host, which a stream copies while the host goes on.
pub struct Pinned {
    queue: Queue,
    address: usize,
    length: usize,
}

impl Pinned {
    /// Allocates `length` values.
    pub fn new(queue: &Queue, length: usize) -> Result<Pinned, String> {
        // SAFETY: it only allocates.
        let allocate =
            |_| unsafe { cuda::malloc_host(length * size_of::<f32>(), 0) }.map(|at| at as usize).map_err(text);
        Ok(Pinned { queue: queue.clone(), address: queue.ask(allocate)?, length })
    }

    /// Queues a copy of `values` to `target`. The stream must be past its last upload, or that would send these too.
    pub fn upload(&mut self, values: &[f32], target: &Buffer) {
        assert!(values.len() == self.length && target.length() == self.length);
        let (from, length, target) = (self.address, self.length, target.clone());
        // SAFETY: it has room for these values, and only the GPU could be reading it.
        unsafe { values.as_ptr().copy_to_nonoverlapping(from as *mut f32, length) };
        self.queue.submit(move |stream| {
            // SAFETY: both sides have this length, and each is freed only in the queue's order.
            unsafe {
                let values = std::slice::from_raw_parts(from as *const f32, length);
                cuda::memcpy_htod_async(target.address(), values, stream.cast()).map_err(text)
            }
        });
    }

    /// Queues a copy of `source`, calls `meanwhile` once the driver has that, and waits for the values.
    pub fn download(&mut self, source: &Buffer, meanwhile: impl FnOnce()) -> Result<&[f32], String> {
        assert_eq!(source.length(), self.length);
        let (to, length, source) = (self.address, self.length, source.clone());
        self.queue.submit(move |stream| {
            // SAFETY: both sides have this length, and nothing reads the host's until the wait below is over.
            let status = unsafe {
                let bytes = length * size_of::<f32>();
                cudarc::driver::sys::cuMemcpyDtoHAsync_v2(to as _, source.address(), bytes, stream.cast())
            };
            status.result().map_err(text)
        });
        let copied = Event::record(&self.queue);
        copied.wait_until_queued()?;
        meanwhile();
        copied.wait()?;
        failure().map_or(Ok(()), Err)?;
        // SAFETY: the copy has written all of it, and the next one needs `&mut self`.
        Ok(unsafe { std::slice::from_raw_parts(to as *const f32, length) })
    }

    /// Queues copies of `sources`, which fill it one after another, on the stream that `choose` gives for the queue's
    /// own. The host does not wait.
    pub fn begin_download(
        self,
        sources: Vec<Buffer>,
        choose: impl Fn(Stream) -> Stream + Copy + Send + 'static,
    ) -> Download {
        assert_eq!(sources.iter().map(Buffer::length).sum::<usize>(), self.length);
        let places =
            Vec::from_iter(sources.iter().map(|source| (source.address(), source.length() * size_of::<f32>())));
        let mut to = self.address;
        self.queue.submit(move |stream| {
            places.into_iter().try_for_each(|(from, bytes)| {
                // SAFETY: the lengths add up to the host's, and the `Download` keeps both sides until the copies are over.
                let status =
                    unsafe { cudarc::driver::sys::cuMemcpyDtoHAsync_v2(to as _, from, bytes, choose(stream).cast()) };
                to += bytes;
                status.result().map_err(text)
            })
        });
        Download { copied: Event::record_on(&self.queue, choose), pinned: Some(self), _sources: sources }
    }
}

/// Copies to the host that are under way.
pub struct Download {
    copied: Event,
    pinned: Option<Pinned>,
    _sources: Vec<Buffer>,
}

impl Download {
    /// Waits for the values on any thread, shows them to `read`, and returns their memory for the next time.
    pub fn finish(mut self, read: impl FnOnce(&[f32])) -> Result<Pinned, String> {
        self.copied.wait()?;
        failure().map_or(Ok(()), Err)?;
        let pinned = self.pinned.take().expect("only this takes it");
        // SAFETY: the copies have written all of it, and the next ones need the `Pinned` itself.
        read(unsafe { std::slice::from_raw_parts(pinned.address as *const f32, pinned.length) });
        Ok(pinned)
    }
}

impl Drop for Download {
    fn drop(&mut self) {
        if self.pinned.is_some() {
            self.copied.wait().ok();
        }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        let address = self.address;
        // SAFETY: the stream is past every copy, and no other will come.
        let free = |stream: Stream| unsafe {
            cuda::stream::synchronize(stream.cast()).and_then(|()| cuda::free_host(address as _)).map_err(text)
        };
        self.queue.ask(free).ok();
    }
}
