//! An episode as a Parquet file. A row is a block, and a row group is a chain of blocks 16 frames apart.

use std::sync::Arc;

use bytes::Bytes;
use half::f16;
use parquet::data_type::{ByteArrayType, FloatType, Int32Type, Int64Type};
use parquet::errors::Result;

use crate::episode::{Episode, Motion, Series};
use crate::image_columns::{self, ImageColumns, Located};
use crate::manifest::{Encoder, FIRST_LIST, Group, Shard};
use crate::robot::Robot;
use crate::row_groups::{GroupWriter, Schema, cell_of_halves, float_list, halves, unexpected, write};
use crate::{HORIZON, MAX_BLOCKS, TOUCH_FRAMES};

/// The size of a row group before compression.
const GROUP_BYTES: usize = 1 << 20;
/// However large the rows, a group is long enough that repeating three at each cut does not dominate.
const MIN_GROUP_ROWS: usize = 16;

/// The columns of one dataset's shards.
pub(crate) struct Layout {
    schema: Schema,
    /// The schema of a shard with images.
    with_images: Schema,
    cameras: usize,
    latent: usize,
    /// The lengths of the lists `state`, `action`, `future_state` and, with a sensor, `touch`.
    lists: Vec<usize>,
}

/// A decoded row group, in physical units.
pub(crate) struct Rows {
    first_frame: usize,
    /// `None` if they were not asked for, or there are none.
    pub latent: Option<Arc<Series<f16>>>,
    pub state: Series<f32>,
    action: Series<f32>,
    future_state: Series<f32>,
    touch: Option<Series<f32>>,
    /// Where each row's images are. Empty if there are none.
    pub images: Vec<Located>,
}

impl Rows {
    /// The row that is anchored at a frame.
    pub fn row_at(&self, frame: usize) -> Option<usize> {
        let offset = frame.checked_sub(self.first_frame)?;
        Some(offset / HORIZON).filter(|&row| offset.is_multiple_of(HORIZON) && row < self.state.len())
    }

    pub fn state_at(&self, frame: usize) -> Option<&[f32]> {
        match frame.checked_sub(self.first_frame)? {
            0 => Some(self.state.row(0)),
            offset => self.future_state.values.chunks_exact(self.state.width).nth(offset - 1),
        }
    }

    pub fn action_at(&self, frame: usize) -> Option<&[f32]> {
        self.action.values.chunks_exact(self.action.width / HORIZON).nth(frame.checked_sub(self.first_frame)?)
    }

    pub fn touch_at(&self, frame: usize) -> Option<&[f32]> {
        let touch = self.touch.as_ref()?;
        let offset = (frame + HORIZON - 1).checked_sub(self.first_frame)?;
        let row = (offset / HORIZON).min(touch.len() - 1);
        touch.row(row).chunks_exact(touch.width / TOUCH_FRAMES).nth(offset - row * HORIZON)
    }
}

/// Rows between the starts of consecutive samples of a chain: 1 if the stride divides 16.
pub(crate) fn rows_between_samples(stride: usize) -> usize {
    stride >> stride.trailing_zeros().min(HORIZON.ilog2())
}

impl Layout {
    pub fn new(robot: &Robot, encoder: &Encoder) -> lockstep_store::Result<Layout> {
        let state = robot.state_names.len();
        let mut lists = vec![state, HORIZON * robot.action_names.len(), HORIZON * state];
        lists.extend(robot.touch.map(|_| TOUCH_FRAMES * robot.touch_width()));
        let fields: String = ["state", "action", "future_state", "touch"].map(float_list)[..lists.len()].concat();
        let schema = |more: &str| {
            let first = "required int64 episode; required int64 frame; required binary latent;";
            Schema::parse(&format!("message block {{ {first} {fields} {more} }}"))
        };
        Ok(Layout {
            schema: schema("")?,
            with_images: schema(image_columns::COLUMNS)?,
            cameras: robot.cameras.len(),
            latent: encoder.latent.iter().product(),
            lists,
        })
    }

    pub fn encode(&self, episode: &Episode, stride: usize) -> Result<(Vec<u8>, Vec<Group>)> {
        let groups = self.plan(episode.anchors(), stride);
        if episode.images.is_empty() {
            return self.schema.encode(groups, |writer, group| write_rows(writer, episode, group));
        }
        let images = ImageColumns::new(&episode.images, &groups);
        let (file, mut groups) = self.with_images.encode(groups, |writer, group| {
            write_rows(writer, episode, group)?;
            images.write(writer, group)
        })?;
        images.finish(&file, &mut groups)?;
        Ok((file, groups))
    }

