//! Everything that a user can set. `configs/defaults.toml` has the defaults and says what each key means.

mod augmentation;
mod check;
mod exclude;
mod recovery;
mod schedule;
pub mod wandb;

pub use augmentation::AugmentationConfig;
pub use exclude::Excluded;
pub use recovery::RecoveryConfig;
pub use wandb::WandbConfig;

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use validator::Validate;

use schedule::Rewarm;

const MAX_STEPS: u64 = 99_999_999;

/// Keys, and tables of keys, that leave no mark on the weights.
const FREE_TO_CHANGE: [&str; 10] = [
    "device",
    "cuda.graphs",
    "optimizer.max_skips",
    // It follows from a change of `steps`.
    "optimizer.rewarm.",
    "checkpoint.",
    "eval.",
    "collective.",
    "recovery.",
    "logging.",
    "wandb.",
];

/// A run's whole config.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, Validate)]
pub struct Config {
    /// The seed of the first weights, the sample order and the noise.
    pub seed: u64,
    /// The length of the schedule.
    #[validate(range(min = 1, max = MAX_STEPS))]
    pub steps: u64,
    /// What to compute on.
    pub device: DeviceChoice,
    /// The type of the matmuls.
    pub precision: Precision,
    /// Whether gradients are summed in one order on any number of ranks.
    pub deterministic: bool,
    /// The keys of the model's family, with `family` naming that.
    pub model: Value,
    /// Batch sizes.
    #[validate(nested)]
    pub batch: BatchConfig,
    /// AdamW and its schedule.
    #[validate(nested)]
    pub optimizer: OptimizerConfig,
    /// When to save, and what to keep.
    #[validate(nested)]
    pub checkpoint: CheckpointConfig,
    /// Validation during training.
    #[validate(nested)]
    pub eval: EvalConfig,
    /// The exchange of gradients.
    #[validate(nested)]
    pub collective: CollectiveConfig,
    /// Time-outs and restarts.
    #[validate(nested)]
    pub recovery: RecoveryConfig,
    /// The fast paths of GPUs.
    pub cuda: CudaConfig,
    /// How the datasets are used.
    pub data: DataConfig,
    /// Random changes to the images of training samples.
    #[serde(default)]
    #[validate(nested)]
    pub augmentation: AugmentationConfig,
    /// TensorBoard and Prometheus.
    pub logging: LoggingConfig,
    /// Weights & Biases.
    pub wandb: WandbConfig,
}

/// The key `device`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DeviceChoice {
    /// GPUs if there are any.
    Auto,
    /// CPUs.
    Cpu,
    /// GPUs, or else an error.
    Cuda,
}

/// The key `precision`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    /// bf16 on GPUs, and f32 on CPUs.
    Auto,
    /// Mixed precision: bf16 matmuls, and f32 master weights.
    Bf16,
    /// f32 throughout.
    F32,
}

/// The table `batch`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, Validate)]
pub struct BatchConfig {
    /// The samples of one step, on all ranks together.
    #[validate(range(min = 1, max = 65_536))]
    pub global: usize,
    /// The samples of one pass. Gradient accumulation makes up the rest.
    #[validate(range(min = 1, max = 65_536))]
    pub micro: usize,
}

