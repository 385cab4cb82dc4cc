//! The differentiable operations that the networks are made of, each one graph node.
//!
//! Burn's own would not do: on CUDA its f32 products become TF32, its GELU pairs the erf forward with the tanh
//! derivative, and its lookups add gradients with atomics, in no fixed order.

#[cfg(feature = "cuda")]
mod cuda;
mod host;
mod plain;
mod rule;
#[cfg(test)]
mod tests;

use burn::tensor::{DType, Int, Tensor};

pub use rule::{Input, with_gradient};

/// Inside the root of every norm.
const NORM_EPS: f32 = 1e-6;

/// Added to the score of a key that a query may not see.
pub const HIDDEN: f32 = -1e30;

/// Runs a row-wise function as a vectorised loop on a CPU, and as its twin of plain Burn operations elsewhere.
macro_rules! kernel {
    ($name:ident($first:expr $(, $rest:expr)*)) => {{
        let first = $first;
        if host::holds(&first) { host::$name(first $(, $rest)*) } else { plain::$name(first $(, $rest)*) }
    }};
}

pub fn cast<const D: usize>(x: Tensor<D>, dtype: DType) -> Tensor<D> {
    if x.dtype() == dtype { x } else { x.cast(dtype) }
}

pub fn widen<const D: usize>(x: Tensor<D>) -> Tensor<D> {
    cast(x, DType::F32)
}

/// The value of `x`, through which no gradient flows.
pub fn constant<const D: usize>(x: &Tensor<D>) -> Tensor<D> {
    x.clone().without_autodiff()
}

/// `x` as a matrix with one row for each vector along its last dimension.
pub fn rows<const D: usize>(x: Tensor<D>) -> Tensor<2> {
    let (elements, width) = (x.shape().num_elements(), x.dims()[D - 1]);
    x.reshape([elements / width, width])
}

/// The matrix product of two constants. In f32 it is true f32 on every device.
pub fn product<const D: usize>(a: Tensor<D>, b: Tensor<D>) -> Tensor<D> {
    #[cfg(feature = "cuda")]
    if a.dtype() == DType::F32 && !host::holds(&a) {
        return cuda::exact_product(a, b);
    }
    a.matmul(b)
}

/// `x · weightᵀ + bias` over the last dimension, in the weight's type.
pub fn linear<const D: usize>(x: Tensor<D>, weight: Tensor<2>, bias: Tensor<1>) -> Tensor<D> {
    let x = cast(x, weight.dtype());
    let (input, matrix) = (rows(constant(&x)), constant(&weight));
    let (input_shape, input_learns, [outputs, _]) = (x.dims(), x.is_autodiff(), matrix.dims());
    let mut shape = input_shape;
    shape[D - 1] = outputs;
    let y = product(input.clone(), matrix.clone().transpose()) + constant(&bias).unsqueeze();
    with_gradient(
        [Some(Input::of(&x)), Some(Input::of(&weight)), Some(Input::of(&bias))],
        y.reshape(shape),
        move |dy| {
            let dy = rows(dy);
            let dx = input_learns.then(|| Input::of(&product(dy.clone(), matrix.clone()).reshape(input_shape)));
            let dweight = product(dy.clone().transpose(), input.clone());
            let dbias = cast(widen(dy).sum_dim(0), matrix.dtype()).reshape([outputs]);
            [dx, Some(Input::of(&dweight)), Some(Input::of(&dbias))]
        },
    )
}

/// Which row of a table each of `N` places takes.
#[derive(Clone)]
pub struct Choice {
    index: Tensor<1, Int>,
    /// `[rows, N]`: a product with it sums the gradient in a fixed order.
    one_hot: Tensor<2>,
}

impl Choice {
    pub fn new(index: Tensor<1, Int>, rows: usize) -> Self {
        let [places] = index.dims();
        let row = Tensor::<1, Int>::arange(0..rows as i64, &index.device()).reshape([rows, 1]).expand([rows, places]);
        let one_hot = row.equal(index.clone().reshape([1, places]).expand([rows, places])).float();
        Self { index, one_hot }
    }

