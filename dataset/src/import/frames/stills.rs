//! A camera whose images come one by one, from a table or an array.

use image::{DynamicImage, RgbImage};
use lockstep_store::Result;

use super::Frames;
use crate::image_columns::to_store;
use crate::import::video::{DecodeOptions, JPEG_HEIGHT, JPEG_WIDTH, Kept};
use crate::{pixels, views};

pub(super) struct Stills<'a, Read> {
    /// Gives a row's image at its true size.
    read: Read,
    /// The row of each frame.
    grid: &'a [usize],
    options: DecodeOptions,
    view: RgbImage,
    jpegs: Kept,
}

impl<'a, Read: FnMut(usize) -> Result<RgbImage>> Stills<'a, Read> {
    pub fn new(grid: &'a [usize], options: DecodeOptions, read: Read) -> Self {
        Stills { read, grid, options, view: RgbImage::default(), jpegs: Kept::default() }
    }
}

impl<Read: FnMut(usize) -> Result<RgbImage>> Frames for Stills<'_, Read> {
    fn view(&mut self, row: usize) -> Result<&RgbImage> {
        let image = (self.read)(row)?;
        self.view = if self.options.side.is_some() { image.clone() } else { views::shrink(&image) };
        let frames = self.grid.partition_point(|&other| other <= row);
        if let Some(size) = self.options.stored {
            self.jpegs.stored.resize(frames, to_store(&views::scaled(&image, size))?);
        }
        if self.options.jpegs {
            let jpeg = pixels::jpeg(&DynamicImage::from(image).thumbnail(JPEG_WIDTH, JPEG_HEIGHT).into_rgb8())?;
            self.jpegs.monitoring.resize(frames, jpeg.into());
        }
        Ok(&self.view)
    }

    fn finish(self: Box<Self>, _: &mut Vec<String>) -> Result<Kept> {
        Ok(self.jpegs)
    }
}
