//! Recordings that are arrays in HDF5 or Zarr. They are described as LeRobot describes its own, so that the rest of
//! the import is the same.

mod camera;
mod hdf5;
mod hdf5_files;
mod layouts;
mod pusht;
mod ranged;
mod zarr;

pub(super) use camera::{CameraArray, Corrections};
pub(super) use hdf5_files::Hdf5Files;
pub(super) use zarr::{Objects, ReplayBuffer, is_replay_buffer};

use std::collections::BTreeMap;
use std::ops::Range;

use lockstep_store::{Error, Object, Result, require};
use serde_json::Value;

use super::ambiguities::Ambiguities;
use super::options::{Channels, Flip, ImportOptions, RATES};
use super::recording::array::Element;
use super::recording::array_episode::Episode;
use super::recording::{Columns, Entry, Feature, Info, Rows, TIMESTAMP, TableSource};
use crate::names::{has_word, short_name};
use crate::writer::MAX_EPISODES;
use camera::ImageEncoding;
use layouts::{Convention, IMAGE_CONVENTION, LIBERO, RATE};

/// The rate is told by this many timestamps.
const TIMED_ROWS: usize = 256;
/// Of this many episodes, the fullest tells what the recording has.
const COMPARED: usize = 8;

/// The files of such a recording.
pub(super) trait Container: Send + Sync {
    fn convention(&self) -> Convention;

    /// In ascending order.
    fn ids(&self) -> Vec<u64>;

    /// The file that holds an episode, unless that is many.
    fn file(&self, id: u64) -> Option<&Object>;

    fn episode(&self, id: u64) -> Result<Episode>;
}

pub(super) struct Arrays {
    pub container: Box<dyn Container>,
    /// Each camera's path, by its name.
    cameras: BTreeMap<String, String>,
    pub corrections: Corrections,
    /// Whether a camera holds image files.
    has_image_files: bool,
    /// The attributes that all episodes must share, each with the flag that takes its place.
    shared: Vec<(&'static str, Option<Value>, &'static str)>,
}

impl Arrays {
    pub fn open(
        container: Box<dyn Container>,
        url: &str,
        options: &ImportOptions,
        open: &mut Ambiguities,
    ) -> Result<(Arrays, Info)> {
        let (convention, count) = (container.convention(), container.ids().len());
        require!((1..=MAX_EPISODES).contains(&count), "{url} has {count} episodes; import takes 1 to {MAX_EPISODES}");
        let model = fullest(&*container)?;
        let (features, cameras) = features(convention, &model)?;

        let takes_cameras = options.cameras.as_ref().is_none_or(|names| names.iter().any(|name| name != "none"));
        let has_cameras = takes_cameras && !cameras.is_empty();
        let layout = convention.layout(&features, &model.attributes, has_cameras);
        if options.task.is_none() && options.task_column.is_none() && layout.task.is_none() {
            ask_for_task(&features, &model, open);
        }
        let fps = options.fps.map_or_else(|| stated_rate(&model), |fps| Ok(Some(fps)))?;
        if fps.is_none() {
            open.add("rate: it does not say how many rows it has a second".into(), "--fps", &[convention.usual_rate()]);
        }
        let orientation = model.attributes.get(IMAGE_CONVENTION);
        // Scripts that replay LIBERO's demonstrations leave the attribute out, and so do real robots with its layout.
        if has_cameras && layout.name == LIBERO && orientation.is_none() && options.flip.is_none() {
            let question = "images: it does not say if they are upside down, as LIBERO's are; if not, give --flip none";
            open.add(question.into(), "--flip", &["both"]);
        }
        let is_upside_down = orientation.is_some_and(|value| value == "opengl");
        let flip = options.flip.unwrap_or(if is_upside_down { Flip::Both } else { Flip::None });
        let shared = [(RATE, options.fps.is_none(), "--fps"), (IMAGE_CONVENTION, options.flip.is_none(), "--flip")];
        let shared = shared.into_iter().filter(|&(_, is_used, _)| is_used);
        let arrays = Arrays {
            has_image_files: cameras.keys().any(|name| features[name].shape().is_empty()),
            shared: shared.map(|(name, _, flag)| (name, model.attributes.get(name).cloned(), flag)).collect(),
            corrections: Corrections { channels: options.channels, flip },
            container,
            cameras,
        };
        // Without a rate, the import ends at the open question.
        Ok((arrays, Info::of_arrays(convention.robot(), fps.unwrap_or(*RATES.end()), features, layout)))
    }

    pub fn entries(&self) -> Vec<Entry> {
        self.container.ids().into_iter().map(|id| Entry { id, ..Entry::default() }).collect()
    }

