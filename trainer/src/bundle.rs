//! A micro-batch's tensors as one flat list of values, which reaches a GPU in one copy.

use burn::tensor::Tensor;

/// In values. Where both ends of a part are multiples of this, a GPU reads it in place.
const ALIGNMENT: usize = 128;

#[derive(Default)]
pub struct Bundle(pub Vec<f32>);

impl Bundle {
    /// One tensor, from its consecutive pieces.
    pub fn add(&mut self, pieces: impl IntoIterator<Item: AsRef<[f32]>>) {
        pieces.into_iter().for_each(|piece| self.0.extend_from_slice(piece.as_ref()));
        self.0.resize(self.0.len().next_multiple_of(ALIGNMENT), 0.0);
    }
}

pub struct Unbundler {
    bundle: Tensor<1>,
    taken: usize,
}

impl Unbundler {
    pub fn new(bundle: &Tensor<1>) -> Self {
        Self { bundle: bundle.clone(), taken: 0 }
    }

    pub fn take<const D: usize>(&mut self, shape: [usize; D]) -> Tensor<D> {
        let (first, length) = (self.taken, shape.iter().product::<usize>());
        self.taken += length.next_multiple_of(ALIGNMENT);
        self.bundle.clone().narrow(0, first, length).reshape(shape)
    }
}
