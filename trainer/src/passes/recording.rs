//! A micro-batch as CUDA graphs: one that rounds the weights, and one for each of the model's stages, so that a stage's
//! gradients travel while the next one runs. Graphs read and write fixed addresses, to which new values are copied.
#![allow(unsafe_code)]

use std::sync::{Arc, mpsc};

use burn::tensor::{DType, Device, Graph, Tensor, capture};
use lockstep_models::{Weights, values};

use super::upload;
use crate::family::Family;
use crate::hardware::cuda::overwrite;
use crate::replica::{Gradients, Packer};
use crate::{Replica, Report};

pub enum Graphs {
    Wanted,
    Recorded(Box<Recording>),
    Unused,
}

impl Graphs {
    pub fn new(wanted: bool) -> Self {
        if wanted { Graphs::Wanted } else { Graphs::Unused }
    }

    /// The first call records. No other thread may use the GPU meanwhile.
    pub fn get(
        &mut self,
        family: &Arc<dyn Family>,
        compute: DType,
        replica: &Replica,
        example: &[f32],
        tell: &dyn Fn(String),
    ) -> Option<&mut Recording> {
        if matches!(self, Graphs::Wanted) && replica.device != Device::flex() {
            *self = match Recording::checked(family, compute, replica, example) {
                Ok(recording) => {
                    tell("CUDA graphs agree with single launches".into());
                    Graphs::Recorded(recording.into())
                }
                Err(cause) => {
                    tracing::warn!("CUDA graphs {cause}, so kernels are launched singly, which is slower");
                    Graphs::Unused
                }
            };
        }
        if let Graphs::Recorded(recording) = self { Some(recording) } else { None }
    }
}

type Recorded<T> = Graph<T, Box<dyn FnMut() -> T>>;

pub struct Recording {
    masters: Vec<Tensor<1>>,
    inputs: Tensor<1>,
    rounding: Recorded<Weights>,
    stages: Vec<Recorded<Outcome>>,
}

/// Of one stage.
#[derive(Clone)]
struct Outcome {
    buckets: Vec<Tensor<1>>,
    report: Report,
    /// With the gradients of a bucket that the next stage completes.
    packer: Packer,
}

#[derive(Clone)]
struct Stages {
    family: Arc<dyn Family>,
    count: usize,
    weights: Weights,
    inputs: Tensor<1>,
}

impl Stages {
    fn run(&self, stage: usize, mut packer: Packer) -> Outcome {
        let (deliver, buckets) = mpsc::channel();
        let deliver = move |bucket| drop(deliver.send(bucket));
        let backward = |sink: &_| self.family.backward(stage, &self.weights, &self.inputs, sink);
        let report = packer.during(stage + 1 == self.count, deliver, backward);
        Outcome { buckets: buckets.try_iter().collect(), report, packer }
    }
}

impl Recording {
    /// Records on zeros, and then holds a replay on the real values against single launches, to the bit.
    fn checked(
        family: &Arc<dyn Family>,
        compute: DType,
        replica: &Replica,
        example: &[f32],
    ) -> Result<Self, &'static str> {
        let (device, weights, count) = (&replica.device, replica.weights(compute), family.stages(compute).len());
        let real = Stages { family: family.clone(), count, inputs: upload(example.to_vec(), &weights), weights };
        let mut packer = Packer::new(&replica.layout, device);
        let mut expected = Vec::new();
        for stage in 0..count {
            expected.push(real.run(stage, packer));
            packer = expected[stage].packer.clone();
        }

        let masters: Vec<_> = replica.masters.iter().map(Tensor::zeros_like).collect();
        let (layout, fixed) = (replica.layout.clone(), masters.clone());
        let rounding = record(device, move || layout.weights(&fixed, compute))?;
        let fixed = Stages { weights: rounding.output().clone(), inputs: real.inputs.zeros_like(), ..real.clone() };
        let mut recording = Recording { masters, inputs: fixed.inputs.clone(), rounding, stages: Vec::new() };
        for stage in 0..count {
            let before = recording.stages.last().map(|graph| graph.output().packer.clone());
            let (fixed, packer) = (fixed.clone(), before.unwrap_or_else(|| Packer::new(&replica.layout, device)));
            recording.stages.push(record(device, move || fixed.run(stage, packer.clone()))?);
        }

        recording.set_weights(replica);
        overwrite(&recording.inputs, real.inputs);
        let agrees = recording
            .stages
            .iter_mut()
            .zip(expected)
            .all(|(graph, expected)| replay(graph).numbers().eq(expected.numbers()));
        if agrees { Ok(recording) } else { Err("disagree with single launches") }
    }

    pub fn set_weights(&mut self, replica: &Replica) {
        self.masters.iter().zip(&replica.masters).for_each(|(fixed, master)| overwrite(fixed, master.clone()));
        replay(&mut self.rounding);
    }

    pub fn run(&mut self, inputs: Vec<f32>, gradients: &Gradients) -> Report {
        overwrite(&self.inputs, upload(inputs, self.rounding.output()));
        let is_last = gradients.is_at_last_micro_batch();
        Report::sum(self.stages.iter_mut().map(|graph| {
            let Outcome { buckets, report, .. } = replay(graph).clone();
            // Whatever must outlast the next replay is copied.
            buckets.into_iter().for_each(|bucket| gradients.push(if is_last { bucket } else { bucket * 1.0 }));
            Report { losses: report.losses * 1.0, counts: report.counts.map(|counts| counts * 1.0) }
        }))
    }
}

impl Outcome {
    fn numbers(&self) -> impl Iterator<Item = Vec<f32>> {
        let tensors = self.buckets.iter().chain(&self.report.counts).cloned();
        tensors.chain([self.report.losses.clone().flatten(0, 1)]).map(values)
    }
}

fn record<T>(device: &Device, work: impl FnMut() -> T + 'static) -> Result<Recorded<T>, &'static str> {
    let graph: Recorded<T> = capture(device, Box::new(work));
    if graph.is_hardware() { Ok(graph) } else { Err("could not be recorded") }
}

fn replay<T>(graph: &mut Recorded<T>) -> &T {
    // SAFETY: the graph's closure owns all that it reads. Its inputs are written, and its outputs read, on this
    // thread's stream, but for the last micro-batch's buckets, and the link is done with those before the step ends.
    unsafe { graph.replay() }
}
