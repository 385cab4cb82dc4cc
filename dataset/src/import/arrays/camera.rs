//! A camera's array, which holds pixels or image files.

use std::ops::Range;
use std::sync::Arc;

use image::{RgbImage, imageops};
use lockstep_store::{Result, invalid, require};
use serde::Serialize;

use crate::import::options::{Channels, Flip};
use crate::import::recording::array::{Array, Element};

/// Smaller arrays of other types than bytes are sensors' readings.
const MIN_SIDE: usize = 8;

/// How a row holds an image.
#[derive(Clone, Copy)]
pub enum ImageEncoding {
    /// A JPEG or a PNG, padded with zeros.
    File,
    Pixels {
        height: usize,
        width: usize,
        channels: usize,
        is_planar: bool,
    },
}

/// What is undone in each image.
#[derive(Clone, Copy, Serialize)]
pub struct Corrections {
    /// By default image files have blue first, and pixels red.
    pub channels: Option<Channels>,
    pub flip: Flip,
}

impl ImageEncoding {
    /// `None` unless the array is a camera's.
    pub fn of(path: &str, array: &Array) -> Option<ImageEncoding> {
        let is_bytes = array.element == Element::BYTE;
        let (height, width, channels, is_planar) = match (array.element, array.row_shape()) {
            (Element::BYTE, [_]) | (Element::Bytes(_) | Element::Other, [])
                if path.starts_with("observations/images/") =>
            {
                return Some(ImageEncoding::File);
            }
            (Element::Number(_), &[height, width, 3]) => (height, width, 3, false),
            (Element::Number(_), &[3, height, width]) => (height, width, 3, true),
            (Element::BYTE, &[height, width, channels @ (1 | 4)]) => (height, width, channels, false),
            _ => return None,
        };
        (is_bytes || height.min(width) >= MIN_SIDE).then_some(ImageEncoding::Pixels {
            height,
            width,
            channels,
            is_planar,
        })
    }

    /// As LeRobot declares it. It is empty for files.
    pub fn shape(self) -> Vec<usize> {
        match self {
            ImageEncoding::File => Vec::new(),
            ImageEncoding::Pixels { height, width, channels, .. } => vec![height, width, channels.min(3)],
        }
    }
}

/// Reads the images of one episode.
pub struct CameraArray {
    array: Arc<Array>,
    form: ImageEncoding,
    corrections: Corrections,
    /// The episode's rows, and those whose bytes are at hand.
    rows: Range<usize>,
    window: Range<usize>,
    bytes: Vec<u8>,
}

impl CameraArray {
    pub fn new(path: &str, array: Arc<Array>, rows: Range<usize>, corrections: Corrections) -> Result<CameraArray> {
        let Array { name, shape, data, .. } = &*array;
        data.as_ref().map_err(Clone::clone)?;
        let form =
            ImageEncoding::of(path, &array).ok_or_else(|| invalid!("{name} has the shape {shape:?}, so no images"))?;
        Ok(CameraArray { array, form, corrections, rows, window: 0..0, bytes: Vec::new() })
    }

    /// `row` counts from the episode's start.
    pub fn image(&mut self, row: usize) -> Result<RgbImage> {
        let at = self.rows.start + row;
        if !self.window.contains(&at) {
            let window = at..self.array.window_end(at).min(self.rows.end);
            self.bytes = self.array.bytes(window.clone())?;
            self.window = window;
        }
        let (name, size) = (&self.array.name, self.array.row_bytes());
        let bytes = &self.bytes[(at - self.window.start) * size..][..size];
        let (mut image, usual) = match self.form {
            // ALOHA gives RGB to OpenCV's encoder, which takes it for BGR.
            ImageEncoding::File => (decode(name, row, bytes)?, Channels::Bgr),
            ImageEncoding::Pixels { height, width, channels, is_planar } => {
                let levels = interleaved(levels(name, row, self.array.element, bytes)?, channels, is_planar);
                (RgbImage::from_raw(width as u32, height as u32, levels).expect("it has that size"), Channels::Rgb)
            }
        };
        if self.corrections.channels.unwrap_or(usual) == Channels::Bgr {
            image.pixels_mut().for_each(|pixel| pixel.0.swap(0, 2));
        }
        match self.corrections.flip {
            Flip::None => {}
            Flip::Vertical => imageops::flip_vertical_in_place(&mut image),
            Flip::Both => imageops::rotate180_in_place(&mut image),
        }
        Ok(image)
    }
}

fn decode(name: &str, row: usize, bytes: &[u8]) -> Result<RgbImage> {
    const JPEG_START: [u8; 2] = [0xff, 0xd8];
    const JPEG_END: [u8; 2] = [0xff, 0xd9];
    // The decoder would take the padding for the rest of the image.
    let is_cut = bytes.starts_with(&JPEG_START) && !bytes.windows(2).rev().any(|pair| pair == JPEG_END);
    require!(!is_cut, "{name} has a JPEG that is cut short at row {row}; restore it");
    let unreadable = |error| invalid!("{name} has no PNG or JPEG image at row {row} ({error}); restore it");
    Ok(image::load_from_memory(bytes).map_err(unreadable)?.into_rgb8())
}

/// Numbers run from 0 to 255, as in Push-T's floats, or from 0 to 1.
fn levels(name: &str, row: usize, element: Element, bytes: &[u8]) -> Result<Vec<u8>> {
    let values = match element {
        Element::Number(number) if element != Element::BYTE => number.values(bytes),
        _ => return Ok(bytes.to_vec()),
    };
    if let Some(value) = values.iter().find(|value| !(0.0..=255.0).contains(*value)) {
        return Err(invalid!(
            "{name} has the level {value} at row {row}; store images from 0 to 255 or from 0 to 1, or choose --cameras"
        ));
    }
    // Scaling an image can overshoot 1.
    let is_of_shares = values.iter().all(|&value| value < 2.0) && values.iter().any(|&value| value % 1.0 != 0.0);
    let scale = if is_of_shares { 255.0 } else { 1.0 };
    Ok(values.iter().map(|value| (value * scale + 0.5) as u8).collect())
}

/// Three levels for each pixel in turn.
fn interleaved(levels: Vec<u8>, channels: usize, is_planar: bool) -> Vec<u8> {
    let pixels = levels.len() / channels;
    match channels {
        _ if is_planar => (0..pixels).flat_map(|at| [0, 1, 2].map(|plane| levels[plane * pixels + at])).collect(),
        1 => levels.iter().flat_map(|&level| [level; 3]).collect(),
        3 => levels,
        _ => levels.chunks_exact(channels).flat_map(|pixel| [pixel[0], pixel[1], pixel[2]]).collect(),
    }
}