/// The table `optimizer`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, Validate)]
pub struct OptimizerConfig {
    /// The peak learning rate.
    #[validate(range(min = 0.0, max = 1e6))]
    pub lr: f64,
    /// The steps of the linear warm-up.
    pub warmup_steps: u64,
    #[serde(default)]
    pub(crate) cooldown_steps: u64,
    #[validate(range(min = 0.0, max = 1.0))]
    pub(crate) final_lr_ratio: f64,
    /// Adam's decay rates.
    #[validate(custom(function = "check::betas"))]
    pub betas: [f64; 2],
    /// Adam's epsilon.
    #[validate(range(min = 1e-30, max = 1.0))]
    pub eps: f64,
    /// The decoupled weight decay.
    #[validate(range(min = 0.0, max = 100.0))]
    pub weight_decay: f64,
    /// The norm to which the gradient is clipped.
    #[validate(range(min = 1e-30, max = 1e38))]
    pub clip_norm: f64,
    /// The gradient norm above which a step is skipped.
    #[validate(custom(function = "check::norm_limit"))]
    pub skip_grad_norm: NormLimit,
    /// How many skipped steps in a row end the run.
    #[validate(range(min = 1, max = MAX_STEPS))]
    pub max_skips: u64,
    /// The decay of the weights' EMA, or 0 for none.
    #[serde(default)]
    #[validate(range(min = 0.0, max = 0.999_999))]
    pub ema_decay: f64,
    /// Groups of parameters that are not trained.
    #[serde(default)]
    pub freeze: Vec<String>,
    /// No key of the user's: a run sets it when its schedule is made longer.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rewarm: Option<Rewarm>,
    /// The keys that belong to the model's family.
    #[serde(flatten)]
    pub of_family: Map<String, Value>,
}

/// The key `optimizer.skip_grad_norm`. A run stores the number that `"auto"` has come to.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase", expecting = "a number or \"auto\"")]
pub enum NormLimit {
    /// Chosen from the model and the data.
    Auto,
    /// This norm.
    #[serde(untagged)]
    Of(f64),
}

/// The table `checkpoint`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, Validate)]
pub struct CheckpointConfig {
    /// The steps between two checkpoints.
    pub every: u64,
    #[serde(default = "ten_minutes")]
    #[validate(range(min = 0.0, max = 1e7))]
    pub(crate) every_seconds: f64,
    #[validate(range(min = 1, max = 99_999_999))]
    pub(crate) keep_last: usize,
    pub(crate) keep_every: u64,
}

/// Run format 1 has no `every_seconds`.
fn ten_minutes() -> f64 {
    600.0
}

/// The table `eval`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, Validate)]
pub struct EvalConfig {
    /// The steps between two validations, or 0.
    #[serde(default)]
    pub every: u64,
    /// The steps between two monitoring videos, or 0.
    pub video_steps: u64,
    /// The most held-out samples that a validation takes.
    #[validate(range(min = 1, max = 1_000_000))]
    pub validation_samples: usize,
    /// The metric that chooses the best checkpoint. Empty for the model's first.
    #[serde(default)]
    pub best_by: String,
}

/// The table `data`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DataConfig {
    /// Episodes to leave out.
    pub exclude: Vec<Excluded>,
    /// How columns and cameras are matched between datasets.
    #[serde(default)]
    pub match_by: MatchBy,
}

/// The key `data.match_by`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum MatchBy {
    /// By their names.
    #[default]
    Name,
    /// By their positions.
    Place,
}

/// The table `logging`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LoggingConfig {
    pub(crate) tensorboard: bool,
    /// The port or address at which to serve metrics, or empty.
    pub prometheus: String,
}

/// The table `collective`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, Validate)]
pub struct CollectiveConfig {
    /// How long a rank waits for the others.
    #[validate(range(min = 1, max = 86_400))]
    pub timeout_seconds: u64,
    /// The size of a gradient bucket, and of a checkpoint's file.
    #[validate(range(min = 0.0, max = 4096.0))]
    pub bucket_mb: f64,
}

/// The table `cuda`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct CudaConfig {
    /// Whether to use the fused kernels.
    pub fused: bool,
    /// Whether to replay passes as CUDA graphs.
    pub graphs: bool,
    /// Whether f32 matmuls may round to TF32.
    pub tf32: bool,
}

impl LoggingConfig {
    /// `logging.prometheus` as an address, or `None` if it is not one.
    pub fn prometheus_address(&self) -> Option<SocketAddr> {
        let on_loopback = self.prometheus.parse().map(|port| (Ipv4Addr::LOCALHOST, port).into());
        on_loopback.ok().or_else(|| self.prometheus.parse().ok())
    }
}

impl NormLimit {
    const OF_THE_METHOD: f64 = 20.0;
    /// Rare actions, robots with few columns and weights from another robot give healthy norms of 50 and more. They are
    /// clipped like any other.
    const ELSEWHERE: f64 = 1000.0;

