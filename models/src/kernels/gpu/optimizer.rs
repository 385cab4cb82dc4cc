//! The launches of `source/optimizer.cu`.

use burn::tensor::{DType, Tensor};

use super::launch::{Argument, buffer, integers, pack};
use super::{Gpu, Launch, Module};
use crate::kernels::{AdamStep, Optimizer};

/// Warps in a block.
const WARPS: usize = 4;

fn warp_for_each_chunk(kernel: &'static str, [chunks, length]: [usize; 2]) -> Launch {
    let files = &[include_str!("source/optimizer.cu")];
    let module = Module { name: "optimizer", files, dtype: DType::F32, constants: vec![pack(length)] };
    Launch { module, kernel, grid: [chunks.div_ceil(WARPS), 1, 1], block: [32, WARPS], shared_bytes: 0 }
}

impl Optimizer for Gpu {
    fn squares(&self, gradient: Tensor<2>) -> Tensor<1> {
        let shape @ [chunks, length] = gradient.dims();
        let sums = self.empty([1, chunks], DType::F32, &gradient);
        let arguments = [buffer(&sums), buffer(&gradient), integers([chunks]), integers([length])];
        self.run(warp_for_each_chunk("chunk_squares", shape), arguments);
        sums.squeeze_dim(0)
    }

    fn adamw(&self, state: [Tensor<2>; 3], gradient: Tensor<2>, rates: Tensor<2>, step: AdamStep) -> [Tensor<2>; 3] {
        let (shape, AdamStep { clip, betas, news, stride, unbias, eps, decay }) = (gradient.dims(), step);
        let new = [(); 3].map(|()| self.empty(shape, DType::F32, &gradient));
        let step = [clip, betas[0], betas[1], news[0], news[1], stride, unbias, eps, decay].map(f32::to_bits);
        let buffers = new.iter().chain(&state).chain([&gradient, &rates]).map(buffer);
        let numbers = [integers([shape[0]]), integers([shape[1]]), Argument::Words(step.into())];
        self.run(warp_for_each_chunk("adamw", shape), buffers.chain(numbers));
        new
    }
}
