//! An episode as a Parquet file. A row is a block, and a row group is a chain of blocks 16 frames apart.

use std::sync::Arc;

use bytes::Bytes;
use half::f16;
use parquet::basic::{Compression, ZstdLevel};
use parquet::column::reader::ColumnReaderImpl;
use parquet::data_type::{ByteArray, ByteArrayType, DataType, FloatType, Int64Type};
use parquet::errors::{ParquetError, Result};
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::file::serialized_reader::SerializedPageReader;
use parquet::file::writer::{SerializedFileWriter, SerializedRowGroupWriter};
use parquet::schema::parser::parse_message_type;
use parquet::schema::types::SchemaDescriptor;

use crate::episode::{Episode, Series};
use crate::manifest::Group;
use crate::{Encoder, HORIZON, MAX_BLOCKS, Robot, TOUCH_FRAMES};

/// The size of a row group before compression.
const GROUP_BYTES: usize = 1 << 20;
/// However large the rows, a group is long enough that repeating three at each cut does not dominate.
const MIN_GROUP_ROWS: usize = 16;

/// The columns of one dataset's shards.
pub(crate) struct Layout {
    schema: SchemaDescriptor,
    latent: usize,
    /// The lengths of the lists `state`, `action`, `future_state` and, with a sensor, `touch`.
    lists: Vec<usize>,
}

/// A decoded row group, in physical units.
pub(crate) struct Rows {
    pub episode: u64,
    pub first_frame: usize,
    pub latent: Series<f16>,
    pub state: Series<f32>,
    pub action: Series<f32>,
    pub future_state: Series<f32>,
    pub touch: Option<Series<f32>>,
}

/// Rows between the starts of consecutive samples of a chain: 1 if the stride divides 16.
pub(crate) fn rows_between_samples(stride: usize) -> usize {
    stride >> stride.trailing_zeros().min(HORIZON.ilog2())
}

fn compression() -> Compression {
    Compression::ZSTD(ZstdLevel::default())
}

impl Layout {
    pub fn new(robot: &Robot, encoder: &Encoder) -> crate::Result<Layout> {
        let state = robot.state_names.len();
        let mut lists = vec![state, HORIZON * robot.action_names.len(), HORIZON * state];
        lists.extend(robot.touch.map(|_| TOUCH_FRAMES * robot.touch_width()));
        let list =
            |name| format!("required group {name} (LIST) {{ repeated group list {{ required float element; }} }}");
        let fields: String = ["state", "action", "future_state", "touch"][..lists.len()].iter().map(list).collect();
        let message = format!(
            "message block {{ required int64 episode; required int64 frame; required binary latent; {fields} }}"
        );
        let schema = parse_message_type(&message).map_err(|error| crate::Error::System(error.to_string()))?;
        Ok(Layout { schema: SchemaDescriptor::new(Arc::new(schema)), latent: encoder.latent.iter().product(), lists })
    }

