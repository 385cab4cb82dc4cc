//! What the cameras give at one node, and the networks' inputs from it. Import, training and serving all use this.

use std::f32::consts::PI;
use std::sync::Arc;

use half::f16;
use half::slice::HalfFloatSliceExt;
use image::RgbImage;
use lockstep_dataset::Encoder;
use lockstep_dataset::nodes::STRIDE;

use super::tracker::Tracker;
use super::{GRID, Point, SIDE, SLOTS, distance, normalised, tracker};

/// The side of an entity's patch, in pixels.
pub const PATCH: usize = 12;
/// The octaves of a point's Fourier features.
pub const OCTAVES: usize = 8;
/// Brings a typical motion to the size of an entity's other inputs.
const MOTION_SCALE: f32 = 4.0;

/// Turns an image into a grid of patch features.
pub trait PatchEncoder: Send + Sync {
    /// The kind of encoder, a dash, and what tells it from others of the kind.
    fn identity(&self) -> String;

    /// Features in a patch.
    fn width(&self) -> usize;

    /// The features of the images, `[images, SLOTS, width]`.
    fn encode(&self, images: &[&RgbImage]) -> Vec<f32>;
}

/// What the cameras give at one node: patch features, point tracks and the front image.
#[derive(Clone, Debug, PartialEq)]
pub struct NodeFeatures {
    /// `[SLOTS, width]`: the front camera's features.
    pub front: Vec<f16>,
    /// `[SLOTS, width]`: the wrist camera's features.
    pub wrist: Vec<f16>,
    /// Each entity's place in the front image.
    pub tracks: Vec<Point>,
    /// Whether each entity shows.
    pub visible: Vec<bool>,
    /// The front camera's image.
    pub image: RgbImage,
}

/// Tracks points through one episode's images, and extracts their features. They must be 256 × 256.
pub struct FeatureExtractor {
    encoder: Arc<dyn PatchEncoder>,
    tracker: Option<Tracker>,
}

/// What a dataset records of this encoder, together with the built-in tracker.
pub fn describe(encoder: &dyn PatchEncoder) -> Encoder {
    let identity = encoder.identity();
    let name = identity.split('-').next().unwrap_or_default().into();
    let identity = format!("{identity}+{}/{STRIDE}", tracker::IDENTITY);
    Encoder { name, identity, latent: [encoder.width(), GRID, GRID] }
}

/// `4 · octaves` sines and cosines of a normalised point.
pub fn fourier(point: Point, octaves: usize) -> impl Iterator<Item = f32> {
    let angles =
        point.into_iter().flat_map(move |value| (0..octaves).map(move |octave| (1 << octave) as f32 * PI * value));
    angles.flat_map(|angle| [libm::sinf(angle), libm::cosf(angle)])
}

/// A Gaussian of the distance, which is 1 where that is 0.
pub fn nearness(a: Point, b: Point, sigma: f32) -> f32 {
    libm::expf(-0.5 * (distance(a, b) / sigma).powi(2))
}

impl FeatureExtractor {
    /// An extractor that has seen no frame yet.
    pub fn new(encoder: Arc<dyn PatchEncoder>) -> FeatureExtractor {
        FeatureExtractor { encoder, tracker: None }
    }

    /// Moves the tracks on to the next frame. It must be called for every frame.
    pub fn track(&mut self, front: &RgbImage) {
        match &mut self.tracker {
            Some(tracker) => tracker.advance(front),
            None => self.tracker = Some(Tracker::start(front)),
        }
    }

    /// The features of the frame that was tracked last, rounded as a dataset stores them.
    pub fn features(&self, image: RgbImage, wrist: &RgbImage) -> NodeFeatures {
        let patches = self.encoder.encode(&[&image, wrist]);
        self.node(image, &patches)
    }

