//! What Burn does not offer of CUDA's streams: events, and copies to a fixed address.
#![allow(unsafe_code)]

use burn::tensor::{Device, StreamId, Tensor};
use cudarc::driver::result as cuda;
use cudarc::driver::sys::{CUevent, CUevent_flags};
use lockstep_models::cuda::{on_stream, on_stream_now};

/// A point in this thread's stream.
pub struct Event {
    /// A `CUevent`, or nothing after a failure, which comes up when the step's losses are read.
    handle: Option<usize>,
    device: Device,
}

fn text(error: cuda::DriverError) -> String {
    error.to_string()
}

fn any_tensor(device: &Device) -> Vec<Tensor<1>> {
    vec![Tensor::empty([1], device)]
}

impl Event {
    pub fn record(device: &Device) -> Event {
        let handle = on_stream_now(any_tensor(device), |stream, _| {
            let event = cuda::event::create(CUevent_flags::CU_EVENT_DEFAULT).map_err(text)?;
            // SAFETY: the event is new, and the stream is Burn's.
            unsafe { cuda::event::record(event, stream.cast()) }.map_err(text).map(|()| event as usize)
        });
        Event { handle, device: device.clone() }
    }

    /// `None` until the GPU has got here.
    pub fn seconds_since(&self, earlier: &Event) -> Option<f64> {
        let (start, end) = earlier.handle.zip(self.handle)?;
        // SAFETY: both events outlive the call.
        let elapsed = move |_, _: &_| Ok(unsafe { cuda::event::elapsed(start as CUevent, end as CUevent) }.ok());
        Some(f64::from(on_stream_now(any_tensor(&self.device), elapsed)??) / 1e3)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: it is not used again.
        self.handle.map(|event| unsafe { cuda::event::destroy(event as CUevent) });
    }
}

/// Has `stream` wait for what this thread has queued so far.
///
/// Burn has a stream wait when it first uses a tensor that is newer than its last wait, and for all that is queued by
/// then. Using the newest tensor now makes that happen now.
pub fn catch_up(stream: StreamId, device: &Device) {
    let newest = any_tensor(device);
    stream.executes(|| on_stream(newest, |_, _| Ok(())));
}

/// Both are f32. All who share `target`'s memory see the new values.
pub fn overwrite(target: &Tensor<1>, source: Tensor<1>) {
    assert_eq!(target.dims(), source.dims());
    let bytes = target.dims()[0] * size_of::<f32>();
    on_stream(vec![target.clone(), source], move |stream, addresses| {
        // SAFETY: both have this many bytes, and stay until the stream is past the copy.
        unsafe { cuda::memcpy_dtod_async(addresses[0], addresses[1], bytes, stream.cast()) }.map_err(text)
    });
}
