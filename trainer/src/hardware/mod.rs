//! Which processors a job uses, and how its ranks reach one another.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod join;
mod preflight;

use burn::tensor::Device;
use serde::{Deserialize, Serialize};

#[cfg(feature = "cuda")]
pub use cuda::gpu_model;
pub use join::join;
pub use preflight::preflight;

use crate::config::{DeviceChoice, Precision};
use crate::error::require;
use crate::{Config, Result};

#[cfg(not(feature = "cuda"))]
pub fn gpu_model(_: usize) -> Option<(String, u64)> {
    None
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Hardware {
    /// 0 for a job on CPUs.
    pub gpus: usize,
}

impl Hardware {
    /// The visible GPUs if this build can use them, else the CPUs.
    pub fn best() -> Self {
        let gpus = cfg_select! {
            feature = "cuda" => cuda::visible_gpus(),
            _ => 0,
        };
        Self { gpus }
    }

    pub fn choose(config: &Config) -> Result<Self> {
        let hardware = if config.device == DeviceChoice::Cpu { Self { gpus: 0 } } else { Self::best() };
        if config.device == DeviceChoice::Cuda {
            require!(cfg!(feature = "cuda"), "`device` is cuda, but this lockstep was built without `--features cuda`");
            require!(
                hardware.gpus > 0,
                "`device` is cuda, but no GPU is visible; see nvidia-smi and CUDA_VISIBLE_DEVICES"
            );
        }
        Ok(hardware)
    }

    /// Whether the libraries that this many ranks need are there.
    pub fn check_libraries(&self, ranks: usize) -> Result<()> {
        match (self.gpus, ranks) {
            #[cfg(feature = "cuda")]
            (1.., ranks) => cuda::check_libraries(ranks),
            _ => Ok(()),
        }
    }

    /// What `precision = "auto"` means here.
    pub(crate) fn precision(&self) -> Precision {
        if self.gpus > 0 { Precision::Bf16 } else { Precision::F32 }
    }

    /// Ranks share GPUs if there are more of them than GPUs.
    pub fn device(&self, local_rank: usize) -> Device {
        match local_rank.checked_rem(self.gpus) {
            #[cfg(feature = "cuda")]
            Some(gpu) => Device::cuda(gpu),
            _ => Device::flex(),
        }
    }
}
