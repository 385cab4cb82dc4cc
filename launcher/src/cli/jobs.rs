//! What the user can type to describe a job.

use std::num::{NonZeroU16, NonZeroU64, NonZeroUsize};
use std::path::PathBuf;
use std::str::FromStr;

use clap::{Args, Subcommand, ValueEnum};
use lockstep_run::config::Config;
use lockstep_run::data::Data;
use lockstep_run::{Result, require};
use lockstep_trainer::config_source::ConfigSource;
use lockstep_trainer::plan::Request;
use lockstep_trainer::plan::branch::{BranchPoint, stored_recipe};
use lockstep_trainer::plan::init::Init;

use crate::families;

const DEFAULT_NODES: usize = 4;
const DEFAULT_GPUS: usize = 8;
/// For the step, the collectives, the loader and the uploads.
const CPUS_PER_RANK: usize = 4;

#[derive(Args)]
pub struct Recipe {
    #[arg(help = families::config_help() + " [default: that of --run, if it has begun]")]
    config: Option<String>,
    /// The dataset. Give it again for each further one [default: those of --run, if it has begun]
    #[arg(long, value_name = "URL")]
    data: Vec<String>,
    /// Each dataset's part of the samples, such as 3,1 [default: by size]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    weights: Option<Vec<f64>>,
    /// Begin at another run's checkpoint, optimizer included. CONFIG and --data then default to that run's
    #[arg(long, value_name = "RUN@STEP")]
    pub from: Option<BranchPoint>,
    /// Fine-tune: begin at step 1 with the weights of an export, or of a run's checkpoint (RUN, RUN@STEP or RUN@best)
    #[arg(long, value_name = "URL", conflicts_with = "from")]
    init: Option<BranchPoint>,
    /// With --init: normalise as those weights were trained, or by the new data [default: keep, for the columns that they know]
    #[arg(long, requires = "init", conflicts_with = "from")]
    statistics: Option<Statistics>,
    /// Parameters that stay as they are, by how their names begin, such as coarse.layers,force.vq
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    freeze: Vec<String>,
    /// Processes on each machine [default: one for each GPU, else 1]
    #[arg(long, value_name = "N")]
    pub ranks: Option<NonZeroU16>,
    /// The length of the schedule
    #[arg(long, value_name = "N")]
    steps: Option<NonZeroU64>,
    /// Steps between videos; 0 for none
    #[arg(long, value_name = "N")]
    video_steps: Option<u64>,
    /// Override a config key, such as optimizer.lr=1e-4
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Statistics {
    Keep,
    Recompute,
}

impl Recipe {
    pub fn init(&self) -> Option<Init> {
        let keeps_statistics = self.statistics.map(|choice| choice == Statistics::Keep);
        self.init.clone().map(|source| Init { source, keeps_statistics })
    }

    /// The config and the data of a job that writes `run`.
    pub fn read(&self, run: Option<&str>, further: impl IntoIterator<Item = String>) -> Result<(ConfigSource, Data)> {
        let mut settings = self.set.clone();
        settings.extend(self.steps.map(|steps| format!("steps={steps}")));
        settings.extend(self.video_steps.map(|steps| format!("eval.video_steps={steps}")));
        if !self.freeze.is_empty() {
            settings.push(format!("optimizer.freeze={}", self.freeze.join(",")));
        }
        settings.extend(further);
        let is_partial = self.config.is_none() || self.data.is_empty();
        let (config, data) = is_partial
            .then(|| stored_recipe(families::all(), run, self.from.as_ref(), &settings, !self.data.is_empty()))
            .transpose()?
            .unzip();
        let config = match &self.config {
            Some(name) => ConfigSource::read(families::all(), name, &settings)?,
            None => config.expect("it was looked up"),
        };
        let data = data.filter(|_| self.data.is_empty()).unwrap_or(Data { urls: self.data.clone(), ..Data::default() });
        Ok((config, Data { weights: self.weights.clone().or(data.weights), ..data }))
    }

    pub fn ranks(&self) -> Option<usize> {
        self.ranks.map(|ranks| ranks.get().into())
    }
}

#[derive(Args)]
pub struct Train {
    #[command(flatten)]
    pub recipe: Recipe,
    /// Where checkpoints, metrics and videos go
    #[arg(long, value_name = "URL")]
    pub run: String,
    /// Log to this project of Weights & Biases [default: WANDB_PROJECT]
    #[arg(long, value_name = "NAME")]
    wandb_project: Option<String>,
    /// Answer Prometheus at this port on loopback, or at ADDRESS:PORT
    #[arg(long, value_name = "PORT")]
    prometheus: Option<String>,
    /// Save and stop after this step, leaving the schedule as it is
    #[arg(long, value_name = "N")]
    stop_at: Option<NonZeroU64>,
    /// Resume even though the config, the dataset or the kernels have changed
    #[arg(long)]
    accept_changes: bool,
    /// Resume with the episodes that were appended since the run began
    #[arg(long, requires = "accept_changes")]
    newest_data: bool,
}

impl Train {
    pub fn request(&self) -> Result<Request> {
        self.request_for(&self.run, &[])
    }

