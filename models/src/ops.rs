//! The differentiable operations that the networks are made of, each one graph node over fused kernels.
//!
//! Burn's own would not do: on CUDA its f32 products become TF32, its GELU pairs the erf forward with the tanh
//! derivative, and its lookups add gradients with atomics, in no fixed order.

use burn::tensor::{DType, Int, Tensor};

use crate::cast;
use crate::kernels::{Form, Heads, Kernels, Modulation, Runs};
use crate::rule::{Input, with_gradient};

/// The value of `x`, through which no gradient flows.
pub fn constant<const D: usize>(x: &Tensor<D>) -> Tensor<D> {
    x.clone().without_autodiff()
}

/// `x` as a matrix with one row for each vector along its last dimension.
pub fn rows<const D: usize>(x: Tensor<D>) -> Tensor<2> {
    let (elements, width) = (x.shape().num_elements(), x.dims()[D - 1]);
    x.reshape([elements / width, width])
}

/// The first `head` rows, and the others.
pub fn split(x: Tensor<2>, head: usize) -> (Tensor<2>, Tensor<2>) {
    let [rows, _] = x.dims();
    (x.clone().narrow(0, 0, head), x.narrow(0, head, rows - head))
}

/// A product of two constants.
pub fn product(a: Tensor<2>, b: Tensor<2>, form: Form) -> Tensor<2> {
    let dtype = a.dtype();
    Kernels::of(&a, dtype).products.product(a, b, form, dtype)
}

fn input<const D: usize>(x: &Tensor<D>) -> Option<Input> {
    Some(Input::of(x))
}

/// `x · weightᵀ + bias` in the weight's type, without the first `skipped` outputs. The weights' gradients are f32.
pub fn linear(x: Tensor<2>, weight: Tensor<2>, bias: Tensor<1>, skipped: usize) -> Tensor<2> {
    let (dtype, [outputs, _]) = (weight.dtype(), weight.dims());
    let (x, kernels) = (cast(x, dtype), Kernels::of(&weight, dtype));
    let (read, learns) = (constant(&x), x.is_autodiff());
    let matrix = constant(&weight).narrow(0, skipped, outputs - skipped);
    let y =
        kernels.products.linear(read.clone(), matrix.clone(), constant(&bias).narrow(0, skipped, outputs - skipped));
    with_gradient([input(&x), input(&weight), input(&bias), None], y, move |dy| {
        let dx = learns.then(|| kernels.products.product(dy.clone(), matrix.clone(), Form::Plain, dtype));
        let dweight = kernels.products.product(dy.clone(), read.clone(), Form::LeftTransposed, DType::F32);
        let dbias = kernels.rows.column_sums(dy);
        [dx.as_ref().and_then(input), input(&after_zeros(dweight, skipped)), input(&after_zeros(dbias, skipped)), None]
    })
}

fn after_zeros<const D: usize>(x: Tensor<D>, zeros: usize) -> Tensor<D> {
    let mut shape = x.dims();
    shape[0] = zeros;
    if zeros == 0 { x } else { Tensor::cat(vec![Tensor::zeros(shape, &x.device()), x], 0) }
}

/// GELU, in its exact form, of a linear layer.
pub fn linear_gelu(x: Tensor<2>, weight: Tensor<2>, bias: Tensor<1>) -> Tensor<2> {
    let kernels = Kernels::of(&weight, weight.dtype());
    if !weight.is_autodiff() {
        return kernels.products.linear_gelu(cast(x, weight.dtype()), weight, bias);
    }
    let y = linear(x, weight, bias, 0);
    let before = constant(&y);
    with_gradient([input(&y), None, None, None], kernels.rows.gelu(before.clone()), move |gradient| {
        [input(&kernels.rows.gelu_backward(before.clone(), gradient)), None, None, None]
    })
}

/// LayerNorm of f32 rows, whose bias is the part that `by` names, and whose gain is the part after that.
pub fn norm(x: Tensor<2>, by: Modulation, output: DType) -> Tensor<2> {
    let (kernels, inputs) = (Kernels::of(&x, output), [input(&x), input(&by.table), None, None]);
    let (x, by) = (constant(&x), Modulation { table: constant(&by.table), ..by });
    with_gradient(inputs, kernels.rows.norm(x.clone(), &by, output), move |gradient| {
        let [dx, dtable] = kernels.rows.norm_backward(x.clone(), &by, gradient);
        [input(&dx), input(&dtable), None, None]
    })
}

