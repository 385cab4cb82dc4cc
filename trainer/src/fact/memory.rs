//! How much memory a rank needs.

use lockstep_models::Parameter;
use lockstep_models::fact::Fact;

use crate::Config;

/// Values that a layer keeps for the backward pass for each token, in multiples of its width and of its hidden width.
const KEPT_OF_WIDTH: usize = 20;
const KEPT_OF_HIDDEN: usize = 2;

pub fn parameter_count(config: &Config) -> usize {
    Fact::new(config.model.clone()).parameters().iter().map(Parameter::elements).sum()
}

/// An estimate of the bytes on one of `ranks` devices, without what the driver and the allocator add.
pub fn peak_bytes(config: &Config, ranks: usize) -> u64 {
    let (model, parameters, compute) = (&config.model, parameter_count(config), config.precision.compute_type().size());
    // The fixed tree holds one partial sum for each of its levels, beside the gradient that is arriving.
    let gradients = 2 + config.batch.micro_batches().div_ceil(ranks).ilog2() as usize;
    // Old and new weights exist together during an update, and Adam's two moments are divided among the ranks.
    let state = parameters * (size_of::<f32>() * (2 + gradients) + compute) + 2 * size_of::<f32>() * parameters / ranks;

    let coarse_tokens = model.blocks * (model.latent[1] * model.latent[2] / 4 + 1 + 2 * model.horizon);
    let force_tokens = model.blocks * (model.horizon + 2 * model.fingers);
    let kept = |tokens: usize, width: usize, hidden: usize, heads: usize| {
        tokens * (KEPT_OF_WIDTH * width + KEPT_OF_HIDDEN * hidden + 2 * heads * coarse_tokens)
    };
    let coarse = model.layers * kept(coarse_tokens, model.dim, model.ffn, model.heads);
    let force = model.force_layers * kept(force_tokens, model.force_dim, model.force_ffn, model.force_heads);
    // Each stage has a backward pass of its own, and only products are in the lower precision.
    let activations = config.batch.micro * size_of::<f32>() * coarse.max(if model.use_force { force } else { 0 });
    (state + activations) as u64
}