    /// The request for another run than --run, with further settings that override all others.
    pub fn request_for(&self, run: &str, further: &[String]) -> Result<Request> {
        let sinks = [("wandb.project", &self.wandb_project), ("logging.prometheus", &self.prometheus)].into_iter();
        let settings = sinks.filter_map(|(key, value)| Some(format!("{key}={}", value.as_ref()?)));
        let (config, data) = self.recipe.read(Some(run), settings.chain(further.iter().cloned()))?;
        let request = Request {
            config: config.with_variables(),
            data: Data { newest: self.newest_data, ..data },
            from: self.recipe.from.clone(),
            init: self.recipe.init(),
            run: run.into(),
            stop_at: self.stop_at.map(Into::into),
            accept_changes: self.accept_changes,
        };
        if self.recipe.config.is_none() || self.recipe.data.is_empty() { request.with_own_start() } else { Ok(request) }
    }
}

#[derive(Args, Clone, Copy)]
pub struct Size {
    /// Machines of a cluster, or the fewest and the most that the job takes [default: 4]
    #[arg(long, value_name = "N|MIN:MAX")]
    pub nodes: Option<Nodes>,
    /// 0 for a job on CPUs [default: 8]
    #[arg(long, value_name = "N")]
    pub gpus_per_node: Option<u16>,
}

/// The value of `--nodes`.
#[derive(Clone, Copy)]
pub struct Nodes {
    /// `None` for a single number.
    pub fewest: Option<usize>,
    pub most: usize,
}

impl FromStr for Nodes {
    type Err = String;

    /// Slurm's own `MIN-MAX` means the same.
    fn from_str(text: &str) -> std::result::Result<Nodes, String> {
        let count = |text: &str| match text.trim().parse::<NonZeroU16>() {
            Ok(count) => Ok(usize::from(count.get())),
            Err(_) => Err("give a number of nodes from 1 to 65535, or MIN:MAX such as 2:4".to_owned()),
        };
        let Some((fewest, most)) = text.split_once([':', '-']) else {
            return Ok(Nodes { fewest: None, most: count(text)? });
        };
        match (count(fewest)?, count(most)?) {
            (fewest, most) if fewest <= most => Ok(Nodes { fewest: Some(fewest), most }),
            (first, second) => Err(format!("the smaller number comes first, as in {second}:{first}")),
        }
    }
}

impl Size {
    /// The most nodes.
    pub fn nodes(self) -> usize {
        self.nodes.map_or(DEFAULT_NODES, |nodes| nodes.most)
    }

    /// The MIN of `--nodes MIN:MAX`.
    pub fn fewest_nodes(self) -> Option<usize> {
        self.nodes?.fewest
    }

    /// The setting that `--nodes MIN:MAX` stands for.
    pub fn settings(self) -> Vec<String> {
        Vec::from_iter(self.fewest_nodes().map(|fewest| format!("recovery.min_nodes={fewest}")))
    }

    pub fn check_min_nodes(self, config: &Config) -> Result<()> {
        let (fewest, most) = (config.recovery.min_nodes, self.nodes());
        require!(
            fewest <= most,
            "`recovery.min_nodes` is {fewest}, but the job has {most}; lower it, or raise --nodes"
        );
        Ok(())
    }

    pub fn gpus_per_node(self) -> usize {
        self.gpus_per_node.map_or(DEFAULT_GPUS, Into::into)
    }