    pub fn encode(&self, episode: &Episode, stride: usize) -> Result<(Vec<u8>, Vec<Group>)> {
        let properties = WriterProperties::builder()
            .set_created_by("lockstep".into())
            .set_compression(compression())
            .set_dictionary_enabled(false)
            .set_statistics_enabled(EnabledStatistics::None)
            .set_column_statistics_enabled("episode".into(), EnabledStatistics::Chunk)
            .set_offset_index_disabled(true)
            .build();
        let mut file = SerializedFileWriter::new(Vec::new(), self.schema.root_schema_ptr(), Arc::new(properties))?;
        let mut groups = self.plan(episode.frames(), stride);
        for group in &mut groups {
            let mut writer = file.next_row_group()?;
            write_rows(&mut writer, episode, group)?;
            let written = writer.close()?;
            group.offset = written.column(0).byte_range().0;
            group.columns = written.columns().iter().map(|column| column.compressed_size() as u32).collect();
        }
        let bytes = file.into_inner()?;
        for group in &mut groups {
            group.crc32 = crc32fast::hash(&bytes[group.range().start as usize..group.range().end as usize]);
        }
        Ok((bytes, groups))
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
                groups.push(Group { frame, rows, samples: samples as u32, offset: 0, columns: Vec::new(), crc32: 0 });
            }
        }
        groups
    }

    /// Decodes the bytes of `group.range()`, whose checksum the caller has checked.
    pub fn decode(&self, episode: u64, group: &Group, bytes: &Bytes) -> Result<Rows> {
        let unexpected = |what: &str| ParquetError::General(format!("its {what} differ from the manifest's"));
        if group.columns.len() != self.schema.num_columns() {
            return Err(unexpected("columns"));
        }
        let episodes = self.read::<Int64Type>(group, bytes, 0, 1)?;
        let frames = self.read::<Int64Type>(group, bytes, 1, 1)?;
        if episodes.iter().any(|&id| id as u64 != episode) || !frames.iter().map(|&t| t as usize).eq(group.anchors()) {
            return Err(unexpected("episode or frames"));
        }
        let mut latent = Series { width: self.latent, values: Vec::with_capacity(group.rows * self.latent) };
        for row in self.read::<ByteArrayType>(group, bytes, 2, 1)? {
            if row.len() != 2 * self.latent {
                return Err(unexpected("latents"));
            }
            latent.values.extend(row.data().as_chunks().0.iter().map(|&pair| f16::from_le_bytes(pair)));
        }
        let list = |index: usize| -> Result<Series<f32>> {
            let width = self.lists[index];
            Ok(Series { width, values: self.read::<FloatType>(group, bytes, 3 + index, width)? })
        };
        let touch = (self.lists.len() > 3).then(|| list(3)).transpose()?;
        let (state, action, future_state) = (list(0)?, list(1)?, list(2)?);
        Ok(Rows { episode, first_frame: group.frame, latent, state, action, future_state, touch })
    }

    fn read<T: DataType>(&self, group: &Group, bytes: &Bytes, index: usize, width: usize) -> Result<Vec<T::T>> {
        let column = self.schema.column(index);
        let chunk = ColumnChunkMetaData::builder(column.clone())
            .set_compression(compression())
            .set_data_page_offset(group.columns[..index].iter().copied().map(i64::from).sum())
            .set_total_compressed_size(group.columns[index].into())
            .build()?;
        let pages = SerializedPageReader::new(Arc::new(bytes.clone()), &chunk, group.rows, None)?;
        let count = group.rows * width;
        let (mut values, mut defined, mut repeated) = (Vec::with_capacity(count), Vec::new(), Vec::new());
        let mut reader = ColumnReaderImpl::<T>::new(column.clone(), Box::new(pages));
        reader.read_records(group.rows, Some(&mut defined), Some(&mut repeated), &mut values)?;
        if values.len() != count {
            return Err(ParquetError::General(format!("{} has {} values, not {count}", column.path(), values.len())));
        }
        Ok(values)
    }
}

type Writer<'a> = SerializedRowGroupWriter<'a, Vec<u8>>;

fn write_rows(writer: &mut Writer, episode: &Episode, group: &Group) -> Result<()> {
    write::<Int64Type>(writer, &vec![episode.id as i64; group.rows], None)?;
    write::<Int64Type>(writer, &group.anchors().map(|t| t as i64).collect::<Vec<_>>(), None)?;
    let latent = |t| -> ByteArray {
        episode.latent.row(t).iter().map(|value| value.to_le_bytes()).collect::<Vec<_>>().into_flattened().into()
    };
    write::<ByteArrayType>(writer, &group.anchors().map(latent).collect::<Vec<_>>(), None)?;

    let mut list = |series: &Series<f32>, offset: isize, frames: usize| {
        let rows: Vec<_> = group.anchors().map(|t| series.window(t, offset, frames)).collect();
        write::<FloatType>(writer, &rows.concat(), Some(frames * series.width))
    };
    list(&episode.state, 0, 1)?;
    list(&episode.action, 0, HORIZON)?;
    list(&episode.state, 1, HORIZON)?;
    episode.touch.iter().try_for_each(|touch| list(touch, 1 - HORIZON as isize, TOUCH_FRAMES))
}

fn write<T: DataType>(writer: &mut Writer, values: &[T::T], list_length: Option<usize>) -> Result<()> {
    let mut column = writer.next_column()?.ok_or_else(|| ParquetError::General("a column too many".into()))?;
    match list_length {
        None => column.typed::<T>().write_batch(values, None, None)?,
        Some(length) => {
            let defined = vec![1; values.len()];
            let mut repeated = defined.clone();
            repeated.iter_mut().step_by(length).for_each(|level| *level = 0);
            column.typed::<T>().write_batch(values, Some(&defined), Some(&repeated))?
        }
    };
    column.close()
}
