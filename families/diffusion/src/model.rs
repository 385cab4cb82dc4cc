//! Diffusion Policy as the trainer sees it.

use std::collections::HashMap;
use std::sync::Arc;

use burn::tensor::{DType, Tensor};
use lockstep_dataset::{Mixture, Sampling, Scale};
use lockstep_encoders::resnet;
use lockstep_nn::formula::Formula;
use lockstep_nn::{Parameter, Weights};
use lockstep_policy::actor::Actor;
use lockstep_policy::batch::{Batch, DeviceBatch};
use lockstep_policy::convertible::Convertible;
use lockstep_policy::model::{InputLayers, MicroBatch, Model};
use lockstep_store::Result;

use crate::batch;
use crate::config::DiffusionConfig;
use crate::network::{self, BACKBONE, Network, encoder_names};
use crate::schedule::Schedule;

/// The network, with its loss and its sampler.
pub struct DiffusionModel {
    pub config: DiffusionConfig,
    pub network: Network,
    pub schedule: Schedule,
    parameters: Vec<Parameter>,
}

impl DiffusionModel {
    /// Declares the parameters of a config that has been checked.
    pub fn new(config: DiffusionConfig) -> Self {
        let mut parameters = Vec::new();
        let network = Network::new(&mut parameters, &config);
        Self { schedule: Schedule::new(&config), config, network, parameters }
    }
}

impl Model for DiffusionModel {
    fn parameters(&self) -> &[Parameter] {
        &self.parameters
    }

    /// It trains on whole trajectories, of which a chunk is a part.
    fn sampling(&self) -> Sampling {
        Sampling { horizon: self.config.length(), lead: self.config.lead(), ..self.signature().sampling() }
    }

    fn batch(&self, micro_batch: MicroBatch) -> Batch {
        batch::training(&self.config, &self.schedule, micro_batch)
    }

    fn losses(&self, weights: &Weights, batch: &DeviceBatch) -> Tensor<2> {
        let config = &self.config;
        let sinusoids = batch.rows("sinusoids", config.step_dim);
        let [samples, _] = sinusoids.dims();
        let shape = [samples, config.length(), config.action];
        let [noisy, target, share] = ["noisy", "target", "share"].map(|name| batch.get(name, shape));
        let observed = self.network.observe(config, weights, batch, samples);
        let output = self.network.unet.forward(weights, noisy, sinusoids, observed);
        ((Formula::from(output) - target).square() * share).row_sums().tensor()
    }

    fn actor(&self) -> Option<&dyn Actor> {
        Some(self)
    }

    /// There is at most one step for each timestep.
    fn with_sampler_steps(&self, steps: usize) -> Option<Arc<dyn Model>> {
        let sampler_steps = steps.clamp(1, self.config.timesteps);
        if sampler_steps < steps {
            tracing::warn!(
                "the policy has {sampler_steps} timesteps, so its sampler takes that many steps, not {steps}"
            );
        }
        Some(Arc::new(Self::new(DiffusionConfig { sampler_steps, ..self.config.clone() })))
    }

    fn check_fits(&self, mixture: &Mixture) -> Result<()> {
        self.config.check_fits(mixture)?;
        mixture.datasets().iter().try_for_each(|dataset| self.sampling().check(dataset))?;
        let tasks = mixture.tasks().len();
        if tasks > 1 {
            tracing::warn!("the data has {tasks} tasks, but Diffusion Policy reads no prompt to tell them apart");
        }
        Ok(())
    }

    fn needs_burn_matmul(&self) -> bool {
        false
    }

    fn input_layers(&self) -> InputLayers {
        let action = &["unet.down_modules.0.0.conv1.block.0.weight", "unet.down_modules.0.0.residual_conv.weight"];
        InputLayers { frames: &["rgb_encoder."], action, ..InputLayers::default() }
    }

    fn size_keys(&self) -> &'static [&'static str] {
        &["channels", "kernel", "groups", "step_dim", "film_scale", "keypoints", "backbone_norm", "encoder_per_camera"]
    }

    /// The backward pass takes twice as many as the forward pass.
    fn flops_per_sample(&self) -> Option<f64> {
        Some(3.0 * network::flops(&self.config))
    }

    fn activation_bytes(&self, _mixture: &Mixture, _compute: DType) -> usize {
        network::activation_bytes(&self.config)
    }

    fn has_pretrained(&self) -> bool {
        self.config.cameras > 0 && !self.config.backbone_weights.is_empty()
    }

    fn pretrained(&self) -> Result<HashMap<String, Vec<f32>>> {
        let mut values = HashMap::new();
        for encoder in encoder_names(&self.config).iter().filter(|_| self.has_pretrained()) {
            values.extend(resnet::read_under(&self.config.backbone_weights, &format!("{encoder}.{BACKBONE}"))?);
        }
        Ok(values)
    }

    fn scale(&self) -> Scale {
        Scale::Extremes
    }

    /// LeRobot's needs the robot's state, and a camera or the environment's state.
    fn lerobot(&self) -> Option<&dyn Convertible> {
        let DiffusionConfig { state, environment, cameras, .. } = self.config;
        (state > 0 && environment + cameras > 0).then_some(self)
    }
}
