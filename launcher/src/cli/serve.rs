//! What the user can type to take a policy to a robot.

use std::f64::consts::PI;
use std::path::PathBuf;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, value_parser};
use lockstep_run::choice::Choice;
use lockstep_trainer::export::{ExportOptions, Format};
use lockstep_trainer::hardware::Hardware;

/// Which of a run's weights.
#[derive(Args)]
pub struct Weights {
    /// The checkpoint: a step, best or newest
    #[arg(long, value_name = "N", default_value_t)]
    pub step: Choice,
    /// Take the weights themselves where the run keeps an EMA of them
    #[arg(long)]
    pub raw_weights: bool,
}

impl Weights {
    pub fn options(&self, dataset: Option<usize>, data: Vec<String>) -> ExportOptions {
        ExportOptions { checkpoint: self.step, raw_weights: self.raw_weights, dataset, data }
    }
}

#[derive(Args)]
pub struct Sampler {
    /// Steps from noise to actions, from 2 to 1000 [default: the model's]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(2..=1000))]
    sampler_steps: Option<u16>,
}

impl Sampler {
    pub fn steps(&self) -> Option<usize> {
        self.sampler_steps.map(Into::into)
    }
}

/// For the commands that compute without a config of their own.
#[derive(Args)]
pub struct KernelChoice {
    /// cuda.fused=false computes on a GPU with the reference kernels, which need no cuBLASLt
    #[arg(long, value_name = "KEY=VALUE", value_parser = ["cuda.fused=false"])]
    set: Option<String>,
}

impl KernelChoice {
    pub fn apply(&self) {
        if self.set.is_some() {
            Hardware::decline_fused_kernels();
        }
    }
}

#[derive(Args)]
pub struct Export {
    pub run: String,
    /// A new folder, or a place in a bucket
    #[arg(long, value_name = "DIR")]
    pub out: String,
    /// lerobot writes a folder that LeRobot's from_pretrained loads, for the families that it has too
    #[arg(long, default_value = "lockstep", ignore_case = true, value_parser = PossibleValuesParser::new(["lockstep", "lerobot"]).map(format))]
    pub format: Format,
    #[command(flatten)]
    pub weights: Weights,
    /// For a run with several --data: the one whose robot it is for, counted from 1
    #[arg(long, value_name = "N")]
    pub dataset: Option<usize>,
    /// Where that dataset is now. Only its encoded instructions are read
    #[arg(long, value_name = "URL")]
    pub data: Vec<String>,
}

fn format(name: String) -> Format {
    if name.eq_ignore_ascii_case("lerobot") { Format::Lerobot } else { Format::Lockstep }
}

#[derive(Args)]
pub struct Serve {
    /// What `lockstep export` wrote, or a policy that LeRobot saved: a folder, a URL or hf://OWNER/NAME
    #[arg(value_name = "DIR")]
    pub export: String,
    /// If DIR is a planner: the export that acts on its subgoals
    #[arg(long, value_name = "DIR", conflicts_with_all = ["key", "prompt", "no_touch", "no_stock_clients", "reset_pose", "max_batch", "sampler_steps"])]
    pub controller: Option<String>,
    /// Write the planner's log there, of which `lockstep figures --rollouts` makes videos
    #[arg(long, value_name = "DIR", requires = "controller")]
    pub log: Option<PathBuf>,
    /// 0 takes a free one [default: 8000, or 8001 with --controller]
    #[arg(long, value_name = "N")]
    pub port: Option<u16>,
    /// Any but loopback needs a token, in LOCKSTEP_TOKEN or --token-file
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1")]
    pub host: String,
    #[arg(long, value_name = "FILE")]
    pub token_file: Option<PathBuf>,
    /// Read a camera, state, touch or prompt from another key, such as state=joint_position,gripper_position
    #[arg(long, value_name = "NAME=KEY")]
    pub key: Vec<String>,
    /// The instruction for requests that have none
    #[arg(long, value_name = "TEXT")]
    pub prompt: Option<String>,
    /// Let the coarse stage work alone, for a robot that sends no touch
    #[arg(long)]
    pub no_touch: bool,
    /// Give the policy's own chunks also to requests that are shaped as those of openpi's ALOHA and DROID clients
    #[arg(long)]
    pub no_stock_clients: bool,
    /// Six joint angles, to which openpi's ALOHA client moves each arm before an episode [default: the client's own]
    #[arg(long, value_name = "A,B,C,D,E,F", allow_hyphen_values = true, value_parser = reset_pose)]
    pub reset_pose: Option<[f64; 6]>,
    /// The frame encoder that the dataset was imported with, unless that was pixels
    #[arg(long, value_name = "wan2.2:PATH|dinov2:PATH|dinov2_126:PATH")]
    pub encoder: Option<String>,
    /// For instructions that the training data did not have
    #[arg(long, value_name = "umt5:PATH|t5:PATH")]
    pub text_encoder: Option<String>,
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = value_parser!(u16).range(1..=512))]
    pub max_connections: u16,
    /// The most plans in one pass. A refinement waits for the pass that is under way
    #[arg(long, value_name = "N", default_value_t = 32, value_parser = value_parser!(u16).range(1..=512))]
    pub max_batch: u16,
    /// [default: 32, or 1024 with --controller]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=4096))]
    pub max_message_mib: Option<u16>,
    #[command(flatten)]
    pub sampler: Sampler,
    #[command(flatten)]
    pub kernels: KernelChoice,
}

fn reset_pose(text: &str) -> Result<[f64; 6], &'static str> {
    let angle = |text: &str| text.trim().parse().ok().filter(|angle: &f64| angle.abs() <= PI);
    let angles = text.split(',').map(angle).collect::<Option<Vec<_>>>();
    angles
        .and_then(|angles| angles.try_into().ok())
        .ok_or("give six angles in radians from -π to π, such as 0,-1.5,1.5,0,0,0")
}