    /// Resolves `"auto"`. The method's limit suits only its own model, layout and normalisation, from random weights.
    pub fn settle(&mut self, is_method: bool) {
        if *self == NormLimit::Auto {
            *self = NormLimit::Of(if is_method { Self::OF_THE_METHOD } else { Self::ELSEWHERE });
        }
    }

    /// Whether `"auto"` can have come to this.
    pub fn may_be_auto(self) -> bool {
        [Self::OF_THE_METHOD, Self::ELSEWHERE].contains(&self.value())
    }

    /// The limit as a number.
    pub fn value(self) -> f64 {
        match self {
            NormLimit::Auto => Self::OF_THE_METHOD,
            NormLimit::Of(limit) => limit,
        }
    }
}

impl CheckpointConfig {
    /// The time after a checkpoint from which the next is due, however few steps have passed.
    pub fn interval(&self) -> Option<std::time::Duration> {
        let interval = std::time::Duration::try_from_secs_f64(self.every_seconds).ok();
        interval.filter(|interval| !interval.is_zero() && self.every > 0)
    }

    /// Whether `checkpoint.keep_every` keeps the checkpoint of this step.
    pub fn keeps_for_good(&self, step: u64) -> bool {
        self.keep_every > 0 && step.is_multiple_of(self.keep_every)
    }
}

impl EvalConfig {
    /// Whether training evaluates at all.
    pub fn is_on(&self) -> bool {
        self.every > 0 || self.video_steps > 0
    }
}

impl BatchConfig {
    /// The micro-batches of one step, on all ranks together.
    pub fn micro_batches(&self) -> usize {
        self.global / self.micro
    }

    /// The weight of one sample in the global batch's mean.
    pub fn share(&self) -> f64 {
        1.0 / self.global as f64
    }
}

impl OptimizerConfig {
    /// Whether `optimizer.freeze` covers this parameter.
    pub fn freezes(&self, parameter: &str) -> bool {
        self.freeze.iter().any(|group| is_in_group(group, parameter))
    }
}

/// `coarse.layers.1` has `coarse.layers.1.mlp.fc1.bias`, but nothing of `coarse.layers.10`.
pub fn is_in_group(group: &str, parameter: &str) -> bool {
    let rest = parameter.strip_prefix(group.trim().trim_end_matches(['.', '*']));
    rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}

impl Config {
    /// Whether `device` allows GPUs.
    pub fn may_use_gpu(&self) -> bool {
        self.device != DeviceChoice::Cpu
    }

    /// Whether `device` demands GPUs.
    pub fn needs_gpu(&self) -> bool {
        self.device == DeviceChoice::Cuda
    }

    /// One line for each key that would change the weights if a run begun with `earlier` went on with this config.
    pub fn changes_since(&self, earlier: &Config) -> Vec<String> {
        let earlier = earlier.by_key();
        let then = |key: &String| earlier.get(key).unwrap_or(&Value::Null);
        let changed = self.shaping_weights().into_iter().filter(|(key, value)| then(key) != value);
        changed.map(|(key, value)| format!("{key} was {} and is now {value}", then(&key))).collect()
    }

    /// The values that leave a mark on the weights, by their dotted keys.
    pub fn shaping_weights(&self) -> BTreeMap<String, Value> {
        let mut values = self.by_key();
        values.retain(|key, _| !FREE_TO_CHANGE.iter().any(|free| key.starts_with(free)));
        values
    }

    /// Every value, by its dotted key.
    pub fn by_key(&self) -> BTreeMap<String, Value> {
        by_key(serde_json::to_value(self).expect("a config is plain data"))
    }
}

/// The values in nested tables, by their dotted keys.
pub fn by_key(table: Value) -> BTreeMap<String, Value> {
    let Value::Object(table) = table else { return BTreeMap::new() };
    let mut leaves = BTreeMap::new();
    for (name, value) in table {
        if value.is_object() {
            leaves.extend(by_key(value).into_iter().map(|(key, value)| (format!("{name}.{key}"), value)));
        } else {
            leaves.insert(name, value);
        }
    }
    leaves
}
