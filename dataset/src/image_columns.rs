//! Images in a shard. The last column, `images`, has a JPEG for each camera, and is stored as it is, so that one ranged
//! read gives a frame's. A row that an earlier group has too has empty ones. The column before it, `image_index`, says
//! for every row where its frame's images are, and what their checksums are.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use bytes::Bytes;
use image::RgbImage;
use lockstep_store::Result;
use parquet::data_type::{ByteArray, ByteArrayType, Int32Type};
use parquet::errors::Result as ParquetResult;

use crate::manifest::{Group, GroupImages};
use crate::pixels::jpeg_of_quality;
use crate::row_groups::{GroupWriter, unexpected, write};

/// The declarations of the two columns.
pub(crate) const COLUMNS: &str = "\
    required group image_index (LIST) { repeated group list { required int32 element; } } \
    required group images (LIST) { repeated group list { required binary element; } }";
/// Parquet puts its length before each value.
const PREFIX: usize = 4;
const QUALITY: u8 = 90;

/// An image as a shard holds it.
pub(crate) fn to_store(image: &RgbImage) -> Result<Bytes> {
    jpeg_of_quality(image, QUALITY).map(Bytes::from)
}

/// Numbers in a row of `image_index`: the group that holds the images, the bytes from their start to the end of that
/// group, and each camera's size and CRC-32.
pub(crate) fn index_width(cameras: usize) -> usize {
    2 + 2 * cameras
}

/// An episode's images on their way into its shard.
pub(crate) struct ImageColumns<'a> {
    /// Each camera's JPEG of each frame.
    jpegs: &'a [Vec<Bytes>],
    /// The row of `image_index` of each frame that is stored.
    index: HashMap<usize, Vec<i32>>,
    /// The first frame of a group and one of its anchors, for each frame whose images that group holds.
    held: HashSet<(usize, usize)>,
}

impl<'a> ImageColumns<'a> {
    pub fn new(jpegs: &'a [Vec<Bytes>], groups: &[Group]) -> ImageColumns<'a> {
        let mut columns = ImageColumns { jpegs, index: HashMap::new(), held: HashSet::new() };
        for (place, group) in groups.iter().enumerate() {
            let mut to_end = 0;
            for frame in Vec::from_iter(group.anchors()).into_iter().rev() {
                to_end += PREFIX * jpegs.len();
                if columns.index.contains_key(&frame) {
                    continue;
                }
                let own = || jpegs.iter().map(|camera| &camera[frame]);
                to_end += own().map(Bytes::len).sum::<usize>();
                let cells = own().flat_map(|jpeg| [jpeg.len() as i32, crc32fast::hash(jpeg) as i32]);
                columns.index.insert(frame, [place as i32, to_end as i32].into_iter().chain(cells).collect());
                columns.held.insert((group.frame, frame));
            }
        }
        columns
    }

    pub fn write(&self, writer: &mut GroupWriter, group: &Group) -> ParquetResult<()> {
        let cameras = self.jpegs.len();
        let index = Vec::from_iter(group.anchors().flat_map(|frame| self.index[&frame].iter().copied()));
        write::<Int32Type>(writer, &index, Some(index_width(cameras)))?;
        let cells = group.anchors().flat_map(|frame| {
            let is_held = self.held.contains(&(group.frame, frame));
            self.jpegs.iter().map(move |camera| if is_held { camera[frame].clone() } else { Bytes::new() })
        });
        write::<ByteArrayType>(writer, &Vec::from_iter(cells.map(ByteArray::from)), Some(cameras))
    }

    /// Takes the images out of the written groups' ranges, and checks that they lie where the index says.
    pub fn finish(&self, file: &[u8], groups: &mut [Group]) -> ParquetResult<()> {
        let part = |range: Range<u64>| &file[range.start as usize..range.end as usize];
        for group in groups.iter_mut() {
            group.images = group.columns.pop().map(|size| GroupImages { size, crc32_without_latents: 0 });
            group.crc32 = crc32fast::hash(part(group.range()));
            let crc32 = crc32fast::hash(part(group.part(false).range()));
            group.images.iter_mut().for_each(|images| images.crc32_without_latents = crc32);
        }
        for (&frame, row) in &self.index {
            let cells = Located::new(groups, frame, row).ok_or_else(|| unexpected("images"))?.cells;
            if !cells.iter().zip(self.jpegs).all(|(cell, camera)| part(cell.range.clone()) == camera[frame]) {
                return Err(unexpected("images' places"));
            }
        }
        Ok(())
    }
}

/// Where the images of one frame are in their shard.
#[derive(Clone)]
pub(crate) struct Located {
    pub frame: usize,
    /// One for each camera.
    pub cells: Vec<Cell>,
}

#[derive(Clone)]
pub(crate) struct Cell {
    pub range: Range<u64>,
    pub crc32: u32,
}

impl Located {
    /// From a row of `image_index`. `None` if that points outside the images.
    pub fn new(groups: &[Group], frame: usize, row: &[i32]) -> Option<Located> {
        let group = groups.get(row[0] as usize)?;
        let first = group.range().end;
        let last = first + u64::from(group.images?.size);
        let mut end = last.checked_sub(u64::from(row[1] as u32)).filter(|&start| start >= first)?;
        let cell = |&[size, crc32]: &[i32; 2]| {
            let start = end + PREFIX as u64;
            end = start + u64::from(size as u32);
            Cell { range: start..end, crc32: crc32 as u32 }
        };
        let cells = row[2..].as_chunks().0.iter().map(cell).collect();
        (end <= last).then_some(Located { frame, cells })
    }
}
