//! What the user can type.

use std::num::{NonZeroU64, NonZeroUsize};
use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};
use lockstep_dataset::ActionKind;
use lockstep_trainer::{ConfigSource, Request};

/// Trains robot policies, to the same weights on any number of ranks and however often the job dies.
#[derive(Parser)]
#[command(name = "lockstep", version, after_help = AFTER_HELP)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

const AFTER_HELP: &str = "A URL is a path, or s3://, gs:// or az:// set up by the provider's environment variables.
Exit codes: 0 done, 2 bad input, 75 stopped by a signal with every finished step saved, 1 anything else.";

#[derive(Subcommand)]
pub enum Command {
    /// Make a dataset, train a small policy on it and film the result, in about two minutes
    Demo {
        /// Where the dataset and the run go
        #[arg(long, value_name = "DIR", default_value = "lockstep-demo")]
        out: PathBuf,
    },
    /// Make, import and check datasets
    #[command(subcommand)]
    Data(DataCommand),
    /// Train a policy. The same command again resumes
    Train(Train),
    /// Show where a run stands
    Status {
        run: String,
        #[arg(long)]
        json: bool,
    },
    /// Print a run's metrics, one JSON object a step
    Metrics { run: String },
    /// Score a checkpoint on all held-out episodes, beside two baselines
    Eval(Eval),
    /// One of the processes that `train` starts
    #[command(hide = true)]
    Rank { rank: usize },
}

#[derive(Subcommand)]
pub enum DataCommand {
    /// Write demonstrations of a two-handed task that needs both vision and touch
    Synth {
        #[arg(long, value_name = "URL")]
        out: String,
        #[arg(long, value_name = "N", default_value_t = 64)]
        episodes: usize,
        #[arg(long, value_name = "S", default_value_t = 0)]
        seed: u64,
        #[command(flatten)]
        split: Split,
    },
    /// Convert a LeRobot v2 recording
    Import(Import),
    /// Describe a dataset
    Inspect {
        url: String,
        #[arg(long)]
        json: bool,
    },
    /// Read a whole dataset and check every checksum
    Verify { url: String },
}

#[derive(Args)]
pub struct Split {
    /// Keep the last N episodes for evaluation [default: a tenth]
    #[arg(long, value_name = "N")]
    pub holdout: Option<usize>,
    /// Frames between the starts of samples
    #[arg(long, value_name = "N", default_value_t = 1)]
    pub stride: usize,
}

#[derive(Args)]
pub struct Import {
    /// The folder that holds meta/info.json
    pub source: String,
    #[arg(long, value_name = "URL")]
    pub out: String,
    #[command(flatten)]
    pub split: Split,
    /// List unusable episodes and leave them out, instead of stopping
    #[arg(long)]
    pub skip_bad: bool,
    /// The head, left wrist and right wrist cameras, with commas between [default: chosen by name]
    #[arg(long, value_name = "LIST|none", value_delimiter = ',')]
    pub cameras: Option<Vec<String>>,
    /// absolute, delta, velocity or eef62 [default: eef62 for that layout, else as recorded]
    #[arg(long, value_name = "KIND")]
    pub actions: Option<ActionKind>,
    /// What turns frames into latents [default: pixels]
    #[arg(long, value_name = "NAME")]
    pub encoder: Option<String>,
}

#[derive(Args)]
pub struct Train {
    /// fact_base, fact_base_text, fact_small, fact_tiny, or a TOML or JSON file
    config: String,
    /// The dataset
    #[arg(long, value_name = "URL")]
    data: String,
    /// Where checkpoints, metrics and videos go
    #[arg(long, value_name = "URL")]
    run: String,
    /// Processes on this machine [default: one for each GPU, else 1]
    #[arg(long, value_name = "N")]
    ranks: Option<NonZeroUsize>,
    /// The length of the schedule
    #[arg(long, value_name = "N")]
    steps: Option<NonZeroU64>,
    /// Save and stop after this step, leaving the schedule as it is
    #[arg(long, value_name = "N")]
    stop_at: Option<NonZeroU64>,
    /// Steps between evaluations, each with a video; 0 for none
    #[arg(long, value_name = "N")]
    video_steps: Option<u64>,
    /// Override a config key, such as optimizer.lr=1e-4
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// Resume even though the config or the dataset has changed
    #[arg(long)]
    accept_changes: bool,
}

impl Train {
    pub fn request(mut self) -> lockstep_trainer::Result<Request> {
        self.set.extend(self.steps.map(|steps| format!("steps={steps}")));
        self.set.extend(self.video_steps.map(|steps| format!("eval.video_steps={steps}")));
        Ok(Request {
            config: ConfigSource::read(&self.config, &self.set)?,
            data: self.data,
            run: self.run,
            ranks: self.ranks.map(Into::into),
            stop_at: self.stop_at.map(Into::into),
            accept_changes: self.accept_changes,
        })
    }
}

#[derive(Args)]
pub struct Eval {
    pub run: String,
    /// The checkpoint to score [default: the newest]
    #[arg(long, value_name = "N")]
    pub step: Option<u64>,
    /// Where the run's dataset is now, if it has moved
    #[arg(long, value_name = "URL")]
    pub data: Option<String>,
    /// Feed each chunk the touch of another moment, to see what the policy gets from touch
    #[arg(long)]
    pub shuffle_touch: bool,
    #[arg(long)]
    pub json: bool,
}
