//! The smallest family, as the trainer sees it.

use burn::tensor::Tensor;
use lockstep_dataset::{Dataset, HORIZON, Mixture, Sample};
use lockstep_models::mlp::{Mlp, MlpConfig};
use lockstep_models::{Parameter, Weights};

use crate::bundle::{Bundle, Unbundler};
use crate::error::require;
use crate::family::{Family, MicroBatch, Sampling};
use crate::{Config, Result};

/// States and actions are padded to this many columns.
const WIDTH: usize = 64;

pub struct MlpFamily {
    config: Config,
    sizes: [usize; 2],
    model: Mlp,
}

fn sizes(dataset: &Dataset) -> [usize; 2] {
    [dataset.encoder().latent.iter().product::<usize>() + WIDTH, HORIZON * WIDTH]
}

pub fn implied_by(mixture: &Mixture) -> MlpConfig {
    let [inputs, outputs] = sizes(&mixture.datasets()[0]);
    MlpConfig { inputs, outputs, ..MlpConfig::default() }
}

impl MlpFamily {
    pub fn new(config: &Config, model: &MlpConfig) -> Self {
        Self { config: config.clone(), sizes: [model.inputs, model.outputs], model: Mlp::new(model.clone()) }
    }
}

impl Family for MlpFamily {
    fn config(&self) -> &Config {
        &self.config
    }

    fn parameters(&self) -> &[Parameter] {
        self.model.parameters()
    }

    fn check_fits(&self, mixture: &Mixture) -> Result<()> {
        require!(self.sizes == sizes(&mixture.datasets()[0]), "leave out `model.inputs` and `model.outputs`");
        Ok(())
    }

    fn sampling(&self) -> Sampling {
        Sampling { blocks: 1, width: WIDTH, text: false }
    }

    fn loss_keys(&self) -> Vec<String> {
        vec!["loss".into()]
    }

    fn inputs(&self, MicroBatch { samples, .. }: MicroBatch) -> Bundle {
        let is_real = |sample: &Sample| {
            Vec::from_iter((0..HORIZON * WIDTH).map(|at| f32::from(at % WIDTH < sample.action_columns)))
        };
        let mut bundle = Bundle::default();
        bundle.add(samples.iter().flat_map(|sample| [&sample.latent, &sample.state]));
        bundle.add(samples.iter().map(|sample| &sample.target[..HORIZON * WIDTH]));
        bundle.add(samples.iter().map(is_real));
        bundle
    }

    fn losses(&self, weights: &Weights, mut inputs: Unbundler) -> Tensor<2> {
        self.model.losses(weights, inputs.parts())
    }
}
