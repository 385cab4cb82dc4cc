//! Encoders that need no weights, for generated tasks and quick trials.

use image::RgbImage;
use lockstep_dataset::{MAX_TOKENS, Random, TextEncoder, TextEncoding};
use lockstep_store::Result;

use super::features::PatchEncoder;
use super::{GRID, SIDE, SLOTS};

/// A slot is 3 × 3 cells of this many pixels a side.
const CELL: usize = 9;
const CELLS: usize = 3;
const MARGIN: usize = (SIDE - GRID * CELLS * CELL) / 2;

/// A patch encoder whose features are each slot's mean colours.
pub struct Pixels;

/// A text encoder with a fixed random vector for each word, plus a smaller one for its place.
pub struct Words {
    /// Numbers in a token.
    pub width: usize,
}

impl PatchEncoder for Pixels {
    fn identity(&self) -> String {
        "pixels-1".into()
    }

    fn width(&self) -> usize {
        3 * CELLS * CELLS
    }

    fn encode(&self, images: &[&RgbImage]) -> Vec<f32> {
        images.iter().flat_map(|image| mean_colours(image)).collect()
    }
}

fn mean_colours(image: &RgbImage) -> Vec<f32> {
    let mut sums = vec![[0u32; 3]; SLOTS * CELLS * CELLS];
    let lines = image.as_raw().as_chunks::<3>().0.chunks_exact(SIDE).skip(MARGIN);
    for (y, line) in lines.take(GRID * CELLS * CELL).enumerate().map(|(y, line)| (y / CELL, line)) {
        for (x, run) in line[MARGIN..].chunks_exact(CELL).take(GRID * CELLS).enumerate() {
            let sum = &mut sums[((y / CELLS * GRID + x / CELLS) * CELLS + y % CELLS) * CELLS + x % CELLS];
            run.iter().for_each(|pixel| (0..3).for_each(|colour| sum[colour] += u32::from(pixel[colour])));
        }
    }
    sums.as_flattened().iter().map(|&sum| sum as f32 / (127.5 * (CELL * CELL) as f32) - 1.0).collect()
}

impl Default for Words {
    fn default() -> Words {
        Words { width: 64 }
    }
}

impl TextEncoder for Words {
    fn encoding(&self) -> TextEncoding {
        TextEncoding { identity: "words-1".into(), width: self.width }
    }

    fn encode(&self, tasks: &[String]) -> Result<Vec<Vec<f32>>> {
        let token = |(place, word): (u64, &str)| {
            let (mut of_word, mut of_place) = (Random::new(0, 0, 0, word), Random::new(1, place, 0, "place"));
            (0..self.width).map(move |_| of_word.normal() + 0.5 * of_place.normal())
        };
        let encode = |task: &String| {
            let task = task.to_lowercase();
            let words = task.split(|letter: char| !letter.is_alphanumeric()).filter(|word| !word.is_empty());
            (0..).zip(words.take(MAX_TOKENS - 1).chain(["</s>"])).flat_map(token).collect()
        };
        Ok(tasks.iter().map(encode).collect())
    }
}
