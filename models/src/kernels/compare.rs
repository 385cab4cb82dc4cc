//! Runs fused operations beside their twins, which work on the CPU in f32 from the same inputs.

use std::sync::Arc;

use burn::tensor::{DType, Device, Tensor};

use super::{AdamStep, Form, Group, Heads, Kernels, Modulation, Pattern, Runs};
use crate::{cast, tensor, values};

#[derive(Clone, Copy, PartialEq)]
pub enum Family {
    Products,
    Rows,
    Attention,
    Optimizer,
}

impl Family {
    pub const ALL: [Family; 4] = [Family::Products, Family::Rows, Family::Attention, Family::Optimizer];

    pub fn name(self) -> &'static str {
        ["products", "norms and GELU", "attention", "AdamW"][self as usize]
    }
}

#[derive(Clone)]
pub struct Trial {
    pub kernels: Kernels,
    pub device: Device,
    pub dtype: DType,
    pub dim: usize,
    pub heads: usize,
    pub tf32: bool,
}

type Results = Vec<(&'static str, Vec<f32>)>;

impl Trial {
    /// The error names the first result that is off.
    pub fn run(&self, family: Family) -> Result<(), String> {
        let twin = Trial { kernels: Kernels::PLAIN, device: Device::flex(), dtype: DType::F32, ..self.clone() };
        // Of the largest value. bf16 has 8 bits, and TF32 11.
        let tolerance = match (family, self.dtype) {
            (Family::Products | Family::Rows | Family::Attention, DType::BF16) => 2e-2,
            (Family::Products, _) if self.tf32 => 2e-3,
            _ => 2e-5,
        };
        for ((name, ours), (_, twin)) in self.results(family).into_iter().zip(twin.results(family)) {
            let allowed = tolerance * twin.iter().fold(0.0, |largest, value| value.abs().max(largest));
            let is_close = |(ours, twin): (&f32, &f32)| (ours - twin).abs() <= allowed;
            assert_eq!(ours.len(), twin.len(), "{name}");
            if let Some(index) = ours.iter().zip(&twin).position(|pair| !is_close(pair)) {
                let (dtype, dim) = (self.dtype.name(), self.dim);
                return Err(format!(
                    "{name} in {dtype} at width {dim} gave {} for the twin's {}",
                    ours[index], twin[index]
                ));
            }
        }
        Ok(())
    }

    pub fn results(&self, family: Family) -> Results {
        let results = match family {
            Family::Products => self.products(),
            Family::Rows => self.rows(),
            Family::Attention => [false, true].into_iter().flat_map(|memory| self.attention(memory)).collect(),
            Family::Optimizer => self.optimizer(),
        };
        results.into_iter().map(|(name, result)| (name, values(result))).collect()
    }

    /// Values from -`height` to `height`, in no pattern. If that is a power of two, bf16 holds them exactly.
    fn noise<const D: usize>(&self, shape: [usize; D], seed: u32, height: f32) -> Tensor<D> {
        let hash = |index: u32| (0..3).fold(index ^ seed << 24, |x, _| (x ^ x >> 15).wrapping_mul(0x9e37_79b1));
        let values = (0..shape.iter().product::<usize>() as u32).map(|index| (hash(index) >> 25) as f32 / 64.0 - 1.0);
        tensor(values.map(|value| value * height).collect(), shape, &self.device)
    }

    /// In the type of the products.
    fn operand<const D: usize>(&self, shape: [usize; D], seed: u32, height: f32) -> Tensor<D> {
        cast(self.noise(shape, seed, height), self.dtype)
    }

    fn products(&self) -> Vec<(&'static str, Tensor<2>)> {
        let (products, rows, outputs) = (self.kernels.products, 109, 3 * self.dim / self.heads + 56);
        // In f32 these need more bits than TF32 has.
        let x = self.operand([rows, self.dim], 1, 1.000_4);
        let (weight, bias) = (self.operand([outputs, self.dim], 2, 0.250_1), self.operand([outputs], 3, 1.0));
        let dy = self.operand([rows, outputs], 4, 1.0);
        vec![
            ("a linear layer", products.linear(x.clone(), weight.clone(), bias.clone())),
            ("a linear layer with GELU", products.linear_gelu(x.clone(), weight.clone(), bias)),
            ("a · bᵀ", products.product(x.clone(), weight.clone(), Form::RightTransposed, self.dtype)),
            ("a · b", products.product(dy.clone(), weight, Form::Plain, self.dtype)),
            ("aᵀ · b", products.product(dy, x, Form::LeftTransposed, DType::F32)),
        ]
    }

    fn rows(&self) -> Vec<(&'static str, Tensor<2>)> {
        let (rows, shape) = (self.kernels.rows, [83 + 6 * 16, self.dim]);
        let by =
            Modulation { table: self.noise([4, 4 * self.dim], 1, 2.0), part: 1, runs: Runs { head: 83, length: 16 } };
        let (x, dx) = (self.noise(shape, 2, 2.0) + 0.5, self.noise(shape, 3, 1.0));
        let (y, dy) = (self.operand(shape, 4, 8.0), self.operand(shape, 5, 1.0));
        let [norm_dx, norm_dtable] = rows.norm_backward(x.clone(), &by, dy.clone());
        let [gate_dy, gate_dtable] = rows.gated_add_backward(y.clone(), &by, dx);
        vec![
            ("column sums", rows.column_sums(y.clone()).unsqueeze()),
            ("GELU", rows.gelu(y.clone())),
            ("GELU's gradient", rows.gelu_backward(y.clone(), dy)),
            ("adaLN", rows.norm(x.clone(), &by, self.dtype)),
            ("adaLN's gradient", norm_dx),
            ("the gradient of adaLN's table", norm_dtable),
            ("a gated sum", rows.gated_add(x, y, &by)),
            ("a gated term's gradient", gate_dy),
            ("the gate's gradient", gate_dtable),
        ]
    }

    /// Two samples of 150 tokens, in spans that end inside tiles. The first 45 of each may be memory.
    fn attention(&self, with_memory: bool) -> Vec<(&'static str, Tensor<2>)> {
        let (length, early, width) = (150, 45, self.dim / self.heads);
        let row = |sample: u32, place| if place < early { 2 * place + sample } else { (place + 105 * sample) + early };
        let rows = (0..2).flat_map(|sample| (0..length).map(move |place| row(sample, place))).collect();
        let mut groups = vec![
            Group { queries: 45..146, keys: vec![0..5, 5..40, 45..146] },
            Group { queries: 146..150, keys: vec![0..5, 70..150] },
        ];
        groups.extend((!with_memory).then(|| Group { queries: 0..45, keys: vec![0..3, 10..40] }));
        let real = tensor(vec![1.0, 1.0, 0.0, 1.0, 1.0, 0.0, 0.0], [7], &self.device);
        let own_rows = 2 * (length - if with_memory { early } else { 0 }) as usize;
        let heads = Heads {
            own: self.operand([own_rows, 3 * self.dim], 1, 2.0),
            memory: with_memory.then(|| self.operand([2 * early as usize, 2 * self.dim], 2, 4.0)),
            gains: [3, 4].map(|seed| self.noise([width], seed, 0.5) + 1.2),
            pattern: Arc::new(Pattern::new(rows, length as usize, groups, Some(real))),
        };
        let attended = self.kernels.attention.attend(&heads);
        let gradients =
            self.kernels.attention.attend_backward(&heads, &attended, self.operand([own_rows, self.dim], 5, 1.0));
        let part = |index: usize| gradients.own.clone().narrow(1, index * self.dim, self.dim);
        let mut results = vec![
            ("attention", attended.mixed),
            ("attention's log sums", attended.log_sums),
            ("the queries' gradient", part(0)),
            ("the keys' gradient", part(1)),
            ("the values' gradient", part(2)),
            ("the gain's gradient", gradients.gain.unsqueeze()),
        ];
        results.extend(gradients.memory.map(|memory| ("the memory's gradient", memory)));
        results
    }

    fn optimizer(&self) -> Vec<(&'static str, Tensor<2>)> {
        let (optimizer, shape) = (self.kernels.optimizer, [7, 1024]);
        let state = [self.noise(shape, 1, 1.0), self.noise(shape, 2, 0.5), self.noise(shape, 3, 0.5).square()];
        let (gradient, rates) = (self.noise(shape, 4, 2.0), self.noise([7, 2], 5, 0.5) + 0.5);
        let step = AdamStep {
            clip: 0.7,
            betas: [0.9, 0.99],
            news: [0.1, 0.01],
            stride: 0.3,
            unbias: 1.5,
            eps: 0.05,
            decay: 0.2,
        };
        let flat = |seed| self.noise([3000], seed, 1.0);
        let of_views = optimizer.add(flat(6).narrow(0, 7, 2000), flat(7).narrow(0, 0, 2000));
        let sums = optimizer.add(of_views, flat(8).narrow(0, 9, 2000)).unsqueeze();
        let [weights, first, second] = optimizer.adamw(state, gradient.clone(), rates, step);
        let squares = optimizer.squares(gradient).unsqueeze();
        vec![
            ("sums", sums),
            ("sums of squares", squares),
            ("the weights", weights),
            ("the first moment", first),
            ("the second moment", second),
        ]
    }
}
