//! A micro-batch as CUDA graphs: one that rounds the weights, and one for each of the model's stages, so that a stage's
//! gradients travel while the next one runs. Graphs read and write fixed addresses, to which new values are copied.
#![allow(unsafe_code)]

use std::sync::{Arc, mpsc};

use burn::tensor::{DType, Device, Graph, Tensor, capture};
use lockstep_models::cuda::failure;
use lockstep_models::{Weights, tensor, values};

use crate::bundle::{Bundle, Unbundler};
use crate::family::Family;
use crate::hardware::cuda::overwrite;
use crate::replica::{CHUNK, Gradients, Packer, by_chunk};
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
        example: &Bundle,
        tell: &dyn Fn(String),
    ) -> Option<&mut Recording> {
        if matches!(self, Graphs::Wanted) && replica.device != Device::flex() {
            *self = match Recording::checked(family, compute, replica, example) {
                Ok(recording) => {
                    tell("CUDA graphs agree with single launches".into());
                    Graphs::Recorded(recording.into())
                }
                Err(cause) => {
                    let detail = failure().map_or(String::new(), |detail| format!(" ({detail})"));
                    tracing::warn!("CUDA graphs {cause}{detail}, so kernels are launched singly, which is slower");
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
    inputs: Unbundler,
}

impl Stages {
    fn run(&self, stage: usize, mut packer: Packer) -> Outcome {
        let (deliver, buckets) = mpsc::channel();
        let deliver = move |bucket| drop(deliver.send(bucket));
        let backward = |sink: &_| self.family.backward(stage, &self.weights, self.inputs.clone(), sink);
        let report = packer.during(stage + 1 == self.count, deliver, backward);
        Outcome { buckets: buckets.try_iter().collect(), report, packer }
    }
}

impl Recording {
    /// Records on zeros, and then holds a replay on real values against single launches, to the bit.
    fn checked(
        family: &Arc<dyn Family>,
        compute: DType,
        replica: &Replica,
        example: &Bundle,
    ) -> Result<Self, &'static str> {
        let (device, count) = (&replica.device, family.stages(compute).len());
        // A new model's heads are zero, and so would be nearly all gradients.
        let ripple =
            tensor((0..CHUNK).map(|index| 0.01 * libm::sinf((index * index) as f32)).collect(), [1, CHUNK], device);
        let rippled = replica.masters.iter().map(|master| (by_chunk(master.clone()) + ripple.clone()).flatten(0, 1));
        let rippled: Vec<_> = rippled.collect();
        let weights = replica.layout.weights(&rippled, compute);
        let real = Stages { family: family.clone(), count, inputs: example.clone().upload(device), weights };
        let mut packer = Packer::new(&replica.layout, device);
        let mut expected = Vec::new();
        for stage in 0..count {
            expected.push(real.run(stage, packer));
            packer = expected[stage].packer.clone();
        }

        let masters: Vec<_> = replica.masters.iter().map(Tensor::zeros_like).collect();
        let (layout, fixed) = (replica.layout.clone(), masters.clone());
        let rounding = record(device, move || layout.weights(&fixed, compute))?;
        let mut fixed = Stages { weights: rounding.output().clone(), ..real.clone() };
        fixed.inputs.all = real.inputs.all.zeros_like();
        let mut recording = Recording { masters, inputs: fixed.inputs.all.clone(), rounding, stages: Vec::new() };
        for stage in 0..count {
            let before = recording.stages.last().map(|graph| graph.output().packer.clone());
            let (fixed, packer) = (fixed.clone(), before.unwrap_or_else(|| Packer::new(&replica.layout, device)));
            recording.stages.push(record(device, move || fixed.run(stage, packer.clone()))?);
        }

        recording.set_weights(&rippled);
        overwrite(&recording.inputs, real.inputs.all);
        let agrees = recording
            .stages
            .iter_mut()
            .zip(expected)
            .all(|(graph, expected)| replay(graph).numbers().eq(expected.numbers()));
        if agrees { Ok(recording) } else { Err("disagree with single launches") }
    }

    pub fn set_weights(&mut self, masters: &[Tensor<1>]) {
        self.masters.iter().zip(masters).for_each(|(fixed, master)| overwrite(fixed, master.clone()));
        replay(&mut self.rounding);
    }

    pub fn run(&mut self, inputs: Bundle, gradients: &Gradients) -> Report {
        overwrite(&self.inputs, inputs.upload(&self.inputs.device()).all);
        let (is_last, stages) = (gradients.is_at_last_micro_batch(), self.stages.len());
        Report::sum(self.stages.iter_mut().enumerate().map(|(stage, graph)| {
            let Outcome { buckets, report, .. } = replay(graph).clone();
            // Those of the stage before. Starting them earlier would hold up this launch.
            gradients.send();
            // Whatever must outlast the next replay is copied.
            buckets.into_iter().for_each(|bucket| gradients.add(if is_last { bucket } else { bucket * 1.0 }));
            if stage + 1 < stages {
                gradients.hand_over();
            }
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
