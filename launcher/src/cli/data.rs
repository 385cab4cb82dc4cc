//! What the user can type after `lockstep data`.

use std::path::PathBuf;

use clap::{Args, Subcommand};
use lockstep_dataset::{ActionKind, Channels, EpisodeList, Flip};

#[derive(Subcommand)]
pub enum DataCommand {
    /// Write demonstrations of a task that needs vision and touch, or with --for planner16 of one that needs memory
    Synth {
        #[arg(long, value_name = "URL")]
        out: String,
        #[arg(long, value_name = "N", default_value_t = 64)]
        episodes: usize,
        #[arg(long, value_name = "S", default_value_t = 0)]
        seed: u64,
        #[command(flatten)]
        split: Split,
        /// Also this many short episodes that begin after a mishap, which a policy needs for `eval --closed-loop`
        #[arg(long, value_name = "N", default_value_t = 0)]
        recoveries: usize,
        /// A config of the model family to write for [default: FACT]
        #[arg(long = "for", value_name = "CONFIG")]
        config: Option<String>,
    },
    /// Convert a recording in LeRobot's format, HDF5 or Zarr. After an interruption, the same command goes on
    Import(Box<Import>),
    /// Describe a dataset, and warn of what is odd in it
    Inspect {
        #[arg(required_unless_present = "html")]
        url: Option<String>,
        #[arg(long)]
        json: bool,
        /// Write a page of tiles, curves and histograms [default: to standard output]
        #[arg(long, value_name = "FILE", conflicts_with = "json")]
        html: Option<Option<PathBuf>>,
    },
    /// Read a whole dataset and check every checksum
    Verify { url: String },
}

#[derive(Args)]
pub struct Split {
    /// Keep N episodes for evaluation: the last of each task in turn [default: a tenth]
    #[arg(long, value_name = "N")]
    pub holdout: Option<usize>,
    /// Frames between the starts of samples
    #[arg(long, value_name = "N", default_value_t = 1)]
    pub stride: usize,
}

#[derive(Args)]
pub struct Import {
    /// The folder that holds LeRobot's meta/info.json; an HDF5 file of ALOHA, robomimic, LIBERO or, for a planner,
    /// RoboMME, or a folder of them; or a Zarr replay buffer, as a folder or a zip. It is a path, a bucket's URL, or
    /// hf://datasets/OWNER/NAME[@REVISION][/PATH]
    pub source: String,
    #[arg(long, value_name = "URL", required_unless_present = "dry_run")]
    pub out: Option<String>,
    #[command(flatten)]
    pub split: Split,
    /// The episodes to keep for evaluation, such as 3,10-12
    #[arg(long, value_name = "LIST", conflicts_with = "holdout")]
    pub holdout_ids: Option<EpisodeList>,
    /// The episodes to import, such as 0-49,60 [default: all]
    #[arg(long, value_name = "LIST")]
    pub episodes: Option<EpisodeList>,
    /// Frames a second [default: the recording's, and 20 for EEF62]
    #[arg(long, value_name = "HZ")]
    pub rate: Option<f64>,
    /// The action columns that add up when the rate changes [default: told by their values and names]
    #[arg(long, value_name = "LIST|none", value_delimiter = ',')]
    pub step_columns: Option<Vec<String>>,
    /// Leave out each episode's idle start and end
    #[arg(long)]
    pub trim_idle: bool,
    /// List unusable episodes and leave them out, instead of stopping
    #[arg(long)]
    pub skip_bad: bool,
    /// Only show the mapping, and what is wrong with the recording
    #[arg(long)]
    pub dry_run: bool,
    /// Add the episodes that the dataset at --out lacks, as a new version of it
    #[arg(long)]
    pub append: bool,
    /// The head, left wrist and right wrist cameras and then any others, with commas between [default: all, placed by name]
    #[arg(long, value_name = "LIST|none", value_delimiter = ',')]
    pub cameras: Option<Vec<String>>,
    /// The longer side of the stored images, which are never enlarged. 0 stores none [default: 320]
    #[arg(long, value_name = "N")]
    pub image_size: Option<usize>,
    /// The features or columns that make up the state, such as observation.state[0-6],gripper [default: observation.state]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    pub state_columns: Option<Vec<String>>,
    /// The features or columns that make up an action [default: action]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    pub action_columns: Option<Vec<String>>,
    /// The feature that holds the state of the world [default: observation.environment_state, if there is one]
    #[arg(long, value_name = "NAME|none")]
    pub environment_column: Option<String>,
    /// The feature that holds touch [default: observation.tactile_force, if there is one]
    #[arg(long, value_name = "NAME|none")]
    pub touch_column: Option<String>,
    /// The task of all episodes [default: the recording's]
    #[arg(long, value_name = "TEXT")]
    pub task: Option<String>,
    /// The column, array or attribute that holds the task
    #[arg(long, value_name = "NAME", conflicts_with = "task")]
    pub task_column: Option<String>,
    /// Rows a second of HDF5 or Zarr [default: what the recording states]
    #[arg(long, value_name = "HZ")]
    pub fps: Option<f64>,
    /// How to flip the images of HDF5 or Zarr [default: both for LIBERO's, which are upside down, else none]
    #[arg(long, value_name = "none|vertical|both")]
    pub flip: Option<Flip>,
    /// The order of colours in the images of HDF5 or Zarr [default: bgr for ALOHA's JPEGs, else rgb]
    #[arg(long, value_name = "rgb|bgr")]
    pub channels: Option<Channels>,
    /// Take a chunk that an array of HDF5 or Zarr lacks to hold its fill value, instead of stopping
    #[arg(long)]
    pub fill_missing_chunks: bool,
    /// absolute, delta, velocity or eef62 [default: eef62 for that layout, else as recorded]
    #[arg(long, value_name = "KIND")]
    pub actions: Option<ActionKind>,
    /// What makes the latents [default: precomputed if the recording has latents, else pixels]. For a planner:
    /// dinov2[:PATH], the quicker dinov2_126[:PATH], pixels or precomputed:FOLDER [default: dinov2]
    #[arg(long, value_name = "pixels|wan2.2:PATH|precomputed")]
    pub encoder: Option<String>,
    /// What encodes the instructions [default: precomputed if the recording has a text cache, else none, for built-in tokens]. For a
    /// planner: t5[:PATH] or words [default: t5]
    #[arg(long, value_name = "umt5:PATH|precomputed|none")]
    pub text_encoder: Option<String>,
    /// Share the work among N processes, of which the last to finish completes the dataset
    #[arg(long, value_name = "N")]
    pub parts: Option<usize>,
    /// Which of them this is [default: SLURM_ARRAY_TASK_ID or JOB_COMPLETION_INDEX]
    #[arg(long, value_name = "I", requires = "parts")]
    pub part: Option<usize>,
    /// A config of the model family to prepare for, such as planner16 for a RoboMME recording [default: FACT]
    #[arg(long = "for", value_name = "CONFIG")]
    pub config: Option<String>,
}