    /// Cuts each chain into groups of about equal size, each of which holds all the rows of its own samples.
    pub fn plan(&self, frames: usize, stride: usize) -> Vec<Group> {
        let row_bytes = 2 * self.latent + 4 * self.lists.iter().sum::<usize>();
        let spacing = rows_between_samples(stride);
        let most_samples = ((GROUP_BYTES / row_bytes).max(MIN_GROUP_ROWS) - MAX_BLOCKS) / spacing + 1;
        let mut groups = Vec::new();
        for first in (0..frames.min(spacing * HORIZON)).step_by(stride) {
            let starts: Vec<usize> = (first..frames).step_by(spacing * HORIZON).collect();
            for starts in starts.chunks(starts.len().div_ceil(starts.len().div_ceil(most_samples))) {
                let (frame, samples) = (starts[0], starts.len());
                let rows = ((samples - 1) * spacing + MAX_BLOCKS).min((frames - frame).div_ceil(HORIZON));
                groups.push(Group::new(frame, rows, samples));
            }
        }
        groups
    }

    /// Decodes the bytes of [`Group::part`], whose checksum the caller has checked.
    pub fn decode(&self, shard: &Shard, group: &Group, bytes: &Bytes, with_latents: bool) -> Result<Rows> {
        let group = &*group.part(with_latents);
        let schema = self.schema_of(group);
        if with_latents || group.images.is_none() {
            let episodes = schema.read::<Int64Type>(group, bytes, 0, 1)?;
            let frames = schema.read::<Int64Type>(group, bytes, 1, 1)?.into_iter().map(|t| t as usize);
            if episodes.iter().any(|&id| id as u64 != shard.episode) || !frames.eq(group.anchors()) {
                return Err(unexpected("episode or frames"));
            }
        }
        let latent = (with_latents && self.latent > 0).then(|| self.decode_latents(group, bytes)).transpose()?;
        let list = |index: usize| -> Result<Series<f32>> {
            let width = self.lists[index];
            Ok(Series { width, values: schema.read::<FloatType>(group, bytes, FIRST_LIST + index, width)? })
        };
        let touch = (self.lists.len() > 3).then(|| list(3)).transpose()?;
        let (state, action, future_state) = (list(0)?, list(1)?, list(2)?);
        let images = if group.images.is_some() { self.locate_images(shard, group, bytes)? } else { Vec::new() };
        Ok(Rows { first_frame: group.frame, latent, state, action, future_state, touch, images })
    }

    fn schema_of(&self, group: &Group) -> &Schema {
        if group.images.is_some() { &self.with_images } else { &self.schema }
    }

    fn locate_images(&self, shard: &Shard, group: &Group, bytes: &Bytes) -> Result<Vec<Located>> {
        let width = image_columns::index_width(self.cameras);
        let index = self.with_images.read::<Int32Type>(group, bytes, FIRST_LIST + self.lists.len(), width)?;
        let rows = group.anchors().zip(index.chunks_exact(width));
        rows.map(|(frame, row)| Located::new(&shard.groups, frame, row).ok_or_else(|| unexpected("images"))).collect()
    }

    fn decode_latents(&self, group: &Group, bytes: &Bytes) -> Result<Arc<Series<f16>>> {
        let mut latent = Series { width: self.latent, values: Vec::with_capacity(group.rows * self.latent) };
        for row in self.schema_of(group).read::<ByteArrayType>(group, bytes, 2, 1)? {
            if row.len() != 2 * self.latent {
                return Err(unexpected("latents"));
            }
            latent.values.extend(halves(row.data()));
        }
        Ok(latent.into())
    }
}

fn write_rows(writer: &mut GroupWriter, episode: &Episode, group: &Group) -> Result<()> {
    write::<Int64Type>(writer, &vec![episode.id as i64; group.rows], None)?;
    write::<Int64Type>(writer, &group.anchors().map(|t| t as i64).collect::<Vec<_>>(), None)?;
    let latent = |t| cell_of_halves(episode.latent.row(t));
    write::<ByteArrayType>(writer, &group.anchors().map(latent).collect::<Vec<_>>(), None)?;

    let mut list = |series: &Series<f32>, offset: isize, frames: usize| {
        let rows: Vec<_> = group.anchors().map(|t| series.window(t, offset, frames)).collect();
        write::<FloatType>(writer, &rows.concat(), Some(frames * series.width))
    };
    let Motion { state, action, touch } = &episode.motion;
    list(state, 0, 1)?;
    list(action, 0, HORIZON)?;
    list(state, 1, HORIZON)?;
    touch.iter().try_for_each(|touch| list(touch, 1 - HORIZON as isize, TOUCH_FRAMES))
}
