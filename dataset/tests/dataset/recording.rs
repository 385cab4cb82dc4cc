//! Writes small LeRobot v2.1 recordings, whose values tell which episode and row they came from.

use std::fs;
use std::io::{Cursor, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;

use arrow_array::types::Float32Type;
use arrow_array::{ArrayRef, BinaryArray, Float32Array, Int64Array, ListArray, RecordBatch};
use image::{ImageFormat, RgbImage};
use lockstep_dataset::{ImportOptions, Random};
use lockstep_store::Result;
use parquet::arrow::ArrowWriter;
use parquet::basic::Compression;
use parquet::file::properties::WriterProperties;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::Made;

use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;

pub const STATE: &str = "observation.state";
pub const ACTION: &str = "action";

pub type Columns = Vec<(&'static str, ArrayRef)>;

pub type Column<'a> = (&'a str, &'a dyn Fn(usize, usize) -> f32);

pub struct Recording {
    pub folder: TempDir,
    pub fps: f64,
    pub lengths: Vec<usize>,
}

pub fn state(episode: usize, row: usize) -> Vec<f32> {
    vec![row as f32, episode as f32, (row % 7) as f32]
}

pub fn action(episode: usize, row: usize) -> Vec<f32> {
    vec![row as f32 + 0.5, -(episode as f32), (row % 2) as f32]
}

/// Each arm moves along a line, turns about z and closes its hand.
pub fn pose(time: f32) -> Vec<f32> {
    let arm = |side: f32| {
        let (sin, cos) = libm::sincosf(side * (0.05 + 0.002 * time) * time);
        [0.01 * time, side, 0.001 * time * time, cos, sin, 0.0, -sin, cos, 0.0].into_iter().chain([0.02 * time; 22])
    };
    arm(1.0).chain(arm(-1.0)).collect()
}

/// Standard normal, and the same for the same arguments.
pub fn noise(episode: usize, row: usize, purpose: &str) -> f32 {
    Random::new(0, episode as u64, row as u64, purpose).normal()
}

pub fn wave(episode: usize, row: usize) -> f32 {
    libm::sinf(row as f32 / 10.0 + episode as f32)
}

/// Neighbouring frames differ by far more than compression changes them.
pub fn colour(camera: usize, frame: usize) -> [u8; 3] {
    [40 + 20 * (frame % 9) as u8, 40 + 20 * (frame / 9 % 9) as u8, 60 + 40 * camera as u8]
}

/// Its left half has the frame's colour, and its right half is lighter.
pub fn camera_image(camera: usize, frame: usize, [height, width]: [usize; 2]) -> RgbImage {
    let pixel = |x, _| colour(camera, frame).map(|level| level + if 2 * x < width as u32 { 0 } else { 50 }).into();
    RgbImage::from_fn(width as u32, height as u32, pixel)
}

pub fn lists(rows: impl Iterator<Item = Vec<f32>>) -> ArrayRef {
    Arc::new(ListArray::from_iter_primitive::<Float32Type, _, _>(rows.map(|row| Some(row.into_iter().map(Some)))))
}

/// In row groups that end in the middle of episodes.
pub fn write_parquet(path: &Path, columns: Vec<(impl AsRef<str>, ArrayRef)>) {
    write_compressed(path, RecordBatch::try_from_iter(columns).unwrap(), Compression::UNCOMPRESSED);
}

pub fn write_compressed(path: &Path, batch: RecordBatch, compression: Compression) {
    let properties = WriterProperties::builder().set_compression(compression).set_max_row_group_row_count(Some(37));
    let file = fs::File::create(path).unwrap();
    let mut writer = ArrowWriter::try_new(file, batch.schema(), Some(properties.build())).unwrap();
    writer.write(&batch).unwrap();
    writer.close().unwrap();
}

pub fn integers(values: impl IntoIterator<Item = usize>) -> ArrayRef {
    Arc::new(Int64Array::from_iter_values(values.into_iter().map(|value| value as i64)))
}

impl Recording {
    /// Three columns of state and action, and no camera.
    pub fn new(fps: f64, lengths: &[usize]) -> Recording {
        let recording = Recording { folder: tempfile::tempdir().unwrap(), fps, lengths: lengths.to_vec() };
        let feature = json!({"dtype": "float32", "shape": [3], "names": ["shoulder", "elbow", "gripper"]});
        let info = json!({
            "codebase_version": "v2.1", "robot_type": "arm", "fps": fps, "chunks_size": 1000,
            "total_episodes": lengths.len(),
            "data_path": "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
            "video_path": "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
            "features": {STATE: feature, ACTION: feature},
        });
        recording.write("meta/info.json", info.to_string());
        recording.list_episodes(0..lengths.len());
        (0..lengths.len()).for_each(|episode| recording.set_columns(episode, Vec::new()));
        recording
    }

    /// With these columns, each of which has a name and a value for each episode and row.
    pub fn of(fps: f64, lengths: &[usize], state: &[Column], action: &[Column]) -> Recording {
        let recording = Recording::new(fps, lengths);
        for (feature, columns) in [(STATE, state), (ACTION, action)] {
            let names = Vec::from_iter(columns.iter().map(|(name, _)| name));
            recording.edit_info(|info| {
                info["features"][feature] = json!({"dtype": "float32", "shape": [names.len()], "names": names})
            });
        }
        for (episode, &rows) in lengths.iter().enumerate() {
            let values = |columns: &[Column]| {
                lists((0..rows).map(|row| columns.iter().map(|(_, value)| value(episode, row)).collect()))
            };
            recording.set_columns(episode, vec![(STATE, values(state)), (ACTION, values(action))]);
        }
        recording
    }

    /// Gives each episode its task.
    pub fn with_tasks(self, tasks: &[&str]) -> Recording {
        let line = |(id, task): (usize, &&str)| {
            format!("{}\n", json!({"episode_index": id, "tasks": [task], "length": self.lengths[id]}))
        };
        self.write("meta/episodes.jsonl", tasks.iter().enumerate().map(line).collect::<String>());
        self
    }

    /// FACT's columns at 20 Hz. Actions are one row ahead of the state.
    pub fn with_poses_and_touch(lengths: &[usize]) -> Recording {
        let names = ["observation.state_eef62", "action.eef62_absolute", "observation.tactile_force"];
        let recording = Recording::new(20.0, lengths);
        for (name, width) in names.into_iter().zip([62, 62, 60]) {
            recording.edit_info(|info| info["features"][name] = json!({"dtype": "float32", "shape": [width]}));
        }
        for (episode, &rows) in lengths.iter().enumerate() {
            let poses = |ahead| lists((0..rows).map(|row| pose((row + ahead) as f32)));
            let touch = lists((0..rows).map(|row| (0..60).map(|channel| (100 * row + channel) as f32).collect()));
            recording.set_columns(episode, names.into_iter().zip([poses(0), poses(1), touch]).collect());
        }
        recording
    }

    pub fn with_cameras(self, cameras: &[&str]) -> Recording {
        for (index, camera) in cameras.iter().enumerate() {
            self.declare_camera(camera, json!({"dtype": "video", "shape": [48, 64, 3]}));
            for (episode, &frames) in self.lengths.iter().enumerate() {
                self.write_video(camera, episode, (0..frames).map(|frame| colour(index, frame)), &[]);
            }
        }
        self
    }

    /// With cameras whose images are in the tables.
    pub fn with_images(self, cameras: &[&str], size: [usize; 2]) -> Recording {
        cameras.iter().for_each(|camera| self.declare_camera(camera, json!({"dtype": "image"})));
        for (episode, &frames) in self.lengths.iter().enumerate() {
            let mut columns = self.columns_without_time(episode);
            for (index, camera) in cameras.iter().enumerate() {
                let png = |frame| {
                    let mut bytes = Vec::new();
                    camera_image(index, frame, size).write_to(&mut Cursor::new(&mut bytes), ImageFormat::Png).unwrap();
                    bytes
                };
                let cells = BinaryArray::from_iter_values((0..frames).map(png));
                columns.push((format!("observation.images.{camera}"), Arc::new(cells)));
            }
            self.write_table(episode, columns);
        }
        self
    }

    pub fn declare_camera(&self, camera: &str, feature: Value) {
        self.edit_info(|info| info["features"][format!("observation.images.{camera}")] = feature);
    }

    pub fn import(&self, options: &ImportOptions) -> Result<Made> {
        Made::importing(self.folder.path(), options)
    }

    /// Creates the folder that the file is in.
    pub fn path(&self, key: &str) -> PathBuf {
        let path = self.folder.path().join(key);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    pub fn table(&self, episode: usize) -> PathBuf {
        self.path(&format!("data/chunk-000/episode_{episode:06}.parquet"))
    }

    pub fn video(&self, camera: &str, episode: usize) -> PathBuf {
        self.path(&format!("videos/chunk-000/observation.images.{camera}/episode_{episode:06}.mp4"))
    }

    pub fn write(&self, key: &str, bytes: impl AsRef<[u8]>) {
        fs::write(self.path(key), bytes).unwrap();
    }

    pub fn edit_info(&self, edit: impl FnOnce(&mut Value)) {
        let mut info = serde_json::from_slice(&fs::read(self.path("meta/info.json")).unwrap()).unwrap();
        edit(&mut info);
        self.write("meta/info.json", info.to_string());
    }

    /// Writes an episode's table with these columns in place of, or besides, the usual ones.
    pub fn set_columns(&self, episode: usize, mut columns: Columns) {
        let rows = 0..self.lengths[episode];
        let times = rows.clone().map(|row| (row as f64 / self.fps) as f32);
        let usual: Columns = vec![
            (STATE, lists(rows.clone().map(|row| state(episode, row)))),
            (ACTION, lists(rows.clone().map(|row| action(episode, row)))),
            ("timestamp", Arc::new(Float32Array::from_iter_values(times))),
            ("episode_index", Arc::new(Int64Array::from_value(episode as i64, rows.len()))),
        ];
        for (name, column) in usual {
            if columns.iter().all(|(other, _)| *other != name) {
                columns.push((name, column));
            }
        }
        self.write_table(episode, columns);
    }

    /// An episode's table as it stands, without its timestamps.
    pub fn columns_without_time(&self, episode: usize) -> Vec<(String, ArrayRef)> {
        let reader = ParquetRecordBatchReaderBuilder::try_new(fs::File::open(self.table(episode)).unwrap()).unwrap();
        let batch = reader.build().unwrap().next().unwrap().unwrap();
        let names = Vec::from_iter(batch.schema().fields().iter().map(|field| field.name().clone()));
        names.into_iter().zip(batch.columns().iter().cloned()).filter(|(name, _)| name != "timestamp").collect()
    }

    pub fn write_table(&self, episode: usize, columns: Vec<(impl AsRef<str>, ArrayRef)>) {
        write_parquet(&self.table(episode), columns);
    }

    pub fn set_times(&self, episode: usize, time_of: impl Fn(f64) -> f64) {
        let times = (0..self.lengths[episode]).map(|row| time_of(row as f64) as f32);
        self.set_columns(episode, vec![("timestamp", Arc::new(Float32Array::from_iter_values(times)))]);
    }

    /// Gives the episodes the values of these others, as a tool does that deletes some and numbers the rest anew.
    pub fn renumber(&self, originals: &[usize]) {
        for (episode, &original) in originals.iter().enumerate() {
            let rows =
                |of: fn(usize, usize) -> Vec<f32>| lists((0..self.lengths[episode]).map(|row| of(original, row)));
            self.set_columns(episode, vec![(STATE, rows(state)), (ACTION, rows(action))]);
        }
        self.list_episodes(0..originals.len());
    }

    /// Rewords the task of all listed episodes.
    pub fn reword(&self, task: &str) {
        let lines = fs::read_to_string(self.path("meta/episodes.jsonl")).unwrap();
        self.write("meta/episodes.jsonl", lines.replace("Wave.", task));
    }

    /// Lists only these episodes, as a recording does while it grows.
    pub fn list_episodes(&self, episodes: Range<usize>) {
        let line =
            |id: usize| format!("{}\n", json!({"episode_index": id, "tasks": ["Wave."], "length": self.lengths[id]}));
        self.write("meta/episodes.jsonl", episodes.map(line).collect::<String>());
    }

    /// Frames of one colour each, with B-frames, so that they are not stored in the order in which they are shown.
    pub fn write_video(&self, camera: &str, episode: usize, colours: impl Iterator<Item = [u8; 3]>, options: &[&str]) {
        self.encode(&self.video(camera, episode), colours, options);
    }

    pub fn encode(&self, path: &Path, colours: impl Iterator<Item = [u8; 3]>, options: &[&str]) {
        let input = format!("-v error -y -f rawvideo -pix_fmt rgb24 -s 64x48 -r {} -i -", self.fps);
        let mut command = Command::new("ffmpeg");
        command.args(input.split(' ')).args("-c:v mpeg4 -q:v 1 -bf 2".split(' ')).args(options);
        let mut child = command.arg(path).stdin(Stdio::piped()).spawn().unwrap();
        let pixels: Vec<u8> = colours.flat_map(|colour| colour.repeat(64 * 48)).collect();
        child.stdin.take().unwrap().write_all(&pixels).unwrap();
        assert!(child.wait().unwrap().success());
    }
}
