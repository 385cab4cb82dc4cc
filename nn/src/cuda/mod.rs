//! Running on a real GPU: its libraries, streams and graphs. Until [`start`] has checked the fused kernels, the
//! reference kernels run.

mod event;
mod graph;
pub mod libraries;
mod memory;
mod queue;

pub use crate::driver::Stream;
pub use crate::driver::buffers::TreeSum;
pub use crate::driver::stream::failure;
pub use event::Event;
pub use graph::Graph;
pub use memory::{Download, Pinned, tree_sums};
pub use queue::Queue;

use std::ffi::OsStr;

use burn::tensor::Device;
use sha2::{Digest, Sha256};

use crate::Stage;
use crate::driver::Gpu;
use crate::driver::cuda::CUDA;
use crate::kernels::gpu::SOURCES;
use crate::kernels::gpu::blas::Blas;
use crate::kernels::{Kernels, ON_GPU};
use crate::selfcheck::check;

/// What follows the cause in every error that only the fused kernels have.
pub const WITHOUT_FUSED: &str =
    "`--set cuda.fused=false` goes on with the reference kernels, which are slower and round differently";

/// Compares the fused kernels with the reference kernels at the sizes of `stages`, and uses them from then on. Only a
/// process's first call does anything. With `tf32`, matmuls of f32 may round their operands.
pub fn start(device: &Device, stages: &[Stage], tf32: bool) -> Result<(), String> {
    let chosen = ON_GPU.get_or_init(|| {
        let name = &libraries::cublaslt()?.name;
        let blas = Blas::load(OsStr::new(name), &*CUDA, tf32).map_err(|cause| format!("cannot use {name}: {cause}"))?;
        let gpu = &*Box::leak(Box::new(Gpu { driver: &*CUDA }));
        let fused =
            Kernels { gemm: Box::leak(Box::new(blas)), rows: gpu, attention: gpu, optimizer: gpu, convolution: gpu };
        check(fused, failure, device, stages, tf32).map(|()| Some(fused))
    });
    chosen.as_ref().map(drop).map_err(|cause| format!("{cause}; {WITHOUT_FUSED}"))
}

/// Keeps this process on the reference kernels, if it comes before [`start`].
pub fn decline() {
    ON_GPU.get_or_init(|| Ok(None));
}

/// Whether [`decline`] has kept this process on the reference kernels.
pub fn is_declined() -> bool {
    matches!(ON_GPU.get(), Some(Ok(None)))
}

/// Changes whenever the source of a fused kernel does, or that of the code that plans its launches, and so the order
/// of its sums.
pub fn fingerprint() -> String {
    let launches = [
        include_str!("../kernels/gpu/attention.rs"),
        include_str!("../kernels/attention/tables.rs"),
        include_str!("../kernels/gpu/blas.rs"),
        include_str!("../kernels/gpu/convolution.rs"),
        include_str!("../kernels/gpu/dropout.rs"),
        include_str!("../driver/launch.rs"),
        include_str!("../kernels/gpu/optimizer.rs"),
        include_str!("../kernels/gpu/rows.rs"),
        include_str!("../kernels/gpu/strided.rs"),
        include_str!("../kernels/gpu/windows.rs"),
        include_str!("../kernels/fused.rs"),
        include_str!("../kernels/strided.rs"),
        include_str!("../kernels/totals.rs"),
        include_str!("../formula.rs"),
        include_str!("../residual.rs"),
        include_str!("../shared.rs"),
    ];
    hex::encode(&Sha256::digest(SOURCES.concat() + &launches.concat())[..6])
}
