//! How much memory a rank needs.

use lockstep_models::Parameter;
use lockstep_models::fact::Fact;

use crate::Config;

const F32: usize = size_of::<f32>();
/// Values that a layer keeps for the backward pass for each token, in multiples of its width and of its hidden width.
const KEPT_IN_F32: usize = 2;
const KEPT_OF_WIDTH: usize = 8;
const KEPT_OF_HIDDEN: usize = 2;

pub fn parameter_count(config: &Config) -> usize {
    Fact::new(config.model.clone()).parameters().iter().map(Parameter::elements).sum()
}

/// An estimate of the bytes on one of `ranks` devices, without what the driver and the allocator add.
pub fn peak_bytes(config: &Config, ranks: usize) -> u64 {
    let (model, parameters, compute) = (&config.model, parameter_count(config), config.precision.compute_type().size());
    // The fixed tree holds one partial sum for each of its levels, beside the gradient that is arriving.
    let gradients = 2 + config.batch.micro_batches().div_ceil(ranks).ilog2() as usize;
    // Old and new weights exist together during an update, and a graph has weights and gradients of its own.
    let copies = 2 + gradients + if config.cuda.graphs && config.may_use_gpu() { 2 } else { 0 };
    // Adam's two moments and the average are divided among the ranks.
    let divided = 2 + usize::from(config.optimizer.ema_decay > 0.0);
    let state = parameters * (F32 * copies + compute) + divided * F32 * parameters / ranks;

    let coarse_tokens = model.blocks * (model.latent[1] * model.latent[2] / 4 + 1 + 2 * model.horizon);
    let force_tokens = model.blocks * (model.horizon + 2 * model.fingers);
    let kept =
        |width, hidden, bytes| KEPT_IN_F32 * F32 * width + (KEPT_OF_WIDTH * width + KEPT_OF_HIDDEN * hidden) * bytes;
    let coarse = model.layers * coarse_tokens * kept(model.dim, model.ffn, compute);
    // Each force layer also keeps the memory, normalised, and its keys and values.
    let force = force_tokens * kept(model.force_dim, model.force_ffn, F32) + coarse_tokens * 3 * model.force_dim * F32;
    let activations = config.batch.micro * (coarse + usize::from(model.use_force) * model.force_layers * force);
    (state + activations) as u64
}