    /// `[rows]`: how often each row is taken, where place `n` counts `weight[n]` times.
    pub fn counts(&self, weight: Tensor<1>) -> Tensor<1> {
        (self.one_hot.clone() * weight.unsqueeze()).sum_dim(1).squeeze_dim(1)
    }

    /// From `[B, rows, d]` to `[B, N, d]`.
    pub fn of_each(&self, tables: Tensor<3>) -> Tensor<3> {
        let one_hot = self.one_hot.clone();
        let chosen = constant(&tables).select(1, self.index.clone());
        unary(&tables, chosen, move |dy| product(one_hot.clone().unsqueeze(), dy))
    }

    /// From `[rows, d]` to `[N, d]`.
    pub fn of(&self, table: Tensor<2>) -> Tensor<2> {
        self.of_each(table.unsqueeze()).squeeze_dim(0)
    }
}

/// GELU in its exact, erf form.
pub fn gelu<const D: usize>(x: Tensor<D>) -> Tensor<D> {
    let (input, dtype, shape) = (rows(constant(&x)), x.dtype(), x.dims());
    let y = kernel!(gelu(widen(input.clone())));
    unary(&x, cast(y, dtype).reshape(shape), move |dy| {
        cast(kernel!(gelu_backward(widen(input.clone()), widen(rows(dy)))), dtype).reshape(shape)
    })
}

/// LayerNorm without gain or bias, in f32.
pub fn layer_norm<const D: usize>(x: Tensor<D>) -> Tensor<D> {
    norm(widen(x), true)
}

/// RMSNorm without gain, in f32.
pub fn rms_norm<const D: usize>(x: Tensor<D>) -> Tensor<D> {
    norm(widen(x), false)
}

fn norm<const D: usize>(x: Tensor<D>, centred: bool) -> Tensor<D> {
    let (input, shape) = (rows(constant(&x)), x.dims());
    let y = kernel!(norm(input.clone(), centred));
    unary(&x, y.reshape(shape), move |dy| kernel!(norm_backward(input.clone(), rows(dy), centred)).reshape(shape))
}

/// `softmax(q · kᵀ + mask) · v` on `[B, heads, tokens, width]`. `mask` is `[B or 1, 1, queries, keys]`, zero or
/// [`HIDDEN`]. The softmax is f32, the products are in the type of `v`.
pub fn attention(q: Tensor<4>, k: Tensor<4>, v: Tensor<4>, mask: Tensor<4>) -> Tensor<4> {
    let inputs = [Some(Input::of(&q)), Some(Input::of(&k)), Some(Input::of(&v))];
    let (q, k, v, dtype) = (constant(&q), constant(&k), constant(&v), v.dtype());
    let scores = widen(product(q.clone(), k.clone().transpose()));
    let weights = cast(kernel!(softmax(scores, mask)), dtype);
    with_gradient(inputs, product(weights.clone(), v.clone()), move |dy| {
        let dweights = widen(product(dy.clone(), v.clone().transpose()));
        let dscores = cast(kernel!(softmax_backward(dweights, widen(weights.clone()))), dtype);
        let dq = product(dscores.clone(), k.clone());
        let dk = product(dscores.transpose(), q.clone());
        let dv = product(weights.clone().transpose(), dy);
        [Some(Input::of(&dq)), Some(Input::of(&dk)), Some(Input::of(&dv))]
    })
}

fn unary<const D: usize>(
    x: &Tensor<D>,
    y: Tensor<D>,
    backward: impl Fn(Tensor<D>) -> Tensor<D> + Send + Sync + 'static,
) -> Tensor<D> {
    with_gradient([Some(Input::of(x)), None, None], y, move |dy| [Some(Input::of(&backward(dy))), None, None])
}
