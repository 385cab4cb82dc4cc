//! Where each parameter lies in the flat buckets that are reduced, updated and gathered.

use std::ops::Range;

use burn::tensor::{DType, Device, Tensor};
use lockstep_collective::share;
use lockstep_models::{Parameter, Weights};

/// Parameters start at, and ranks' slices are cut at, multiples of this. So a chunk holds the same values whatever
/// the size of a bucket and the number of ranks.
pub const CHUNK: usize = 1024;

pub struct Layout {
    pub(crate) parameters: Vec<Parameter>,
    /// In the order in which their gradients arrive.
    pub(crate) buckets: Vec<Bucket>,
    /// Each parameter's bucket, and its offset there.
    places: Vec<(usize, usize)>,
    /// For each parameter: whether it stays as it is, and has no part in the gradient.
    pub(crate) frozen: Vec<bool>,
}

#[derive(Default)]
pub struct Bucket {
    pub members: Vec<usize>,
    chunks: usize,
}

impl Layout {
    pub fn new(parameters: &[Parameter], bucket_mb: f64) -> Self {
        let full = (bucket_mb * 1e6) as usize / (CHUNK * size_of::<f32>());
        let (mut buckets, mut places) = (Vec::new(), vec![(0, 0); parameters.len()]);
        let mut open = Bucket::default();
        for (index, parameter) in parameters.iter().enumerate().rev() {
            places[index] = (buckets.len(), open.chunks * CHUNK);
            open.members.push(index);
            open.chunks += parameter.elements().div_ceil(CHUNK);
            if open.chunks >= full || index == 0 {
                buckets.push(std::mem::take(&mut open));
            }
        }
        Self { parameters: parameters.to_vec(), buckets, places, frozen: vec![false; parameters.len()] }
    }

    pub(crate) fn freezing(self, is_frozen: impl Fn(&Parameter) -> bool) -> Self {
        Self { frozen: self.parameters.iter().map(is_frozen).collect(), ..self }
    }

    /// A parameter's bucket, and its elements there.
    pub(crate) fn place(&self, parameter: usize) -> (usize, Range<usize>) {
        let (bucket, offset) = self.places[parameter];
        (bucket, offset..offset + self.parameters[parameter].elements())
    }

    pub(crate) fn values_of(&self, parameter: usize, buckets: &[Tensor<1>]) -> Tensor<1> {
        let (bucket, range) = self.place(parameter);
        cut(&buckets[bucket], range)
    }

    /// The weights for passes whose products are in `compute`.
    pub(crate) fn weights(&self, buckets: &[Tensor<1>], compute: DType) -> Weights {
        let masters = (0..self.parameters.len()).map(|parameter| self.values_of(parameter, buckets));
        Weights::new(&self.parameters, masters.collect(), compute)
    }

    /// A bucket made of its members' flat values, with zeros between them and for those that have none.
    pub(crate) fn pack(
        &self,
        bucket: &Bucket,
        device: &Device,
        mut values: impl FnMut(usize) -> Option<Tensor<1>>,
    ) -> Tensor<1> {
        let mut pieces = Vec::new();
        for &member in &bucket.members {
            let (values, elements) = (values(member), self.parameters[member].elements());
            let zeros = elements.next_multiple_of(CHUNK) - if values.is_some() { elements } else { 0 };
            pieces.extend(values);
            pieces.extend((zeros > 0).then(|| Tensor::zeros([zeros], device)));
        }
        Tensor::cat(pieces, 0)
    }

    /// The parameter that each chunk of a bucket belongs to.
    pub(crate) fn owners(&self, bucket: &Bucket) -> impl Iterator<Item = usize> {
        let chunks = |member: usize| self.parameters[member].elements().div_ceil(CHUNK);
        bucket.members.iter().flat_map(move |&member| std::iter::repeat_n(member, chunks(member)))
    }
}

impl Bucket {
    /// The chunks that a rank updates. There may be none.
    pub fn chunks_of(&self, rank: usize, ranks: usize) -> Range<usize> {
        share(self.chunks, ranks, rank)
    }

    /// The elements that each rank updates.
    pub fn slices(&self, ranks: usize) -> Vec<Range<usize>> {
        (0..ranks).map(|rank| self.chunks_of(rank, ranks)).map(|own| own.start * CHUNK..own.end * CHUNK).collect()
    }
}

pub fn cut(flat: &Tensor<1>, range: Range<usize>) -> Tensor<1> {
    flat.clone().narrow(0, range.start, range.len())
}

pub fn by_chunk(flat: Tensor<1>) -> Tensor<2> {
    let [elements] = flat.dims();
    flat.reshape([elements / CHUNK, CHUNK])
}