/// `x + gate · y`, in f32.
pub fn gated_add(x: Tensor<2>, y: Tensor<2>, gate: Modulation) -> Tensor<2> {
    let kernels = Kernels::of(&x, y.dtype());
    if !y.is_autodiff() {
        return kernels.rows.gated_add(x, y, &gate);
    }
    let inputs = [input(&x), input(&y), input(&gate.table), None];
    let (y, gate) = (constant(&y), Modulation { table: constant(&gate.table), ..gate });
    with_gradient(inputs, kernels.rows.gated_add(constant(&x), y.clone(), &gate), move |gradient| {
        let [dy, dtable] = kernels.rows.gated_add_backward(y.clone(), &gate, gradient.clone());
        [input(&gradient), input(&dy), input(&dtable), None]
    })
}

/// Multi-head attention with RMSNorm on each head's queries and keys. No scores are kept for the backward pass.
pub fn attention(heads: Heads) -> Tensor<2> {
    let (kernels, Heads { own, memory, gains, pattern }) = (Kernels::of(&heads.own, heads.own.dtype()), heads);
    let inputs = [input(&own), memory.as_ref().and_then(input), input(&gains[0]), input(&gains[1])];
    let heads = Heads {
        own: constant(&own),
        memory: memory.as_ref().map(constant),
        gains: gains.each_ref().map(constant),
        pattern,
    };
    let attended = kernels.attention.attend(&heads);
    with_gradient(inputs, attended.mixed.clone(), move |gradient| {
        let gradients = kernels.attention.attend_backward(&heads, &attended, gradient);
        let (dgain, [q_gain, k_gain]) = (gradients.gain * heads.scale(), heads.gains.clone());
        let dmemory = gradients.memory.as_ref().and_then(input);
        [input(&gradients.own), dmemory, input(&(dgain.clone() * k_gain)), input(&(dgain * q_gain))]
    })
}

/// Which row of a table each of `N` places takes.
#[derive(Clone)]
pub struct Choice {
    index: Tensor<1, Int>,
    rows: usize,
}

impl Choice {
    pub fn new(index: Tensor<1, Int>, rows: usize) -> Self {
        Self { index, rows }
    }

    /// `[rows]`: how often each row is taken, where place `n` counts `weight[n]` times.
    pub fn counts(&self, weight: Tensor<1>) -> Tensor<1> {
        (self.one_hot() * weight.unsqueeze()).sum_dim(1).squeeze_dim(1)
    }

    /// From `[rows, d]` to `[N, d]`.
    pub fn of(&self, table: Tensor<2>) -> Tensor<2> {
        let (choice, chosen) = (self.clone(), constant(&table).select(0, self.index.clone()));
        with_gradient([input(&table), None, None, None], chosen, move |gradient| {
            [input(&product(choice.one_hot(), gradient, Form::Plain)), None, None, None]
        })
    }

    /// `[rows, N]`: a product with it sums the gradient in a fixed order.
    fn one_hot(&self) -> Tensor<2> {
        let (rows, [places]) = (self.rows, self.index.dims());
        let row = Tensor::<1, Int>::arange(0..rows as i64, &self.index.device()).reshape([rows, 1]);
        row.expand([rows, places]).equal(self.index.clone().reshape([1, places]).expand([rows, places])).float()
    }
}

/// A flat tensor as rows of this width.
pub fn in_rows(x: Tensor<1>, width: usize) -> Tensor<2> {
    let [elements] = x.dims();
    x.reshape([elements / width, width])
}

/// LayerNorm without a gain or a bias.
pub fn standardised(x: Tensor<2>) -> Tensor<2> {
    let [rows, width] = x.dims();
    let table = crate::tensor([vec![0.0; width], vec![1.0; width]].concat(), [1, 2 * width], &constant(&x).device());
    norm(x, Modulation { table, part: 0, runs: Runs::uniform(rows) }, DType::F32)
}

/// Applies `change` to each run of consecutive rows of `x` and the row of `each` that belongs to that run.
pub fn by_run(x: Tensor<2>, each: Tensor<2>, change: impl FnOnce(Tensor<3>, Tensor<3>) -> Tensor<3>) -> Tensor<2> {
    let ([rows, width], [runs, _]) = (x.dims(), each.dims());
    change(x.reshape([runs, rows / runs, width]), each.unsqueeze_dim(1)).reshape([rows, width])
}

/// For each of `runs`, its rows of each part, one part after another.
pub fn joined<const N: usize>(parts: [Tensor<2>; N], runs: usize) -> Tensor<2> {
    let by_run = |part: Tensor<2>| part.clone().reshape([runs, part.dims()[0] / runs, part.dims()[1]]);
    rows(Tensor::cat(parts.map(by_run).into(), 1))
}
