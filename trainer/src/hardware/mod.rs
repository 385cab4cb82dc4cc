//! Which processors a job uses, and how its ranks reach one another.

#[cfg(feature = "cuda")]
mod cuda;
mod tcp;

use std::time::Duration;

use burn::tensor::Device;
use lockstep_collective::{Communicator, Topology};
use serde::{Deserialize, Serialize};

use crate::config::{DeviceChoice, Precision};
use crate::error::require;
use crate::{Config, Job, Link, Result, Supervisor};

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

    pub(crate) fn choose(config: &Config) -> Result<Self> {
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
    pub(crate) fn check_libraries(&self, ranks: usize) -> Result<()> {
        match (self.gpus, ranks) {
            #[cfg(feature = "cuda")]
            (1.., ranks) => cuda::check_libraries(ranks),
            _ => Ok(()),
        }
    }

    /// Fixes the precision, so that a resume on other hardware is seen to be a change.
    pub(crate) fn settle(&self, mut config: Config) -> Config {
        if config.precision == Precision::Auto {
            config.precision = if self.gpus > 0 { Precision::Bf16 } else { Precision::F32 };
        }
        config
    }

    /// Ranks share GPUs if there are more of them than GPUs.
    pub fn device(&self, local_rank: usize) -> Device {
        match local_rank.checked_rem(self.gpus) {
            #[cfg(feature = "cuda")]
            Some(gpu) => Device::cuda(gpu),
            _ => Device::flex(),
        }
    }

    pub(crate) fn join(&self, job: &Job, rank: usize, supervisor: &dyn Supervisor) -> Result<Link> {
        if job.ranks == 1 {
            return Ok(Link::alone());
        }
        let topology = Topology::new(rank, &[job.ranks]);
        let timeout = Duration::from_secs(job.config.collective.timeout_seconds);
        let transport = match topology.local_rank().checked_rem(self.gpus) {
            #[cfg(feature = "cuda")]
            Some(gpu) => cuda::connect(&topology, gpu, timeout, supervisor)?,
            _ => tcp::connect(rank, &job.secret, timeout, supervisor)?,
        };
        Ok(Link::over(Communicator::new(topology, transport, job.config.deterministic)))
    }
}
