//! DINOv2, as 9 × 9 tokens of an image's central 95 %.

use std::path::Path;

use burn::tensor::{DType, Device, Tensor};
use lockstep_nn::attention::{Mask, attention};
use lockstep_nn::kernels::{Modulation, Runs};
use lockstep_nn::{ops, tensor, values};

use crate::checkpoint::Checkpoint;
use crate::error::Result;
use crate::identity::Identity;
use crate::resnet::{MEAN, STD};

const CURE: &str = "give the folder of facebook/dinov2-small, or of its base or large model";
const PLACES: &[&str] = &["model.safetensors", "pytorch_model.bin"];
/// In pixels: an image's side, and that of a patch after the crop has been resized.
const SIDE: usize = 256;
const PATCH: usize = 14;
/// The tokens along a side.
const GRID: usize = 9;
/// The side to which the crop is resized, in pixels.
const RESIZED: usize = 2 * GRID * PATCH;
const CROP: f32 = 0.95;
/// The most tokens in a pass. Fewer would read the weights too often, and more would not stay in the cache.
const ROWS_AT_ONCE: usize = 1000;
const HEAD_WIDTH: usize = 64;

/// The size at which DINOv2 sees an image.
#[derive(Clone, Copy)]
pub enum Resolution {
    /// 252 pixels a side. A token is the mean of 2 × 2 patches.
    Full,
    /// 126 pixels, for under a quarter of the FLOPs. A token is one patch.
    Half,
}

impl Resolution {
    /// The encoder's name, in `--encoder` and in its identity.
    pub const fn name(self) -> &'static str {
        match self {
            Resolution::Full => "dinov2",
            Resolution::Half => "dinov2_126",
        }
    }

    /// The one of this name.
    pub fn named(name: &str) -> Option<Resolution> {
        [Resolution::Full, Resolution::Half].into_iter().find(|resolution| resolution.name() == name)
    }

    /// The patches along a side.
    fn patches(self) -> usize {
        match self {
            Resolution::Full => 2 * GRID,
            Resolution::Half => GRID,
        }
    }
}

/// A frozen DINOv2 image encoder.
pub struct Dino {
    identity: String,
    resolution: Resolution,
    patches: Linear,
    /// `[1, width]`, with its position added.
    class: Tensor<2>,
    positions: Tensor<2>,
    layers: Vec<Layer>,
    norm: Tensor<2>,
}

type Linear = (Tensor<2>, Tensor<1>);

/// A norm is its bias and then its gain, in one row.
struct Layer {
    norms: [Tensor<2>; 2],
    qkv: [Linear; 3],
    out: Linear,
    up: Linear,
    down: Linear,
    scales: [Tensor<2>; 2],
}

struct Loader<'a> {
    checkpoint: Checkpoint,
    identity: Identity,
    width: usize,
    device: &'a Device,
}

impl Loader<'_> {
    fn values(&mut self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        self.checkpoint.get(name, shape)?.values().inspect(|values| self.identity.add_values(values))
    }

    fn linear(&mut self, name: &str, shape: &[usize]) -> Result<Linear> {
        let weight = self.values(&format!("{name}.weight"), shape)?;
        let weight = tensor(weight, [shape[0], shape[1..].iter().product()], self.device);
        Ok((weight, tensor(self.values(&format!("{name}.bias"), &shape[..1])?, [shape[0]], self.device)))
    }

    fn row(&mut self, name: &str, parts: &[&str]) -> Result<Tensor<2>> {
        let width = self.width;
        let parts =
            parts.iter().map(|part| self.values(&format!("{name}.{part}"), &[width])).collect::<Result<Vec<_>>>()?;
        Ok(tensor(parts.concat(), [1, parts.len() * width], self.device))
    }

    fn norm(&mut self, name: &str) -> Result<Tensor<2>> {
        self.row(name, &["bias", "weight"])
    }

    fn layer(&mut self, index: usize) -> Result<Layer> {
        let width = self.width;
        let name = |part: &str| format!("encoder.layer.{index}.{part}");
        let mut square = |part: &str| self.linear(&name(&format!("attention.{part}")), &[width, width]);
        let qkv = [square("attention.query")?, square("attention.key")?, square("attention.value")?];
        Ok(Layer {
            qkv,
            out: square("output.dense")?,
            norms: [self.norm(&name("norm1"))?, self.norm(&name("norm2"))?],
            up: self.linear(&name("mlp.fc1"), &[4 * width, width])?,
            down: self.linear(&name("mlp.fc2"), &[width, 4 * width])?,
            scales: [self.row(&name("layer_scale1"), &["lambda1"])?, self.row(&name("layer_scale2"), &["lambda1"])?],
        })
    }
}

