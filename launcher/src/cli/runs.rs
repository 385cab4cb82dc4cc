//! What the user can type to look at a run.

use std::num::NonZeroU64;
use std::path::PathBuf;

use clap::{Args, Subcommand, value_parser};

use super::serve::Weights;

#[derive(Subcommand)]
pub enum RunCommand {
    /// Show where a run stands, why it restarted, and where its time went
    Status {
        run: String,
        /// Show it again as it changes, until the job ends
        #[arg(long)]
        watch: bool,
        #[arg(long)]
        json: bool,
    },
    /// Print a run's log
    Logs {
        run: String,
        /// Only the lines of and about this rank, with those that the job left out as repeats
        #[arg(long, value_name = "N")]
        rank: Option<usize>,
        /// Print new lines too, until the job ends
        #[arg(long, short)]
        follow: bool,
    },
    /// Print a run's metrics, one JSON object a step
    Metrics { run: String },
    /// Make one HTML page of one run or several
    Report {
        #[arg(value_name = "RUN", required = true)]
        runs: Vec<String>,
        #[arg(long, value_name = "FILE", default_value = "report.html")]
        out: PathBuf,
    },
    /// Upload a run to Weights & Biases, or what is missing of it
    Sync {
        run: String,
        /// [default: WANDB_PROJECT, else the run's]
        #[arg(long, value_name = "NAME")]
        project: Option<String>,
        /// [default: WANDB_ENTITY, else the run's, else the key's]
        #[arg(long, value_name = "NAME")]
        entity: Option<String>,
        /// Of the W&B run [default: WANDB_RUN_ID, else the run's]
        #[arg(long)]
        id: Option<String>,
        /// Upload new steps too, until the job ends
        #[arg(long, short)]
        follow: bool,
    },
    /// Score a checkpoint on all held-out episodes, by task and by joints, beside two baselines; or in the simulator
    Eval(Eval),
    /// Compute a step again, and rank its samples and layers by their part in its gradient
    Replay {
        run: String,
        #[arg(long, value_name = "N")]
        step: NonZeroU64,
        /// Where a dataset of the run is now, if it has moved
        #[arg(long, value_name = "URL")]
        data: Vec<String>,
        #[arg(long)]
        json: bool,
    },
    /// Show what differs between two runs, and the first step at which their curves part
    Diff {
        #[arg(value_name = "RUN")]
        first: String,
        #[arg(value_name = "OTHER_RUN")]
        second: String,
        #[arg(long)]
        json: bool,
    },
}

#[derive(Args)]
pub struct Eval {
    /// A run. With --closed-loop it may also be an export
    pub run: String,
    #[command(flatten)]
    pub weights: Weights,
    /// Those of the run's datasets to score on, wherever they are now [default: all]
    #[arg(long, value_name = "URL")]
    pub data: Vec<String>,
    /// Feed each chunk the touch of another episode, to see what the policy gets from touch
    #[arg(long)]
    pub shuffle_touch: bool,
    /// Also write each chunk's actions, in the robot's units, as JSON lines
    #[arg(long, value_name = "FILE")]
    pub actions: Option<PathBuf>,
    /// Let the policy drive the simulated robot of `data synth`, with and without touch
    #[arg(long, conflicts_with_all = ["shuffle_touch", "actions"])]
    pub closed_loop: bool,
    /// How many unseen scenes
    #[arg(long, value_name = "N", default_value_t = 100, requires = "closed_loop", value_parser = value_parser!(u64).range(1..=100_000))]
    pub scenes: u64,
    /// Picks the scenes
    #[arg(long, value_name = "S", default_value_t = 0, requires = "closed_loop")]
    pub seed: u64,
    /// Where the film of the first scenes goes
    #[arg(long, value_name = "FILE", default_value = "closed-loop.mp4", requires = "closed_loop")]
    pub video: PathBuf,
    #[arg(long)]
    pub json: bool,
}
