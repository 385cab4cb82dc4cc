//! The fused operations on a real GPU. Until [`start`] has checked them, their twins run.

mod driver;
mod stream;

use std::ffi::OsStr;
use std::sync::{LazyLock, OnceLock};

use burn::tensor::Device;

pub use stream::{failure, on_stream, on_stream_now};

use super::{Blas, Gpu};
use crate::Stage;
use crate::kernels::Kernels;
use crate::kernels::compare::{Family, Trial};
use driver::Cuda;

const BLAS: &str = "libcublasLt.so.13";

static CUDA: LazyLock<Cuda> = LazyLock::new(Cuda::default);
static CHECKED: OnceLock<(Kernels, Vec<String>)> = OnceLock::new();

/// Compares each family of fused operations with its twins at the sizes of `stages`, and from then on uses those that
/// agree. Returns what is wrong with the others. Only a process's first call does anything. With `tf32`, products of f32 may round their operands.
pub fn start(device: &Device, stages: &[Stage], tf32: bool) -> &'static [String] {
    let (_, faults) = CHECKED.get_or_init(|| {
        let (gpu, mut kernels) = (&*Box::leak(Box::new(Gpu { driver: &*CUDA })), Kernels::PLAIN);
        let mut adopt = |family: Family, with: Result<Kernels, String>| -> Result<(), String> {
            let candidate = Kernels::PLAIN.taking(family, with?);
            for &Stage { dim, heads, dtype } in stages {
                let outcome = Trial { kernels: candidate, device: device.clone(), dtype, dim, heads, tf32 }.run(family);
                failure().map_or(outcome, Err)?;
            }
            kernels = kernels.taking(family, candidate);
            Ok(())
        };
        let ours = Kernels { rows: gpu, attention: gpu, optimizer: gpu, ..Kernels::PLAIN };
        let faults = Family::ALL.into_iter().filter_map(|family| {
            let with = if family == Family::Products { with_blas(tf32) } else { Ok(ours) };
            adopt(family, with).err().map(|fault| format!("fused {}: {fault}", family.name()))
        });
        let faults = faults.collect();
        (kernels, faults)
    });
    faults
}

fn with_blas(tf32: bool) -> Result<Kernels, String> {
    let blas = Blas::load(OsStr::new(BLAS), &*CUDA, tf32);
    let blas = blas.map_err(|_| format!("cannot load {BLAS}; add its folder to LD_LIBRARY_PATH"))?;
    Ok(Kernels { products: Box::leak(Box::new(blas)), ..Kernels::PLAIN })
}

pub(in crate::kernels) fn checked_kernels() -> Option<Kernels> {
    CHECKED.get().map(|(kernels, _)| *kernels)
}