impl Dino {
    /// Loads it from a `transformers` folder, or from its weights' file.
    pub fn load(path: &Path, resolution: Resolution, device: &Device) -> Result<Dino> {
        let checkpoint = Checkpoint::open(path, PLACES, CURE)?;
        let [_, places, width] = checkpoint.shape("embeddings.position_embeddings")?;
        let side = (places - 1).isqrt();
        let is_grid = side > 0 && side * side + 1 == places;
        if !is_grid || !width.is_multiple_of(HEAD_WIDTH) || checkpoint.has("embeddings.register_tokens") {
            return Err(checkpoint.refusal("it has registers, or other positions or heads than DINOv2".into()));
        }
        let count =
            (1..).take_while(|index| checkpoint.has(&format!("encoder.layer.{index}.norm1.weight"))).count() + 1;
        let mut loader = Loader { checkpoint, identity: Identity::default(), width, device };
        let positions = loader.values("embeddings.position_embeddings", &[1, places, width])?;
        let class = loader.values("embeddings.cls_token", &[1, 1, width])?;
        let patches = resolution.patches();
        Ok(Dino {
            resolution,
            class: tensor(class.iter().zip(&positions).map(|(a, b)| a + b).collect(), [1, width], device),
            positions: tensor(resized(&positions[width..], side, patches, width), [patches * patches, width], device),
            patches: loader.linear("embeddings.patch_embeddings.projection", &[width, 3, PATCH, PATCH])?,
            layers: (0..count).map(|index| loader.layer(index)).collect::<Result<_>>()?,
            norm: loader.norm("layernorm")?,
            identity: loader.identity.finish(resolution.name()),
        })
    }

    /// Its resolution's name, a dash, and a hash of the weights.
    pub fn identity(&self) -> &str {
        &self.identity
    }

    /// The width of a token.
    pub fn width(&self) -> usize {
        self.class.dims()[1]
    }

    /// Encodes images of 256 × 256 RGB pixels as `[images, 81, width]`. On a CPU, each gives the same bits in any company.
    pub fn encode(&self, images: &[&[u8]]) -> Vec<f32> {
        let at_once = ROWS_AT_ONCE / (1 + self.resolution.patches().pow(2));
        images.chunks(at_once).flat_map(|images| self.forward(images)).collect()
    }

    fn forward(&self, images: &[&[u8]]) -> Vec<f32> {
        let width = self.width();
        let count = self.resolution.patches().pow(2);
        let linear = |x, (weight, bias): &Linear| ops::linear(x, weight.clone(), bias.clone(), 0);
        let runs = Runs::uniform(images.len() * (1 + count));
        let everywhere = |table: &Tensor<2>| Modulation { table: table.clone(), part: 0, runs };
        let norm = |x: &Tensor<2>, table| ops::norm(x.clone(), everywhere(table), DType::F32);

        let tokens = |image: &&[u8]| {
            let patches = tensor(patches(image, self.resolution), [count, 3 * PATCH * PATCH], &self.class.device());
            [self.class.clone(), linear(patches, &self.patches) + self.positions.clone()]
        };
        let mut x = Tensor::cat(images.iter().flat_map(tokens).collect(), 0);
        for Layer { norms, qkv, out, up, down, scales } in &self.layers {
            let normed = norm(&x, &norms[0]);
            let qkv = qkv.each_ref().map(|projection| linear(normed.clone(), projection));
            let attended = attention(qkv, width / HEAD_WIDTH, images.len(), Mask::Full);
            x = ops::gated_add(x, linear(attended, out), everywhere(&scales[0]));
            let hidden = ops::linear_gelu(norm(&x, &norms[1]), up.0.clone(), up.1.clone());
            x = ops::gated_add(x, linear(hidden, down), everywhere(&scales[1]));
        }
        let patches = norm(&x, &self.norm).reshape([images.len(), 1 + count, width]).narrow(1, 1, count);
        match self.resolution {
            Resolution::Full => {
                values(patches.reshape([images.len() * GRID, 2, GRID, 2, width]).sum_dim(3).sum_dim(1) / 4.0)
            }
            Resolution::Half => values(patches),
        }
    }
}

