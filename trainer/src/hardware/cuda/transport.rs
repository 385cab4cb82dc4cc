//! Tensors on GPUs over NCCL, which reads and writes Burn's own device memory.
#![allow(unsafe_code)]

use std::ops::Range;
use std::time::Duration;

use burn::backend::Cube;
use burn::tensor::{Device, StreamId, Tensor};
use burn_cubecl::kernel::into_contiguous;
use cubecl::cuda::CudaRuntime;
use cubecl::device_handle::DeviceHandle;
use cubecl::server::ServerStorage;
use cubecl_server::runtime::Runtime;
use cubecl_server::stream::WriteScoped;
use cudarc::driver::sys::CUstream;
use lockstep_collective::nccl::{Nccl, Region};
use lockstep_collective::{Error, Topology, Transport};

use crate::replica::Flat;

type Result<T> = lockstep_collective::Result<T>;
/// cubecl-cuda keeps the name of this type private.
type Server = <CudaRuntime as Runtime>::Server;

/// `broadcast` gives every rank the text of rank 0.
pub fn connect(
    topology: &Topology,
    gpu: usize,
    timeout: Duration,
    broadcast: impl FnOnce(String) -> crate::Result<String>,
) -> crate::Result<Box<dyn Transport<Flat>>> {
    let id = if topology.rank() == 0 { Nccl::new_id()? } else { String::new() };
    let nccl = Nccl::join(&broadcast(id)?, topology, gpu, timeout)?;
    Ok(Box::new(Gpu { nccl, rank: topology.rank(), device: Device::cuda(gpu) }))
}

struct Gpu {
    nccl: Nccl,
    rank: usize,
    device: Device,
}

/// A tensor's memory as CUDA sees it.
struct Pinned {
    region: Region,
    /// Every kernel that writes the tensor is already queued here. All of a rank's tensors share one stream.
    stream: CUstream,
    /// While this lives, the allocator neither reuses nor moves the memory.
    _lease: Box<dyn Send>,
}

fn pin(flat: &Flat) -> Result<Pinned> {
    let unavailable = |cause: &dyn std::fmt::Debug| Error::Nccl(format!("a tensor's memory is unavailable: {cause:?}"));
    let tensor = into_contiguous(flat.0.clone().try_into_primitive::<Cube>().map_err(|cause| unavailable(&cause))?);
    let (binding, id) = (tensor.handle.clone().binding(), StreamId::current());
    let found = DeviceHandle::<Server>::new(tensor.client.service_id().device).submit_blocking(move |server| {
        let lease = server.get_resource(binding, id);
        (lease, server.write_streams().try_stream_mut(&id).map(|stream| stream.sys as usize))
    });
    let (lease, stream) = found.map_err(|cause| unavailable(&cause))?;
    let (lease, stream) = (lease.map_err(|cause| unavailable(&cause))?, stream.ok_or_else(|| unavailable(&id))?);
    let region = Region { address: lease.resource().ptr, length: flat.0.dims()[0] };
    Ok(Pinned { region, stream: stream as CUstream, _lease: Box::new((lease, tensor)) })
}

impl Transport<Flat> for Gpu {
    fn exchange(&mut self, sends: Vec<(usize, Flat)>, due: &[(usize, usize)]) -> Result<Vec<Flat>> {
        let receives: Vec<_> =
            due.iter().map(|&(rank, length)| (rank, Flat(Tensor::empty([length], &self.device)))).collect();
        let pins = sends.iter().chain(&receives).map(|(_, flat)| pin(flat)).collect::<Result<Vec<_>>>()?;
        let regions: Vec<_> =
            sends.iter().chain(&receives).zip(&pins).map(|((rank, _), pin)| (*rank, pin.region)).collect();
        let (outgoing, incoming) = regions.split_at(sends.len());
        // SAFETY: `pins` keeps every region valid until the call returns, and the receiving tensors are new.
        unsafe { self.nccl.exchange(pins[0].stream, outgoing, incoming) }?;
        Ok(receives.into_iter().map(|(_, flat)| flat).collect())
    }

    fn reduces(&self) -> bool {
        true
    }

    fn reduce_in_any_order(&mut self, buffer: Flat, slices: &[Range<usize>]) -> Result<Option<Flat>> {
        let length = slices[self.rank].len();
        let sum = Flat(Tensor::empty([length.max(1)], &self.device));
        let (input, output) = (pin(&buffer)?, pin(&sum)?);
        // SAFETY: both regions are pinned, the slices are those of this buffer, and the new output holds this rank's.
        unsafe { self.nccl.reduce(input.stream, input.region, slices, output.region) }?;
        Ok((length > 0).then_some(sum))
    }
}
