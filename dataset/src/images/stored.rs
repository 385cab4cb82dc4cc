//! Fetches a frame's images from its shard, checks them and decodes them.

use bytes::Bytes;
use futures::future::try_join_all;
use image::{ImageFormat, RgbImage};
use lockstep_store::{Error, Result};

use super::{Draw, ImageInput};
use crate::dataset::Dataset;
use crate::image_columns::{Cell, Located};
use crate::manifest::Shard;
use crate::views::size_of;

/// Some cameras' images of one frame, whose checksums have been checked.
#[derive(Clone)]
pub(crate) struct Jpegs {
    frame: usize,
    /// Each camera's index among the robot's, and its JPEG.
    images: Vec<(usize, Bytes)>,
}

impl Jpegs {
    pub fn bytes(&self) -> usize {
        self.images.iter().map(|(_, jpeg)| jpeg.len()).sum()
    }
}

impl Dataset {
    /// Fetches a frame's images of the cameras that a model reads. Neighbours come in one request.
    pub(crate) async fn fetch_images(&self, shard: &Shard, located: &Located, input: ImageInput) -> Result<Jpegs> {
        let places = input.places(self.robot(), &self.slots());
        let cameras = Vec::from_iter(places.into_iter().map(|(camera, _)| camera));
        let runs = cameras.chunk_by(|a, b| a + 1 == *b).map(|run| {
            let range = located.cells[run[0]].range.start..located.cells[run[run.len() - 1]].range.end;
            let start = range.start;
            shard.file.fetch_checked(self.store(), range, move |bytes| {
                let cut = |&camera: &usize| Ok((camera, self.cut_image(shard, located, camera, &bytes, start)?));
                run.iter().map(cut).collect::<Result<Vec<_>>>()
            })
        });
        Ok(Jpegs { frame: located.frame, images: try_join_all(Vec::from_iter(runs)).await?.concat() })
    }

    /// Checks and decodes all images of a frame, given the whole file.
    pub(crate) fn verify_images(&self, shard: &Shard, located: &Located, file: &Bytes) -> Result<()> {
        (0..located.cells.len()).try_for_each(|camera| {
            let jpeg = self.cut_image(shard, located, camera, file, 0)?;
            self.decode_image(shard, located.frame, camera, &jpeg).map(drop)
        })
    }

    /// Refuses images that [`Dataset::render`] would refuse.
    pub(crate) fn check_decodes(&self, shard: &Shard, Jpegs { frame, images }: &Jpegs) -> Result<()> {
        images.iter().try_for_each(|(camera, jpeg)| self.decode_image(shard, *frame, *camera, jpeg).map(drop))
    }

    /// A sample's images, for `moments` moments. Those beyond `fetched` are black. `draw` is given a camera's place.
    pub(crate) fn render(
        &self,
        shard: &Shard,
        input: ImageInput,
        fetched: &[Jpegs],
        moments: usize,
        draw: impl Fn(usize) -> Draw,
    ) -> Result<Vec<u8>> {
        let places = input.places(self.robot(), &self.slots());
        let draws = Vec::from_iter(places.iter().map(|&(_, place)| (place, draw(place))));
        let mut pixels = vec![0; moments * input.length()];
        for (moment, Jpegs { frame, images }) in pixels.chunks_exact_mut(input.length()).zip(fetched) {
            for ((camera, jpeg), (place, draw)) in images.iter().zip(&draws) {
                let image = self.decode_image(shard, *frame, *camera, jpeg)?;
                input.put(moment, *place, &draw.apply(&image, input.camera_size()));
            }
        }
        Ok(pixels)
    }

    /// One camera's JPEG, from bytes that begin at `start` of the file.
    fn cut_image(&self, shard: &Shard, located: &Located, camera: usize, bytes: &Bytes, start: u64) -> Result<Bytes> {
        let Cell { range, crc32 } = &located.cells[camera];
        match bytes.get((range.start - start) as usize..(range.end - start) as usize) {
            Some(jpeg) if crc32fast::hash(jpeg) == *crc32 => Ok(bytes.slice_ref(jpeg)),
            Some(_) => Err(self.damaged_image(shard, located.frame, camera, "has a wrong checksum")),
            None => Err(self.damaged_image(shard, located.frame, camera, "is cut short")),
        }
    }

    fn decode_image(&self, shard: &Shard, frame: usize, camera: usize, jpeg: &[u8]) -> Result<RgbImage> {
        let damaged = |problem: &str| self.damaged_image(shard, frame, camera, problem);
        let image = image::load_from_memory_with_format(jpeg, ImageFormat::Jpeg);
        let image = image.map_err(|error| damaged(&format!("does not decode ({error})")))?.into_rgb8();
        match self.robot().cameras[camera].stored == Some(size_of(&image)) {
            true => Ok(image),
            false => Err(damaged("has another size than the manifest gives")),
        }
    }

    fn damaged_image(&self, shard: &Shard, frame: usize, camera: usize, problem: &str) -> Error {
        let (episode, camera) = (shard.episode, &self.robot().cameras[camera].name);
        let problem = format!("is corrupt: the image of episode {episode}, camera {camera}, frame {frame} {problem}");
        shard.file.damaged(self.store(), problem)
    }
}
