//! A micro-batch's forward and backward passes: launched one operation at a time, or replayed as CUDA graphs.

#[cfg(feature = "cuda")]
mod recording;

use std::sync::Arc;

use burn::tensor::DType;

use crate::bundle::Bundle;
use crate::family::Family;
use crate::replica::Gradients;
use crate::{Config, Replica, Report};

pub struct Passes {
    family: Arc<dyn Family>,
    compute: DType,
    #[cfg(feature = "cuda")]
    graphs: recording::Graphs,
}

/// Runs the passes of one step.
pub type Pass<'a> = Box<dyn FnMut(Bundle, &Gradients) -> Report + 'a>;

impl Passes {
    pub fn new(family: &Arc<dyn Family>, config: &Config) -> Self {
        Self {
            family: family.clone(),
            compute: config.precision.compute_type(),
            #[cfg(feature = "cuda")]
            graphs: recording::Graphs::new(config.cuda.graphs && family.has_fixed_shapes()),
        }
    }

    /// With the replica's weights as they are now. The first step's `example` is what graphs are checked on.
    #[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
    pub fn at(&mut self, replica: &Replica, example: &Bundle, tell: &dyn Fn(String)) -> Pass<'_> {
        #[cfg(feature = "cuda")]
        if let Some(recording) = self.graphs.get(&self.family, self.compute, replica, example, tell) {
            recording.set_weights(&replica.masters);
            return Box::new(|inputs, gradients| recording.run(inputs, gradients));
        }
        let (family, weights) = (&*self.family, replica.weights(self.compute));
        Box::new(move |inputs, gradients| gradients.collect(|sink| family.backward_whole(&weights, inputs, sink)))
    }
}