    pub fn ranks_per_node(self, asked: Option<usize>) -> usize {
        asked.unwrap_or(self.gpus_per_node().max(1))
    }
}

#[derive(Subcommand)]
pub enum Scheduler {
    /// A batch job that saves and requeues itself when its time is up or it is preempted
    Slurm(Box<Slurm>),
    /// An Indexed Job with one pod for each node
    K8s(Box<K8s>),
}

#[derive(Args)]
pub struct Submit {
    #[command(flatten)]
    pub train: Train,
    #[command(flatten)]
    pub size: Size,
    /// [default: 4 for each rank on Slurm, a request of 1 for each GPU on Kubernetes]
    #[arg(long, value_name = "N")]
    pub cpus_per_node: Option<NonZeroUsize>,
    /// The container's image. On Slurm a .sif file runs in Apptainer, and anything else in Enroot
    #[arg(long, value_name = "NAME")]
    pub image: Option<String>,
    /// The job's name [default: from --run]
    #[arg(long)]
    pub name: Option<String>,
    /// Start a run under --run for each of these values of a config key. Give it again for every combination with another key
    #[arg(long, value_name = "KEY=A,B,C")]
    pub sweep: Vec<String>,
    /// Print the job file instead of submitting it
    #[arg(long)]
    pub dry_run: bool,
}

impl Submit {
    pub fn cpus_per_node(&self, ranks: usize) -> usize {
        self.cpus_per_node.map_or(CPUS_PER_RANK * ranks, Into::into)
    }
}

#[derive(Args)]
pub struct Slurm {
    #[command(flatten)]
    pub submit: Submit,
    #[arg(long, value_name = "NAME")]
    pub partition: Option<String>,
    #[arg(long, value_name = "NAME")]
    pub account: Option<String>,
    /// The limit of each start, as sbatch writes it
    #[arg(long, value_name = "D-H:M:S")]
    pub time: Option<String>,
    /// Another #SBATCH line, such as --sbatch=--qos=high. It replaces ours for the same thing
    #[arg(long, value_name = "OPTION", allow_hyphen_values = true)]
    pub sbatch: Vec<String>,
    /// Another folder for the container
    #[arg(long, value_name = "FROM:TO", requires = "image")]
    pub mount: Vec<String>,
}

#[derive(Args)]
pub struct K8s {
    #[command(flatten)]
    pub submit: Submit,
    #[arg(long, value_name = "NAME")]
    pub namespace: Option<String>,
    /// Kueue's local queue
    #[arg(long, value_name = "NAME")]
    pub queue: Option<String>,
    /// The Secret whose keys become the pods' variables, such as AWS_ACCESS_KEY_ID
    #[arg(long, value_name = "SECRET", default_value = "lockstep-credentials")]
    pub credentials: String,
    /// For a cluster that gives pods their credentials this way
    #[arg(long, value_name = "NAME")]
    pub service_account: Option<String>,
    /// What each pod requests [default: 16Gi for each GPU]
    #[arg(long, value_name = "QUANTITY")]
    pub memory: Option<String>,
    /// Mount a persistent volume claim
    #[arg(long, value_name = "CLAIM:/PATH")]
    pub volume: Vec<String>,
    /// A variable that is no secret
    #[arg(long, value_name = "NAME=VALUE")]
    pub env: Vec<String>,
    /// Let RDMA pin memory on nodes that limit it: pods then run as root, with the capability IPC_LOCK alone
    #[arg(long)]
    pub lock_memory: bool,
    /// For a store that only the pods can reach
    #[arg(long)]
    pub no_check: bool,
    #[command(flatten)]
    pub fabric: Fabric,
}

/// What a cluster's network, pools and policies ask of a pod. Each flag may be given several times.
#[derive(Args)]
pub struct Fabric {
    /// An extended resource for each pod, such as rdma/ib=8, vpc.amazonaws.com/efa=32 or hugepages-2Mi=5Gi
    #[arg(long, value_name = "NAME=QUANTITY")]
    pub resource: Vec<String>,
    /// Run only on nodes with this label
    #[arg(long, value_name = "KEY=VALUE")]
    pub node_selector: Vec<String>,
    /// Also run on nodes with this taint
    #[arg(long, value_name = "KEY[=VALUE][:EFFECT]")]
    pub toleration: Vec<String>,
    /// The Secret with the login for a private image
    #[arg(long, value_name = "SECRET")]
    pub pull_secret: Vec<String>,
    /// A label for the Job and its pods
    #[arg(long, value_name = "KEY=VALUE")]
    pub label: Vec<String>,
    /// An annotation for the Job and its pods
    #[arg(long, value_name = "KEY=VALUE")]
    pub annotation: Vec<String>,
    /// A strategic merge patch for the Job, in YAML or JSON
    #[arg(long, value_name = "FILE")]
    pub patch: Vec<PathBuf>,
}

#[derive(Args)]
pub struct Drill {
    #[command(flatten)]
    pub recipe: Recipe,
    /// Where the drill makes its own folder, and deletes it afterwards [default: a temporary folder]
    #[arg(long, value_name = "URL")]
    pub run: Option<String>,
    /// How many nodes to stand in for, each with --ranks [default: up to 4, which share those ranks]
    #[arg(long, value_name = "N")]
    pub nodes: Option<NonZeroU16>,
    /// How many faults to cause. Every kind comes before any comes again [default: one of each]
    #[arg(long, value_name = "N")]
    pub faults: Option<NonZeroUsize>,
    /// The time from one fault to the next [default: as soon as the job has recovered]
    #[arg(long, value_name = "SECONDS")]
    pub every: Option<u32>,
    /// Picks the faults' order, moments and ranks
    #[arg(long, value_name = "S", default_value_t = 0)]
    pub seed: u64,
}
