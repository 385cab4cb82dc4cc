//! The `perf/*` metrics.

use burn::tensor::Device;

use crate::Metrics;
use crate::stopwatch::Phase;

pub struct Speedometer {
    pub samples: usize,
    /// Of one step on one rank, as the model's method counts them.
    pub flops: Option<f64>,
    /// What one rank's processor could do in a second, if that is known.
    pub peak_flops: Option<f64>,
    pub device: Device,
}

impl Speedometer {
    /// The keys are without their `perf/`.
    pub fn read(&self, step_seconds: f64, phases: [f64; 4]) -> Metrics {
        let mut metrics = Metrics::from_iter([("step_seconds".into(), step_seconds.into())]);
        metrics
            .extend(Phase::NAMES.iter().zip(phases).map(|(name, seconds)| (format!("{name}_seconds"), seconds.into())));
        let rate = self.flops.map(|flops| flops / step_seconds);
        metrics.insert("samples_per_second".into(), (self.samples as f64 / step_seconds).into());
        metrics.extend(rate.map(|rate| ("tflops_per_rank".into(), (rate / 1e12).into())));
        metrics.extend(rate.zip(self.peak_flops).map(|(rate, peak)| ("mfu".into(), (rate / peak).into())));
        let bytes = self.device.memory_pool_usage().map(|usage| usage.bytes_reserved).or_else(peak_resident_bytes);
        metrics.extend(bytes.map(|bytes| ("peak_memory_mib".into(), (bytes >> 20).into())));
        metrics
    }
}

pub fn peak_resident_bytes() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kib = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"))?;
    Some(kib.trim().parse::<u64>().ok()? << 10)
}