    pub fn rows_of(&self, entry: &Entry, columns: &Columns) -> Result<Rows> {
        let episode = self.container.episode(entry.id)?;
        for (name, usual, flag) in &self.shared {
            let own = episode.attributes.get(*name);
            let [shown, usual_shown] = [own, usual.as_ref()].map(|value| value.map_or("none".into(), Value::to_string));
            require!(
                own == usual.as_ref(),
                "{} has the {name} {shown}, and another episode {usual_shown}; import them apart, or give {flag}",
                episode.key
            );
        }
        let range = episode.rows(columns.all().next().unwrap_or("action"))?;
        let is_ignored = episode.group.array(TIMESTAMP)?.is_some() && episode.timestamps(&range)?.is_none();
        let warning = is_ignored.then(|| format!("its {TIMESTAMP} is not one number for each row, and is ignored"));
        Ok(Rows { file: TableSource::Arrays(Box::new(episode)), range, warnings: Vec::from_iter(warning) })
    }

    /// Checks that an episode has a camera's images, and reads none yet.
    pub fn camera(&self, name: &str, episode: &Episode, rows: &Range<usize>) -> Result<CameraArray> {
        let path = &self.cameras[name];
        CameraArray::new(path, episode.array(path, rows)?, rows.clone(), self.corrections)
    }

    /// What is done to the images, for the user.
    pub fn corrections_made(&self) -> Vec<&'static str> {
        let Corrections { channels, flip } = self.corrections;
        let flipped = match flip {
            Flip::None => None,
            Flip::Vertical => Some("flipped top to bottom (--flip vertical)"),
            Flip::Both => Some("turned by 180° (--flip both)"),
        };
        let is_swapped = channels.map_or(self.has_image_files, |channels| channels == Channels::Bgr);
        flipped.into_iter().chain(is_swapped.then_some("red and blue swapped (--channels bgr)")).collect()
    }
}

/// Of the first readable episodes, the one with the most arrays. A recorder's first try may lack a camera, or all.
fn fullest(container: &dyn Container) -> Result<Episode> {
    let (mut readable, mut first_error) = (Vec::new(), None);
    for id in container.ids() {
        match container
            .episode(id)
            .and_then(|episode| Ok((features(container.convention(), &episode)?.0.len(), episode)))
        {
            Err(error @ Error::Invalid(_)) => first_error = first_error.or(Some(error)),
            outcome => readable.push(outcome?),
        }
        if readable.len() == COMPARED {
            break;
        }
    }
    let fullest = readable.into_iter().rev().max_by_key(|&(arrays, _)| arrays);
    fullest.map(|(_, episode)| episode).ok_or_else(|| first_error.expect("there is an episode"))
}

/// The features by name, and the path of each camera among them. Cameras get the names that LeRobot gives them.
fn features(
    convention: Convention,
    episode: &Episode,
) -> Result<(BTreeMap<String, Feature>, BTreeMap<String, String>)> {
    let (mut features, mut cameras) = (BTreeMap::new(), BTreeMap::new());
    for path in episode.group.paths()?.into_iter().filter(|path| !convention.ignores(path)) {
        let Some(array) = episode.group.array(&path)? else { continue };
        if let Some(form) = ImageEncoding::of(&path, &array) {
            let name = format!("observation.images.{}", short_name(&path));
            features.insert(name.clone(), Feature::new("image", &form.shape(), &[]));
            cameras.insert(name, path);
        } else if matches!(array.element, Element::Number(_)) && !array.shape.is_empty() {
            let names = convention.names(&path, array.width());
            features.insert(path, Feature::new("float64", array.row_shape(), &names));
        } else {
            features.insert(path, Feature::new(if array.element.is_text() { "string" } else { "other" }, &[], &[]));
        }
    }
    Ok((features, cameras))
}

fn ask_for_task(features: &BTreeMap<String, Feature>, episode: &Episode, open: &mut Ambiguities) {
    let arrays = features.iter().filter(|(_, feature)| feature.dtype == "string").map(|(name, _)| name);
    let attributes = episode.attributes.iter().filter(|(_, value)| value.is_string()).map(|(name, _)| name);
    let attributes = attributes.filter(|name| has_word(name, "lang language instruction task prompt"));
    match Vec::from_iter(arrays.chain(attributes).map(String::as_str))[..] {
        [] => open.add("task: it does not say what the robot does".into(), "--task", &["what the robot does"]),
        ref names @ [likely, ..] => {
            let question = format!("task: it has text in {}; --task gives a text of your own", names.join(", "));
            open.add(question, "--task-column", &[likely]);
        }
    }
}

/// By an attribute, or else by the timestamps in seconds.
fn stated_rate(episode: &Episode) -> Result<Option<f64>> {
    let mut rate = episode.attributes.get(RATE).and_then(Value::as_f64);
    if rate.is_none()
        && let Ok(rows) = episode.rows(TIMESTAMP)
        && let Some(array) = episode.timestamps(&rows)?
    {
        let times = array.numbers(rows.start..rows.end.min(rows.start + TIMED_ROWS))?;
        let mut steps = Vec::from_iter(times.windows(2).map(|pair| pair[1] - pair[0]));
        steps.sort_by(f64::total_cmp);
        // Steps of just 1 count rows.
        rate = steps.get(steps.len() / 2).filter(|&&step| step != 1.0).map(|step| (10.0 / step).round() / 10.0);
    }
    Ok(rate.filter(|rate| RATES.contains(rate)))
}