/// The central crop, resized and normalised: for each patch, its colours' planes.
fn patches(image: &[u8], resolution: Resolution) -> Vec<f32> {
    let planes = [0, 1, 2].map(|colour| match resolution {
        Resolution::Full => cropped(image, colour),
        Resolution::Half => halved(&cropped(image, colour)),
    });
    let count = resolution.patches();
    let mut values = Vec::with_capacity(3 * planes[0].len());
    for patch in 0..count * count {
        for (colour, plane) in planes.iter().enumerate() {
            for row in plane.chunks_exact(count * PATCH).skip(patch / count * PATCH).take(PATCH) {
                let levels = &row[patch % count * PATCH..][..PATCH];
                values.extend(levels.iter().map(|level| (level / 255.0 - MEAN[colour]) / STD[colour]));
            }
        }
    }
    values
}

/// One colour of the central crop, resized bilinearly.
fn cropped(image: &[u8], colour: usize) -> Vec<f32> {
    let source = |at: usize| {
        let place = SIDE as f32 * (0.5 + CROP * ((at as f32 + 0.5) / RESIZED as f32 - 0.5)) - 0.5;
        (place as usize, place.fract())
    };
    let sources = Vec::from_iter((0..RESIZED).map(source));
    let between = |a: f32, b: f32, share: f32| a + share * (b - a);
    let narrowed = |row: &[u8]| {
        let level = |x: usize| f32::from(row[3 * x + colour]);
        Vec::from_iter(sources.iter().map(|&(x, across)| between(level(x), level(x + 1), across)))
    };
    let rows = Vec::from_iter(image.chunks_exact(3 * SIDE).map(narrowed));
    let mut plane = Vec::with_capacity(RESIZED * RESIZED);
    for &(y, down) in &sources {
        plane.extend(rows[y].iter().zip(&rows[y + 1]).map(|(&upper, &lower)| between(upper, lower, down)));
    }
    plane
}

/// The means of 2 × 2 pixels.
fn halved(plane: &[f32]) -> Vec<f32> {
    let mut means = Vec::with_capacity(plane.len() / 4);
    for (upper, lower) in plane.chunks_exact(2 * RESIZED).map(|pair| pair.split_at(RESIZED)) {
        let squares = upper.as_chunks::<2>().0.iter().zip(lower.as_chunks::<2>().0);
        means.extend(squares.map(|([a, b], [c, d])| (a + b + c + d) / 4.0));
    }
    means
}

/// From `[side, side, width]` to `[patches, patches, width]`, as PyTorch's bicubic interpolation does it.
fn resized(positions: &[f32], side: usize, patches: usize, width: usize) -> Vec<f32> {
    const A: f32 = -0.75;
    let taps = |at: usize| {
        let place = (at as f32 + 0.5) * side as f32 / patches as f32 - 0.5;
        [-1.0, 0.0, 1.0, 2.0].map(|offset| {
            let (source, x) = (place.floor() + offset, (place.floor() + offset - place).abs());
            let weight = if x <= 1.0 {
                ((A + 2.0) * x - (A + 3.0)) * x * x + 1.0
            } else {
                A * (((x - 5.0) * x + 8.0) * x - 4.0)
            };
            ((source as usize).min(side - 1), weight)
        })
    };
    let mut resized = vec![0.0; patches * patches * width];
    for (patch, sums) in resized.chunks_exact_mut(width).enumerate() {
        for (y, down) in taps(patch / patches) {
            for (x, across) in taps(patch % patches) {
                let source = &positions[(y * side + x) * width..];
                sums.iter_mut().zip(source).for_each(|(sum, value)| *sum += down * across * value);
            }
        }
    }
    resized
}