    /// Tracks through consecutive frames that begin at a node, and returns each node's features. That is quicker than
    /// one at a time, since the encoder takes their images together.
    pub(super) fn nodes(&mut self, frames: &[[RgbImage; 2]]) -> Vec<NodeFeatures> {
        let patches = self.encoder.encode(&Vec::from_iter(frames.iter().step_by(STRIDE).flatten()));
        let mut nodes = Vec::new();
        for (frames, patches) in frames.chunks(STRIDE).zip(patches.chunks(2 * SLOTS * self.encoder.width())) {
            let [front, _] = &frames[0];
            self.track(front);
            nodes.push(self.node(front.clone(), patches));
            frames[1..].iter().for_each(|[front, _]| self.track(front));
        }
        nodes
    }

    /// `patches` are the front camera's, and then the wrist camera's.
    fn node(&self, image: RgbImage, patches: &[f32]) -> NodeFeatures {
        let (front, wrist) = patches.split_at(patches.len() / 2);
        let [front, wrist] = [front, wrist].map(|values| values.iter().copied().map(f16::from_f32).collect());
        let Tracker { points, visible, .. } = self.tracker.as_ref().expect("a frame has been tracked");
        NodeFeatures { front, wrist, tracks: points.clone(), visible: visible.clone(), image }
    }
}

impl NodeFeatures {
    /// `[grid², width]`: the front camera's features, averaged down to a grid that divides 9.
    pub fn front_slots(&self, grid: usize) -> Vec<f32> {
        averaged(&self.front, grid)
    }

    /// `[grid², width]`: the wrist camera's features, averaged down likewise.
    pub fn wrist_slots(&self, grid: usize) -> Vec<f32> {
        averaged(&self.wrist, grid)
    }

    /// Appends an entity's 901 inputs: its patch now and at the first node, its motion, whether it shows, and where.
    pub fn add_entity(&self, entity: usize, [first, previous]: [&NodeFeatures; 2], inputs: &mut Vec<f32>) {
        [self, first].iter().for_each(|features| features.add_crop(features.tracks[entity], PATCH, inputs));
        let now = normalised(self.tracks[entity]);
        for then in [previous, first].map(|features| normalised(features.tracks[entity])) {
            inputs.extend([0, 1].map(|axis| MOTION_SCALE * (now[axis] - then[axis])));
        }
        inputs.push(f32::from(self.visible[entity]));
        inputs.extend(fourier(now, OCTAVES));
    }

    /// Appends `[side, side, 3]` levels from -1 to 1 around a point, with zeros beyond the image.
    pub fn add_crop(&self, centre: Point, side: usize, levels: &mut Vec<f32>) {
        let [top, left] = centre.map(|pixel| (pixel.round() as i16) as isize - side as isize / 2);
        let within = |at: isize| at.clamp(0, SIDE as isize) as usize;
        let columns = within(left)..within(left + side as isize);
        let start = levels.len();
        levels.resize(start + 3 * side * side, 0.0);
        for row in (within(top)..within(top + side as isize)).filter(|_| !columns.is_empty()) {
            let place = (row as isize - top) as usize * side + (columns.start as isize - left) as usize;
            let line = &self.image.as_raw()[3 * (row * SIDE + columns.start)..][..3 * columns.len()];
            let out = levels[start + 3 * place..].iter_mut();
            out.zip(line).for_each(|(to, &level)| *to = f32::from(level) / 127.5 - 1.0);
        }
    }
}

fn averaged(features: &[f16], grid: usize) -> Vec<f32> {
    let width = features.len() / SLOTS;
    let merged = GRID / grid;
    let mut means = vec![0.0; grid * grid * width];
    let share = 1.0 / (merged * merged) as f32;
    for (slot, values) in features.to_f32_vec().chunks_exact(width).enumerate() {
        let mean = &mut means[(slot / GRID / merged * grid + slot % GRID / merged) * width..];
        mean.iter_mut().zip(values).for_each(|(mean, value)| *mean += share * value);
    }
    means
}
