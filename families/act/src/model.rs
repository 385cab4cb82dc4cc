//! ACT as the trainer, `eval` and `serve` see it.

use std::collections::HashMap;

use burn::tensor::{DType, Tensor};
use lockstep_dataset::{Mixture, Sample, Sampling, Scale};
use lockstep_encoders::resnet;
use lockstep_nn::{Parameter, Stage, Weights, values};
use lockstep_policy::actor::{Actor, Signature};
use lockstep_policy::batch::{Batch, DeviceBatch};
use lockstep_policy::convertible::Convertible;
use lockstep_policy::features::Features;
use lockstep_policy::model::{Group, InputLayers, MicroBatch, Model, loss_keys};
use lockstep_store::{Error, Result, require};
use serde_json::{Map, Value};

use crate::batch;
use crate::config::ActConfig;
use crate::network::{Act, BACKBONE};

/// ACT's key in the table `optimizer`.
pub const BACKBONE_LR_RATIO: &str = "backbone_lr_ratio";

pub struct ActModel {
    parameters: Vec<Parameter>,
    network: Act,
}

impl ActModel {
    pub fn new(config: ActConfig) -> Self {
        let mut parameters = Vec::new();
        let network = Act::new(&mut parameters, config);
        Self { parameters, network }
    }

    fn config(&self) -> &ActConfig {
        &self.network.config
    }
}

impl Model for ActModel {
    fn parameters(&self) -> &[Parameter] {
        &self.parameters
    }

    fn sampling(&self) -> Sampling {
        self.signature().sampling()
    }

    fn batch(&self, samples: MicroBatch) -> Batch {
        batch::with_targets(self.config(), samples)
    }

    fn losses(&self, weights: &Weights, batch: &DeviceBatch) -> Tensor<2> {
        self.network.losses(weights, batch)
    }

    fn actor(&self) -> Option<&dyn Actor> {
        Some(self)
    }

    fn lerobot(&self) -> Option<&dyn Convertible> {
        self.config().is_in_lerobot().then_some(self.config())
    }

    fn scale(&self) -> Scale {
        Scale::Linear
    }

    fn has_pretrained(&self) -> bool {
        self.config().cameras > 0 && !self.config().backbone_weights.is_empty()
    }

    fn pretrained(&self) -> Result<HashMap<String, Vec<f32>>> {
        if !self.has_pretrained() {
            return Ok(HashMap::new());
        }
        resnet::read_under(&self.config().backbone_weights, BACKBONE).map_err(|error| match error {
            Error::Invalid(cause) => Error::Invalid(format!("`model.backbone_weights`: {cause}")),
            other => other,
        })
    }

    fn check_fits(&self, mixture: &Mixture) -> Result<()> {
        let ActConfig { state, environment, action, cameras, .. } = *self.config();
        let data = Features::of(mixture);
        require!(
            data.state + data.environment <= state + environment && data.action <= action,
            "the data has {} state and {} action columns, and the model only {} and {action}; leave out \
             `model.state`, `model.environment` and `model.action`, in a new run",
            data.state + data.environment,
            data.action,
            state + environment
        );
        require!(state + environment + cameras > 0, "the model would read no state and no camera; import either");
        mixture.datasets().iter().try_for_each(|dataset| self.sampling().check(dataset))?;
        let tasks = mixture.tasks().len();
        if tasks > 1 {
            tracing::warn!(
                "the data has {tasks} tasks, and ACT reads no prompt: it must tell them apart by what it sees"
            );
        }
        Ok(())
    }

    fn loss_keys(&self) -> Vec<String> {
        loss_keys(if self.config().use_vae { &["total", "l1", "kl"] } else { &["total"] })
    }

    fn stages(&self, compute: DType) -> Vec<Stage> {
        vec![Stage { dim: self.config().dim, heads: self.config().heads, dtype: compute }]
    }

    fn groups(&self, optimizer: &Map<String, Value>) -> Vec<Group> {
        let ratio = optimizer.get(BACKBONE_LR_RATIO).and_then(Value::as_f64).filter(|_| self.config().cameras > 0);
        ratio.map(|lr_ratio| Group { name: BACKBONE, lr_ratio }).into_iter().collect()
    }

    fn input_layers(&self) -> InputLayers {
        InputLayers {
            frames: &["backbone.", "encoder_img_feat_input_proj."],
            text: &[],
            state: &["encoder_robot_state_input_proj.weight", "vae_encoder_robot_state_input_proj.weight"],
            environment: &["encoder_env_state_input_proj.weight"],
            action: &["vae_encoder_action_input_proj.weight"],
        }
    }

    fn size_keys(&self) -> &'static [&'static str] {
        &["dim", "heads", "ffn", "activation", "pre_norm"]
    }

    fn flops_per_sample(&self) -> Option<f64> {
        Some(self.config().flops_per_sample())
    }

    fn activation_bytes(&self, _: &Mixture, compute: DType) -> usize {
        self.config().activation_bytes(compute)
    }
}

impl Actor for ActModel {
    fn signature(&self) -> Signature {
        let config = self.config();
        Signature { images: config.images(), ..Signature::new(config.horizon, config.history, config.width(), 0) }
    }

    fn noise_length(&self) -> usize {
        0
    }

    fn act(&self, weights: &Weights, samples: &[Sample], _noise: Vec<f32>) -> Vec<f32> {
        let config = self.config();
        let batch = batch::observations(config, samples).upload(&weights.device());
        let actions = values(self.network.act(weights, &batch, samples.len()));
        let padding = vec![0.0; config.width() - config.action];
        actions.chunks_exact(config.action).flat_map(|row| row.iter().chain(&padding)).copied().collect()
    }
}
